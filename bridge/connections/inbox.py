"""Where everything reaches a pool's thread: from the threads that read streams, and from workers' sockets."""

from __future__ import annotations

import queue
import socket
from typing import TYPE_CHECKING, NamedTuple, Tuple, Union

from bridge.connections.data_connection import SocketConnection
from sim_protocol.errors import ProtocolError
from sim_protocol.resources import granted_cpus
from sim_protocol.transport.reply_blocks import ParsedReply, parse_reply
from sim_protocol.transport.waiting import Waiter
from sim_protocol.transport.wakeup import Wakeup

if TYPE_CHECKING:
    from bridge.connections.server_connection import ServerConnection

_MOST_READS = 200


class Dialled(NamedTuple):
    """An attempt to connect to a worker is over."""

    worker: int
    connection: socket.socket | None


class Disconnected(NamedTuple):
    """A worker's socket has ended."""

    connection: SocketConnection
    has_timed_out: bool


# An exception is the reason for which the stream has ended.
Content = Union[ParsedReply, Dialled, Disconnected, Exception]
News = Tuple["ServerConnection", Content]
_Socket = Tuple["ServerConnection", SocketConnection]


class Inbox:
    """Only `put` may be called from other threads."""

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._sockets: set[SocketConnection] = set()
        self._waiter: Waiter[_Socket | None] = Waiter()
        self._cpus = int(granted_cpus())
        self._is_waiting = False
        self._wakeup = Wakeup()
        self._waiter.watch(self._wakeup.socket, None)

    def put(self, server: ServerConnection, content: Content) -> None:
        self._queue.put((server, content))
        if self._is_waiting:
            self._wakeup.ring()

    def watch(self, server: ServerConnection, connection: SocketConnection) -> None:
        connection.watch_with(self._waiter, (server, connection))
        self._sockets.add(connection)
        self._waiter.has_spare_core = len(self._sockets) < self._cpus

    def drop(self, connection: SocketConnection) -> None:
        """Closes a worker's socket."""
        connection.is_open = False
        if connection in self._sockets:
            self._sockets.remove(connection)
            self._waiter.has_spare_core = len(self._sockets) < self._cpus
            self._waiter.forget(connection.framed.socket)
        connection.framed.close()

    def take(self, timeout_s: float) -> list[News]:
        """Waits for something to come, then gives all that has."""
        queued = self._queue
        news: list[News] = []
        if self._sockets:
            self._is_waiting = True
            ready = self._waiter.wait(timeout_s if queued.empty() else 0)
            self._is_waiting = False
            self._read(ready, news)
            if queued.empty():
                return news
            count = queued.qsize()
            news += self.empty_sockets()  # A worker's last results go before the stream's news of it.
        else:
            try:
                news.append(queued.get(timeout=timeout_s))
            except queue.Empty:
                return news
            news[0][0].taken += 1
            count = queued.qsize()
        for _ in range(count):
            news.append(queued.get())
            news[-1][0].taken += 1
        return news

    def empty_sockets(self) -> list[News]:
        """All that has come from workers."""
        news: list[News] = []
        for _ in range(_MOST_READS if self._sockets else 0):
            if not (ready := self._waiter.wait(0)):
                break
            self._read(ready, news)
        return news

    def _read(self, ready: list[_Socket | None], news: list[News]) -> None:
        for owner in ready:
            if owner is None:
                self._wakeup.clear()
                continue
            server, connection = owner
            if connection.framed.unsent:
                connection.flush()
            try:
                for message in connection.framed.receive():
                    news.append((server, parse_reply(message)))
            except BlockingIOError:
                pass
            except ProtocolError as violation:
                self.drop(connection)
                news.append((server, ProtocolError(f"{server.address}: {violation}")))
            except (EOFError, OSError) as error:
                self.drop(connection)
                has_timed_out = not isinstance(error, (EOFError, ConnectionError))
                news.append((server, Disconnected(connection, has_timed_out)))

    def close(self) -> None:
        for connection in self._sockets:
            connection.framed.close()
        self._waiter.close()
        self._wakeup.close()
