"""One stream. A thread passes requests down to the workers, while gRPC's passes replies up.

Workers are read only as fast as the client reads, so a client that stops cannot grow the server.
"""

from __future__ import annotations

import contextlib
import selectors
import socket
import threading
import time
from typing import Callable, Iterator

import grpc
from google.protobuf.message import DecodeError

from sim_protocol.errors import ProtocolError
from sim_protocol.limits import HEARTBEAT_S, MAX_INSTANCES
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.processes.worker_process import Launcher, WorkerProcess
from sim_server.server.capacity import Capacity
from sim_server.server.instances import Instances
from sim_server.server.stats import Stats

# Small replies share a message. Joining large ones would cost more than it saves.
_JOINED_BYTES = 256 << 10


def _gathering_time(step_s: float, instances: int) -> float:
    """A message costs far more than a reply in it, so many slow instances wait 2% of a step for each other."""
    return min(0.02 * step_s, 0.005) if step_s >= 0.1 and instances > 32 else 0.0


class Session:
    def __init__(
        self, launcher: Launcher, seats: Capacity, stats: Stats, evict: Callable[[object], None], port: int
    ) -> None:
        self._launcher, self._seats, self._evict, self._port = launcher, seats, evict, port
        self.instances = Instances(seats, stats, launcher.hosting.per_process, self._start_worker)
        self._lock = threading.Lock()
        self._selector = selectors.DefaultSelector()
        self._bell, self._bell_button = socket.socketpair()
        self._bell_button.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)
        # Changes to the selector wait here for the replying thread, which alone touches it.
        self._to_watch: list[WorkerProcess] = []
        self._to_release: list[WorkerProcess] = []
        self._replies: list[bytes] = []
        self._gather_s, self._over = 0.0, False
        self._violation: ProtocolError | None = None

    def serve(self, requests: Iterator[bytes]) -> Iterator[bytes]:
        threading.Thread(target=self._read, args=(requests,), daemon=True).start()
        next_heartbeat = 0.0
        try:
            while not self._over:
                ready = self._selector.select(max(next_heartbeat - time.monotonic(), 0))
                if ready and self._gather_s:
                    time.sleep(self._gather_s)
                    ready = self._selector.select(0)
                with self._lock:
                    for key, events in ready:
                        self._attend(key.data, events)
                    if time.monotonic() >= next_heartbeat:
                        next_heartbeat = time.monotonic() + HEARTBEAT_S / 2
                        self._add_heartbeat()
                    messages = self._take_messages()
                yield from messages
            if self._violation:
                raise self._violation
        finally:
            self.end()
            with self._lock:
                self._selector.close()
                self._bell.close()
                self._bell_button.close()
                for process in self._to_release:
                    process.channel.close()

    def end(self) -> None:
        with self._lock:
            if not self._over:
                self._over = True
                self._seats.set_claim(self.instances, None)
                self.instances.end_all()
                self._ring()

    def evict_one(self) -> None:
        with self._lock:
            self.instances.evict_one()
            self._ring()

    def _ring(self) -> None:
        with contextlib.suppress(OSError):
            self._bell_button.send(b"!")

    def _read(self, requests: Iterator[bytes]) -> None:
        try:
            for raw in requests:
                self._handle(pb.Request.FromString(raw))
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
            if self._over:
                return
            if len(request.opens) > MAX_INSTANCES:
                raise ProtocolError(f"a stream holds at most {MAX_INSTANCES:,} instances")
            if request.HasField("claim"):
                claim = request.claim
                kept = pb.Claim(client=claim.client[:64], wanted=claim.wanted, priority=claim.priority)
                self._seats.set_claim(instances, kept)
            self._to_watch += instances.handle(request)
            if len(instances.news.closed) + len(self._replies) > 4 * MAX_INSTANCES:
                raise ProtocolError("the client sends requests but does not read the replies")
            if self._to_watch or instances.news.ByteSize():
                self._ring()
            refused, instances.refused = instances.refused, False
        if refused:
            self._evict(instances)

    def _start_worker(self) -> WorkerProcess:
        process = WorkerProcess(self._launcher, self._on_worker_ended)
        self._to_watch.append(process)
        return process

    def _on_worker_ended(self, process: WorkerProcess, reason: str) -> None:
        with self._lock:
            # Results that it sent before the end still count.
            while not self._over and self._receive(process):
                pass
            self.instances.bury(process, reason)
            if self._bell.fileno() < 0:
                process.channel.close()
            else:
                self._to_release.append(process)
                self._ring()

    def _attend(self, process: WorkerProcess | None, events: int) -> None:
        if process is None:
            self._bell.recv(4096)
        elif process not in self._to_release:
            if events & selectors.EVENT_WRITE:
                process.channel.flush()
                self._to_watch.append(process)
            if events & selectors.EVENT_READ and self._receive(process) is None:
                self._selector.unregister(process.channel.socket)
                process.end(is_busy=False)

    def _receive(self, process: WorkerProcess) -> bool | None:
        """Whether there was anything to read; None once the worker has hung up."""
        try:
            replies = process.channel.receive()
        except BlockingIOError:
            return False
        except (EOFError, OSError):
            return None
        for receipt, reply in replies:
            self.instances.note(process, receipt)
            if reply:
                self._replies.append(reply)
            if receipt.step_seconds:
                self._gather_s = _gathering_time(receipt.step_seconds[0], len(self.instances))
        return True

    def _update_selector(self) -> None:
        for process in self._to_watch + self._to_release:
            with contextlib.suppress(KeyError, ValueError):
                self._selector.unregister(process.channel.socket)
        for process in self._to_release:
            process.channel.close()
        for process in set(self._to_watch):
            if process.channel.socket.fileno() >= 0:
                writing = selectors.EVENT_WRITE if process.channel.unsent else 0
                self._selector.register(process.channel.socket, selectors.EVENT_READ | writing, process)
        self._to_watch.clear()
        self._to_release.clear()

    def _add_heartbeat(self) -> None:
        if self._seats.draining:
            self.instances.dismiss_idle()
        self.instances.call_the_quiet()
        heartbeat = self._seats.heartbeat(self.instances)
        heartbeat.port = self._port
        heartbeat.idle_seconds.update(self.instances.idle_seconds())
        self.instances.news.heartbeat.CopyFrom(heartbeat)

    def _take_messages(self) -> list[bytes]:
        if self._to_watch or self._to_release:
            self._update_selector()
        replies, self._replies = self._replies, []
        if news := self.instances.news.SerializeToString():
            replies.append(news)
            self.instances.news = pb.Reply()
        if len(replies) < 2:
            return replies
        groups: list[list[bytes]] = []
        room = 0
        for reply in replies:
            if len(reply) > room:
                groups.append([])
                room = _JOINED_BYTES
            groups[-1].append(reply)
            room -= len(reply)
        return [b"".join(group) for group in groups]
