"""A worker's two sockets: the control socket to its server, and its one data connection.

The server hands it the data connection, which leads straight to the client or to the server's
relay. The worker cannot tell which.
"""

from __future__ import annotations

import pickle
import selectors
import socket
from collections import deque

from sim_protocol.transport.framed_socket import FramedSocket
from sim_protocol.transport.waiting import Waiter
from sim_protocol.values.flatten import Chunks
from sim_server.control import ControlSocket, Kind
from sim_server.options import WorkerOptions


class ServerGoneError(BaseException):
    """The server has hung up, so the worker is to end. Like SystemExit, it is no failure of a simulator's."""


class Connections:
    """Sends wait until the socket has taken everything, so a client that does not read cannot grow the worker."""

    def __init__(self, control: socket.socket) -> None:
        self._control = ControlSocket(control)
        self._data: FramedSocket | None = None
        self._unhandled: deque[tuple[Kind, bytes]] = deque()
        self._waiter: Waiter[FramedSocket] = Waiter()
        self._waiter.watch(control, self._control)

    def await_options(self) -> WorkerOptions:
        """The server's first message."""
        while not self._unhandled:
            self._waiter.wait(None)
            self._read_control()
        options: WorkerOptions = pickle.loads(self._unhandled.popleft()[1])
        self._waiter.has_spare_core = options.threads > 1
        return options

    def wait(self) -> list[tuple[bytes, bool]]:
        """The next requests, if any, each with whether it is from the server. The server's come first."""
        if not self._unhandled:
            ready = self._waiter.wait(None)
            if self._control not in ready:
                return self._read_data()
            self._read_control()
        if not self._unhandled:
            return []
        kind, body = self._unhandled.popleft()
        if kind is Kind.REQUEST:
            return [(body, True)]
        self.drop_data()
        self._data = FramedSocket(self._control.take_over(body))
        self._waiter.watch(self._data.socket, self._data)
        return []

    def _read_data(self) -> list[tuple[bytes, bool]]:
        try:
            return [(bytes(message), False) for message in self._data.receive()] if self._data else []
        except BlockingIOError:
            return []
        except (EOFError, OSError):  # The client closes its instances through the server.
            self.drop_data()
            return []

    def _read_control(self) -> None:
        try:
            self._unhandled += self._control.read()
        except BlockingIOError:
            pass
        except (EOFError, OSError):
            raise ServerGoneError from None

    def send(self, chunks: Chunks, size: int) -> None:
        """Sends one message on the data connection."""
        if self._data:
            self._data.send(chunks, size)
            if self._data.unsent:
                self._finish_sending(self._data)

    def tell(self, kind: Kind, body: bytes) -> None:
        """Sends the server a message."""
        self._control.tell(kind, body)
        if self._control.unsent:
            self._finish_sending(self._control)

    def _finish_sending(self, connection: FramedSocket) -> None:
        with getattr(selectors, "PollSelector", selectors.SelectSelector)() as selector:
            selector.register(connection.socket, selectors.EVENT_WRITE)
            if connection is not self._control:  # The server may end this worker meanwhile.
                selector.register(self._control.socket, selectors.EVENT_READ, self._control)
            while connection.unsent:
                if any(key.data for key, _ in selector.select()):
                    self._read_control()
                connection.flush()

    def drop_data(self) -> None:
        if self._data:
            self._waiter.forget(self._data.socket)
            self._data.close()
            self._data = None

    def close(self) -> None:
        """In a forked child, lets go of the sockets without touching what the parent waits on."""
        for connection in filter(None, (self._control, self._data)):
            connection.close()
