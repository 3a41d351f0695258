"""One stream. A thread of its own reads the requests, while gRPC's sends the replies.

Workers are read only as fast as the client reads, so a client that stops cannot grow the server.
"""

from __future__ import annotations

import functools
import selectors
import socket
import threading
import time
from typing import Callable, Iterator

import grpc
from google.protobuf.message import DecodeError

from sim_protocol.errors import ProtocolError
from sim_protocol.limits import HEARTBEAT_S, MAX_INSTANCES
from sim_protocol.transport.framed_socket import FramedSocket
from sim_protocol.transport.wakeup import Wakeup
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import Buffer
from sim_server.control import Kind
from sim_server.processes.worker_process import WorkerProcess
from sim_server.server import relay
from sim_server.server.instances import Instances, Worker
from sim_server.server.shared import Shared

_CLAIM_CHARACTERS = 64
_MANY_INSTANCES = 32
_SLOW_STEP_S = 0.1


class Session:
    """Owns the sockets of one stream's workers. One lock guards them and `instances`."""

    def __init__(self, shared: Shared, evict_for: Callable[[Instances], None]) -> None:
        """`evict_for` is called when these instances were refused room."""
        self._shared = shared
        self._evict_for = evict_for
        self.instances = Instances(shared, self._start_worker)
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._wakeup = Wakeup()
        self._selector.register(self._wakeup.socket, selectors.EVENT_READ)
        # Changes to the selector wait here for the replying thread, which alone touches it.
        self._to_watch: dict[FramedSocket, Worker] = {}
        self._to_close: list[FramedSocket] = []
        self._replies: list[Buffer] = []
        self._gather_s = 0.0
        self._is_over = False
        self._is_closed = False
        self._violation: ProtocolError | None = None

    def serve(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        """Gives the stream's replies, until it ends. Raises a ProtocolError if the client breaks a rule."""
        data_port = self._shared.data_port
        greeting = self._heartbeat()
        if data_port:
            greeting.data_port.CopyFrom(data_port.describe())
        try:
            threading.Thread(target=self._read_requests, args=(requests,), daemon=True).start()
            yield pb.Reply(heartbeat=greeting).SerializeToString()
            yield from self._reply_until_over()
            if self._violation:
                raise self._violation
        finally:
            self.end()
            if data_port:
                data_port.revoke(greeting.data_port.ticket)
            with self._lock:
                self._is_closed = True
                self._selector.close()
                self._wakeup.close()
                for connection in self._to_close:
                    connection.close()

    def end(self) -> None:
        """Ends the stream, and with it every instance."""
        with self._lock:
            self._end()

    def _end(self) -> None:
        if not self._is_over:
            self._is_over = True
            self._shared.capacity.set_claim(self.instances, None)
            self.instances.end_all()
            self._wakeup.ring()

    def evict_one(self) -> None:
        with self._lock:
            self.instances.evict_for_evaluation()
            self._wakeup.ring()

    # The thread that reads requests

    def _read_requests(self, requests: Iterator[bytes]) -> None:
        try:
            for message in requests:
                self._handle(pb.Request.FromString(message))
        except (DecodeError, UnicodeError) as error:
            self._violation = ProtocolError(f"a request is unreadable: {error}")
        except ProtocolError as error:
            self._violation = error
        except grpc.RpcError:
            pass
        finally:
            self.end()

    def _handle(self, request: pb.Request) -> None:
        instances = self.instances
        with self._lock:
            if self._is_over:
                return
            if request.HasField("claim"):
                claim = request.claim
                kept = pb.Claim(client=claim.client[:_CLAIM_CHARACTERS], wanted=claim.wanted, priority=claim.priority)
                self._shared.capacity.set_claim(instances, kept)
            if request.opens or request.closes or request.kills:
                if len(request.opens) > MAX_INSTANCES:
                    raise ProtocolError(f"a stream holds at most {MAX_INSTANCES:,} instances")
                instances.open_and_close(request)
                if len(instances.news.closed) > 4 * MAX_INSTANCES:
                    raise ProtocolError("the client sends requests but does not read the replies")
                self._wakeup.ring()
            for worker, share in relay.split(request, instances.ready_worker).items():
                self._relay(worker, share)
            was_refused = instances.was_refused
            instances.was_refused = False
        if was_refused:
            self._evict_for(instances)

    def _relay(self, worker: Worker, share: pb.Request) -> None:
        if worker.relay is None:
            self._revoke_ticket(worker)
            try:
                worker.relay, theirs = relay.open_relay()
            except OSError as error:
                for instance in list(worker.members):
                    self.instances.evict(instance, f"its steps cannot be relayed: {error}")
                return
            self._hand_over(worker, theirs)
            self._watch(worker.relay, worker)
        relay.forward(worker.relay, share, len(worker.members))
        if worker.relay.unsent:
            self._watch(worker.relay, worker)

    def _start_worker(self, number: int, expected_instances: int, wants_ticket: bool) -> Worker:
        worker = Worker(WorkerProcess(self._shared.launcher, expected_instances, self._on_worker_exit), number)
        if wants_ticket and self._shared.data_port:
            worker.ticket = self._shared.data_port.issue(functools.partial(self._connect_directly, worker))
        return worker

    # Other threads

    def _connect_directly(self, worker: Worker, connection: socket.socket) -> None:
        with self._lock:
            if worker.relay or worker.process.is_ending:
                connection.close()
            else:
                self._hand_over(worker, connection)

    def _on_worker_exit(self, process: WorkerProcess, ending: str) -> None:
        with self._lock:
            worker = self.instances.workers[process]
            self._revoke_ticket(worker)
            for connection in filter(None, (worker.relay, process.control)):
                while not self._is_over and self._receive(connection, worker):  # What it sent before the end counts.
                    pass
                if self._is_closed:
                    connection.close()
                else:
                    self._to_close.append(connection)
            self.instances.on_worker_exit(worker, ending)
            self._wakeup.ring()

    def _hand_over(self, worker: Worker, connection: socket.socket) -> None:
        control = worker.process.control
        control.hand_over(connection, worker.process.pid)
        if control.unsent:
            self._watch(control, worker)

    def _revoke_ticket(self, worker: Worker) -> None:
        if self._shared.data_port:
            self._shared.data_port.revoke(worker.ticket)

    def _watch(self, connection: FramedSocket, worker: Worker) -> None:
        self._to_watch[connection] = worker
        self._wakeup.ring()

    # The thread that replies

    def _reply_until_over(self) -> Iterator[bytes]:
        next_heartbeat = time.monotonic() + HEARTBEAT_S / 2
        while not self._is_over:
            ready = self._selector.select(max(next_heartbeat - time.monotonic(), 0))
            if ready and self._gather_s:
                time.sleep(self._gather_s)
                ready = self._selector.select(0)
            with self._lock:
                for entry, events in ready:
                    if entry.data:
                        connection, worker = entry.data
                        self._attend(connection, worker, events)
                    else:
                        self._wakeup.clear()
                if time.monotonic() >= next_heartbeat:
                    next_heartbeat = time.monotonic() + HEARTBEAT_S / 2
                    self._beat()
                if self._to_watch or self._to_close or self.instances.told:
                    self._update_selector()
                messages = self._take_messages()
            yield from messages

    def _attend(self, connection: FramedSocket, worker: Worker, events: int) -> None:
        if worker.process not in self.instances.workers:
            return
        if events & selectors.EVENT_WRITE:
            connection.flush()
            if not connection.unsent:
                self._to_watch[connection] = worker
        if events & selectors.EVENT_READ and self._receive(connection, worker) is None:
            self._selector.unregister(connection.socket)
            worker.process.end()

    def _receive(self, connection: FramedSocket, worker: Worker) -> bool | None:
        """Whether there was anything to read. None once the worker has hung up."""
        control = worker.process.control
        try:
            if connection is control:
                for kind, body in control.read():
                    self._take_message(worker, kind, body)
            elif worker.with_regions:
                for message in connection.receive():
                    self._replies += self.instances.regions.inline(message)
            else:
                self._replies += connection.receive()
        except BlockingIOError:
            return False
        except (EOFError, OSError, ProtocolError):
            return None
        return True

    def _take_message(self, worker: Worker, kind: Kind, body: bytes) -> None:
        if kind is Kind.REPLY:
            self.instances.take_reply(worker, pb.Reply.FromString(body))
        elif kind is Kind.SOURCES:
            self.instances.news.notices.extend(self._shared.sources.notices(body))
        else:
            self._violation = ProtocolError(body.decode())
            self._end()

    def _update_selector(self) -> None:
        while self.instances.told:
            worker = self.instances.told.pop()
            self._to_watch[worker.process.control] = worker
        watched = self._selector.get_map()
        for connection in (*self._to_watch, *self._to_close):
            if connection.socket.fileno() >= 0 and connection.socket in watched:
                self._selector.unregister(connection.socket)
        while self._to_close:
            self._to_close.pop().close()
        for connection, worker in self._to_watch.items():
            if connection.socket.fileno() >= 0:
                writing = selectors.EVENT_WRITE if connection.unsent else 0
                self._selector.register(connection.socket, selectors.EVENT_READ | writing, (connection, worker))
        self._to_watch.clear()

    def _heartbeat(self) -> pb.Heartbeat:
        heartbeat = self._shared.capacity.heartbeat(self.instances)
        heartbeat.port = self._shared.port
        self.instances.report_calls(heartbeat)
        return heartbeat

    def _beat(self) -> None:
        if self._shared.capacity.draining:
            self.instances.drain()
        self.instances.news.heartbeat.CopyFrom(self._heartbeat())
        self._gather_s = self._gathering_time()

    def _gathering_time(self) -> float:
        """A message costs far more than a reply in it, so many slow instances wait 2% of a step for each other."""
        worker = next(iter(self.instances.workers.values()), None)
        if not (worker and worker.relay) or len(self.instances) <= _MANY_INSTANCES:
            return 0.0
        step_s = worker.process.page.busy_s / max(worker.process.page.steps, 1)
        return min(0.02 * step_s, 0.005) if step_s >= _SLOW_STEP_S else 0.0

    def _take_messages(self) -> list[bytes]:
        replies = self._replies
        self._replies = []
        if news := self.instances.news.SerializeToString():
            replies.append(news)
            self.instances.news = pb.Reply()
        return relay.join(replies)
