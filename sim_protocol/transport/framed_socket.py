"""Whole messages on a stream socket: each follows its length, in 4 little-endian bytes."""

from __future__ import annotations

import socket
import struct
from collections import deque

import numpy as np

from sim_protocol.errors import ProtocolError
from sim_protocol.limits import MAX_MESSAGE_BYTES
from sim_protocol.values.flatten import LENT_BYTES, Buffer, Chunks

_LENGTH = struct.Struct("<I")
_READ_BYTES = 64 << 10
# Below the system's limit on the buffers of one call.
_MOST_CHUNKS = 512
# A simulator may have made SIGPIPE fatal again.
SEND_FLAGS = getattr(socket, "MSG_NOSIGNAL", 0)


class FramedSocket:
    """Never blocks. What the socket does not take waits in `unsent`, until `flush` is called."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self.unsent: deque[memoryview] = deque()
        self._start = b""  # of a length that has not come whole
        self._message: memoryview | None = None  # that has not come whole
        self._filled = 0

    def send(self, chunks: Chunks, size: int) -> None:
        """Sends the chunks, of `size` bytes in all, as one message. They must not change until it has gone."""
        parts: Chunks = [_LENGTH.pack(size), *chunks]
        if size < LENT_BYTES or len(parts) > _MOST_CHUNKS or not hasattr(self.socket, "sendmsg"):
            parts = [b"".join(parts)]
        sent = 0 if self.unsent else self._try_write(parts)
        if sent < _LENGTH.size + size:
            self.unsent.extend(memoryview(part) for part in parts if len(part))
            self._drop_sent(sent)

    def flush(self) -> None:
        """Sends as much of `unsent` as the socket takes."""
        while self.unsent and (sent := self._try_write([self.unsent[0]])):
            self._drop_sent(sent)

    def _drop_sent(self, count: int) -> None:
        while self.unsent and count >= len(self.unsent[0]):
            count -= len(self.unsent.popleft())
        if self.unsent:
            self.unsent[0] = self.unsent[0][count:]

    def _try_write(self, parts: Chunks) -> int:
        try:
            return self._write(parts)
        except BlockingIOError:
            return 0
        except OSError:  # The other side is gone, which `receive` reports.
            return sum(map(len, parts))

    def _write(self, parts: Chunks) -> int:
        if len(parts) == 1:
            return self.socket.send(parts[0], SEND_FLAGS)
        return self.socket.sendmsg(parts, (), SEND_FLAGS)

    def _read(self, size: int) -> bytes:
        return self.socket.recv(size)

    def _read_into(self, buffer: memoryview) -> int:
        return self.socket.recv_into(buffer)

    def receive(self) -> list[Buffer]:
        """Reads, and returns the messages that this completes.

        Raises:
            BlockingIOError: if there was nothing to read.
            EOFError: if the other side has hung up. Any other OSError also means that the connection is gone.
            ProtocolError: if a message is over the limit.
        """
        if self._message is not None:
            return self._go_on(self._message)
        data = self._read(_READ_BYTES)
        if not data:
            raise EOFError
        if self._start:
            data = self._start + data
        messages: list[Buffer] = []
        at = 0
        while len(data) - at >= _LENGTH.size:
            start = at + _LENGTH.size
            at = start + _LENGTH.unpack_from(data, at)[0]
            if at > len(data):
                self._begin(at - start, data[start:])
                break
            messages.append(data[start:at])
        self._start = data[at:]
        return messages

    def _begin(self, size: int, start: bytes) -> None:
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a message of {size:,} bytes is over the limit of {MAX_MESSAGE_BYTES:,}")
        # The rest is read straight into this. Unlike a bytearray, it costs nothing until then.
        self._message = np.empty(size, np.uint8).data
        self._message[: len(start)] = start
        self._filled = len(start)

    def _go_on(self, message: memoryview) -> list[Buffer]:
        count = self._read_into(message[self._filled :])
        if not count:
            raise EOFError
        self._filled += count
        if self._filled < len(message):
            return []
        self._message = None
        return [message]

    def close(self) -> None:
        self.socket.close()
