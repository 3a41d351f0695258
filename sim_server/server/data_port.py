"""The port on which clients connect straight to their workers.

One thread accepts, reads a ticket under a deadline, and hands the socket to whoever issued the
ticket. Nothing that a stranger does here costs more than a few descriptors and a little CPU, and a
client that does not get through uses the relay.
"""

from __future__ import annotations

import contextlib
import secrets
import selectors
import socket
import threading
import time
from typing import Callable, NamedTuple

from sim_protocol.errors import ConfigError
from sim_protocol.transport.addresses import join_address
from sim_protocol.transport.tickets import HALF, TICKET_BYTES, unix_address
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server import platform

TICKET_S = 3.0
MOST_WAITING = 64
_BACKLOG = 4096
# Bounds the CPU that a flood can take from the other threads.
_PAUSE_AFTER_REFUSAL_S = 0.0005


class _Waiting(NamedTuple):
    deadline: float
    shown: bytearray


class DataPort:
    """Listens on TCP, and on Linux on a Unix socket too."""

    def __init__(self, host: str, port: int) -> None:
        self._tickets: dict[bytes, tuple[bytes, Callable[[socket.socket], None]]] = {}
        self._waiting: dict[socket.socket, _Waiting] = {}  # oldest first
        self._selector = selectors.DefaultSelector()
        self._key = secrets.token_hex(16)
        tcp = _listen(host, port)
        self.port: int = tcp.getsockname()[1]
        for listener in filter(None, (tcp, platform.listen_on_unix(unix_address(self._key) or "", _BACKLOG))):
            listener.setblocking(False)
            self._selector.register(listener, selectors.EVENT_READ, listener)
        threading.Thread(target=self._run, daemon=True).start()

    def issue(self, take: Callable[[socket.socket], None]) -> bytes:
        """A new ticket. `take` is given the connection that shows it, and must close that."""
        ticket = secrets.token_bytes(TICKET_BYTES)
        self._tickets[ticket[:HALF]] = ticket[HALF:], take
        return ticket

    def revoke(self, ticket: bytes) -> None:
        self._tickets.pop(ticket[:HALF], None)

    def describe(self) -> pb.DataPort:
        """Where this is, with a ticket for trying the way."""
        return pb.DataPort(port=self.port, key=self._key, ticket=self.issue(socket.socket.close))

    def _run(self) -> None:
        while True:
            for entry, _ in self._selector.select(0.5 if self._waiting else None):
                if entry.data:
                    self._accept(entry.data)
                elif entry.fileobj in self._waiting:
                    self._read(entry.fileobj)
            for connection, waiting in list(self._waiting.items()):
                if time.monotonic() > waiting.deadline or len(self._waiting) > MOST_WAITING:
                    self._refuse(connection)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, _ = listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # Out of descriptors, for now.
            time.sleep(0.1)
            return
        connection.setblocking(False)
        self._waiting[connection] = _Waiting(time.monotonic() + TICKET_S, bytearray())
        self._selector.register(connection, selectors.EVENT_READ)
        self._read(connection)

    def _read(self, connection: socket.socket) -> None:
        shown = self._waiting[connection].shown
        try:
            data = connection.recv(HALF - len(shown))
        except BlockingIOError:
            return
        except OSError:
            data = b""
        shown += data
        if data and len(shown) < HALF:
            return
        issued = self._tickets.pop(bytes(shown), None)
        if issued is None:
            return self._refuse(connection)
        self._forget(connection)
        answer, take = issued
        with contextlib.suppress(OSError):  # Whoever takes it sees that it has ended.
            connection.send(answer)
            if connection.family != getattr(socket, "AF_UNIX", None):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        take(connection)

    def _refuse(self, connection: socket.socket) -> None:
        self._forget(connection)
        connection.close()
        time.sleep(_PAUSE_AFTER_REFUSAL_S)

    def _forget(self, connection: socket.socket) -> None:
        del self._waiting[connection]
        self._selector.unregister(connection)


def bind_address(host: str) -> str:
    """What to bind so as to listen where gRPC does, for which every wildcard means both IPv4 and IPv6."""
    host = host.strip("[]")
    if host in ("0.0.0.0", "::"):
        return "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    return host


def _listen(host: str, port: int) -> socket.socket:
    host = bind_address(host)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::")
    except OSError:
        where = join_address(host, port)
        raise ConfigError(
            f"cannot listen on {where} (--data-port): the port is in use, or the host is not this one"
        ) from None
