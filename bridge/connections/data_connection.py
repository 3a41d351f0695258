"""How resets, steps and calls reach a worker. Which way that is, is fixed when its first instance opens."""

from __future__ import annotations

import contextlib
import socket
from typing import Callable, Protocol

from sim_protocol.transport.framed_socket import FramedSocket
from sim_protocol.transport.waiting import Waiter
from sim_protocol.v1 import simulator_pb2 as pb

# Less than any socket's buffer takes.
_SURELY_BUFFERED_BYTES = 32 << 10


class DataConnection(Protocol):
    """Either way."""

    def send(self, request: bytes) -> None:
        """Sends a serialized Request, without waiting."""


class StreamConnection:
    """The gRPC stream, from which the server relays. All workers without a socket share it."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send

    def send(self, request: bytes) -> None:
        self._send(request)


class SocketConnection:
    """A Unix or TCP socket straight to one worker."""

    def __init__(self, connection: socket.socket, worker: int, instances: int, silence_s: float) -> None:
        """`instances` is the most that the worker can have. `silence_s` is how long the network may drop packets."""
        self.framed = FramedSocket(connection)
        self.worker = worker
        self.is_open = True
        self.notice: pb.Reply | None = None  # the news of the worker's end, if that came before the socket's
        self._largest_safe_bytes = _SURELY_BUFFERED_BYTES // instances
        self._is_tcp = connection.family in (socket.AF_INET, socket.AF_INET6)
        self._on_unsent: Callable[[], None] = lambda: None
        if self._is_tcp:
            # Heartbeats take another path, so they say nothing of this one.
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            self._set("TCP_KEEPIDLE", max(int(silence_s / 2), 1))
            self._set("TCP_KEEPINTVL", 1)
            self._set("TCP_KEEPCNT", min(max(int(silence_s / 2), 1), 127))
            self._set("TCP_USER_TIMEOUT", int(silence_s * 1000))

    def watch_with(self, waiter: Waiter, owner: object) -> None:
        """Has the waiter watch this socket, and for room in it whenever something is unsent."""
        waiter.watch(self.framed.socket, owner)
        self._on_unsent = lambda: waiter.watch_writing(self.framed.socket, owner, bool(self.framed.unsent))

    def send(self, request: bytes) -> None:
        if self._is_tcp and len(request) > self._largest_safe_bytes:
            # That timeout also ends a connection whose reader is merely busy while its buffer is full.
            self._set("TCP_USER_TIMEOUT", 0)
            self._is_tcp = False
        self.framed.send([request], len(request))
        if self.framed.unsent:
            self._on_unsent()

    def flush(self) -> None:
        self.framed.flush()
        self._on_unsent()

    def _set(self, option: str, value: int) -> None:
        with contextlib.suppress(AttributeError, OSError, OverflowError):  # Only Linux has them all.
            self.framed.socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
