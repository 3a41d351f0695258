"""The control socket between a server and one worker. It carries the life cycle, and no steps."""

from __future__ import annotations

import enum
import socket
from collections import deque

from sim_protocol.transport.framed_socket import FramedSocket
from sim_protocol.values.flatten import Chunks
from sim_server import platform


class Kind(enum.IntEnum):
    """What a control message holds. It is the message's first byte."""

    # To the worker
    OPTIONS = enum.auto()  # pickled WorkerOptions; the first message
    REQUEST = enum.auto()  # a Request with opens and closes
    CONNECTION = enum.auto()  # its data connection
    # To the server
    REPLY = enum.auto()  # a Reply with the instances that opened, failed or closed
    SOURCES = enum.auto()  # JSON: a checksum for each of the simulator's own source files
    VIOLATION = enum.auto()  # text: the rule that the client broke on the data connection


class ControlSocket(FramedSocket):
    """Either end of it."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self._leaving: list[socket.socket] = []
        self._arrived: deque[int] = deque()

    def tell(self, kind: Kind, body: bytes) -> None:
        self.send([bytes([kind]), body], 1 + len(body))

    def read(self) -> list[tuple[Kind, bytes]]:
        """As `receive`, with each message's kind."""
        return [(Kind(message[0]), bytes(message[1:])) for message in self.receive()]

    def hand_over(self, connection: socket.socket, pid: int) -> None:
        """Gives the worker a socket, which is then closed here."""
        if platform.PASSES_DESCRIPTORS:
            self._leaving.append(connection)
            self.tell(Kind.CONNECTION, b"")
        else:
            with connection:
                self.tell(Kind.CONNECTION, platform.share_socket(connection, pid))

    def take_over(self, body: bytes) -> socket.socket:
        """The socket of a CONNECTION message."""
        if platform.PASSES_DESCRIPTORS:
            return socket.socket(fileno=self._arrived.popleft())
        return platform.open_shared_socket(body)

    def _write(self, parts: Chunks) -> int:
        if not self._leaving:
            return super()._write(parts)
        # They ride on whatever goes next, so they arrive no later than their messages.
        sent = platform.send_descriptors(self.socket, memoryview(parts[0]), [each.fileno() for each in self._leaving])
        self._close_leaving()
        return sent

    def _read(self, size: int) -> bytes:
        data, descriptors = platform.receive_descriptors(self.socket, size)
        self._arrived += descriptors
        return data

    def _read_into(self, buffer: memoryview) -> int:
        data = self._read(min(len(buffer), 1 << 20))
        buffer[: len(data)] = data
        return len(data)

    def _close_leaving(self) -> None:
        while self._leaving:
            self._leaving.pop().close()

    def close(self) -> None:
        self._close_leaving()
        super().close()
