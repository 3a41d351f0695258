"""One stream to one server, and the sockets to that stream's workers."""

from __future__ import annotations

import copy
import queue
import threading
import time

from bridge.connections import direct
from bridge.connections.data_connection import DataConnection, SocketConnection, StreamConnection
from bridge.connections.dialing import Dialer, error_from_call
from bridge.connections.direct import Carrier
from bridge.connections.inbox import Dialled, Inbox
from bridge.connections.server_state import ServerState
from sim_protocol.errors import NoServerError, ProtocolError
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.transport.addresses import is_loopback
from sim_protocol.transport.grpc_call import CallFailedError
from sim_protocol.transport.reply_blocks import parse_reply
from sim_protocol.v1 import simulator_pb2 as pb

_MOST_FAILED_DIALS = 3


class ServerConnection(ServerState):
    """Its thread only reads the stream, and hands each reply to the pool's thread."""

    def __init__(self, address: str, dialer: Dialer, inbox: Inbox) -> None:
        super().__init__(address)
        self._dialer = dialer
        self._inbox = inbox
        self.opened_at = time.monotonic()
        self.is_near = is_loopback(address.rpartition(":")[0])
        self.is_closed = False
        self.was_heard = False  # since the last tick
        self.silent_s = 0.0
        self.taken = 0  # what the inbox has given out
        self._queued = 0
        self._probe: direct.Probe | None = None
        self._failed_dials = 0  # in a row
        self.workers: dict[int, DataConnection] = {}  # by number, for those that came with a ticket
        self._dialling: dict[int, list[int]] = {}  # the instances that wait, by worker
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self.stream = StreamConnection(self._requests.put)
        self._call = dialer.run(address, iter(self._requests.get, None))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def _route(self) -> direct.Route | None:
        return self._probe.route if self._probe else None

    @property
    def carrier(self) -> Carrier:
        """What will carry the steps of new workers. It is known once there is a heartbeat."""
        return self._route.carrier if self._route else Carrier.RELAY

    def send(self, request: pb.Request) -> None:
        self.stream.send(request.SerializeToString())

    def connection_for(self, opened: pb.Opened) -> DataConnection | None:
        """The data connection of an instance that has opened. None while it is being dialled, until a `Dialled`."""
        worker = opened.worker
        if worker in self.workers:
            return self.workers[worker]
        if worker not in self._dialling:
            if not (self._route and opened.ticket):
                return self.stream
            self._dialling[worker] = []
            threading.Thread(target=self._dial, args=(self._route, worker, opened.ticket), daemon=True).start()
        self._dialling[worker].append(opened.instance)
        return None

    def _dial(self, route: direct.Route, worker: int, ticket: bytes) -> None:
        self._inbox.put(self, Dialled(worker, direct.connect(route, ticket, direct.CONNECT_S)))

    def finish_dialling(self, dialled: Dialled) -> tuple[DataConnection, list[int]]:
        """The worker's data connection, and the instances that waited for it."""
        waiting = self._dialling.pop(dialled.worker, [])
        connection: DataConnection = self.stream
        if dialled.connection and waiting:
            instances = max(self.description.per_process, 1) if self.description else 1
            connection = SocketConnection(dialled.connection, dialled.worker, instances, self._dialer.silence_s)
            self._inbox.watch(self, connection)
        elif dialled.connection:
            dialled.connection.close()
        self._failed_dials = 0 if dialled.connection else self._failed_dials + 1
        if self._failed_dials >= _MOST_FAILED_DIALS:
            self._probe = None  # The way has closed, and each new worker would wait as long.
        if waiting:
            self.workers[dialled.worker] = connection
        return connection, waiting

    def on_worker_exit(self, worker: int) -> SocketConnection | None:
        """Forgets a worker, and gives its socket if it had one."""
        self._dialling.pop(worker, None)
        connection = self.workers.pop(worker, None)
        return connection if isinstance(connection, SocketConnection) else None

    def drop(self, connection: SocketConnection) -> None:
        self._inbox.drop(connection)

    def _read(self) -> None:
        error: Exception = NoServerError(f"{self.address}: it ended the stream")
        try:
            for data in self._call.replies():
                self.was_heard = True
                parsed = parse_reply(data)
                reply = parsed.reply
                if reply.HasField("heartbeat"):
                    is_first = self.heartbeat is None
                    if is_first:
                        self._probe = self._dialer.probe(self.address, reply.heartbeat)
                    self.heartbeat = copy.copy(reply.heartbeat)
                    reply.ClearField("heartbeat")
                    # Heartbeats must not pile up while nobody polls.
                    if not (is_first or parsed.blocks or reply.ByteSize()):
                        continue
                self._queued += 1
                if self._queued - self.taken > 4 * min(self.instances_opened, MAX_INSTANCES) + 100:
                    raise ProtocolError("it sends replies that were not asked for")
                self._inbox.put(self, parsed)
        except CallFailedError as failure:
            error = error_from_call(failure, self.address)
        except ProtocolError as violation:
            error = ProtocolError(f"{self.address}: {violation}")
        self._inbox.put(self, error)

    def close(self) -> None:
        self.is_closed = True
        self._call.cancel()
        self._requests.put(None)
        if self._reader is not threading.current_thread():
            self._reader.join(1)
        self._call.close()
        for connection in self.workers.values():
            if isinstance(connection, SocketConnection):
                self.drop(connection)
