"""The two ends of the hop between the server and one worker process.

Requests go down as length-prefixed messages. Each reply comes up as a serialized Reply, which the
server passes on unread, behind a short Receipt that tells the server what it needs to know.
"""

from __future__ import annotations

import marshal
import mmap
import select
import socket
import struct
from typing import Any, Iterator, NamedTuple

from sim_protocol.flatten import LENT_BYTES

# Large replies cross in shared memory where there is any. Only the pages in use cost memory.
SHARED_BYTES = 32 << 20
_READ_BYTES = 256 << 10
_LENGTH = struct.Struct("<I")
_HEADER = struct.Struct("<II?")  # receipt size, reply size, whether the reply is in shared memory


class Receipt(NamedTuple):
    answered: list[int]  # instances that may be asked again
    finished: list[int]  # those of them whose episode is over
    gone: list[int]
    step_seconds: list[float]
    faults: list[tuple[int, int, str]]  # instance, cause, message

    @classmethod
    def empty(cls) -> Receipt:
        return cls([], [], [], [], [])


class WorkerEnd:
    def __init__(self, connection: socket.socket, shared: mmap.mmap | None) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        self._socket, self._shared = connection, shared

    def requests(self) -> Iterator[bytes]:
        unread = bytearray()
        # A blocked recv() would also be woken, for nothing, whenever the server reads a reply.
        while select.select([self._socket], [], []) and (data := self._socket.recv(_READ_BYTES)):
            unread += data
            while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
                yield bytes(unread[_LENGTH.size : end])
                del unread[:end]

    def send(self, receipt: Receipt, chunks: list[Any]) -> None:
        summary, size, shared = marshal.dumps(tuple(receipt)), sum(map(len, chunks)), self._shared
        # The first byte says that the server has yet to read the previous reply.
        if shared is not None and LENT_BYTES <= size < SHARED_BYTES and not shared[0]:
            shared.seek(0)
            for chunk in (b"\1", *chunks):
                shared.write(chunk)
            self._socket.sendall(_HEADER.pack(len(summary), size, True) + summary)
        else:
            self._socket.sendall(b"".join([_HEADER.pack(len(summary), size, False), summary, *chunks]))


class ServerEnd:
    """Never blocks, so that a stuck worker holds up no other."""

    def __init__(self, connection: socket.socket, shared: mmap.mmap | None) -> None:
        connection.setblocking(False)
        self.socket, self._shared = connection, shared
        self.unsent, self._unread = bytearray(), bytearray()

    def send(self, request: bytes) -> None:
        self.unsent += _LENGTH.pack(len(request))
        self.unsent += request
        self.flush()

    def flush(self) -> None:
        try:
            del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The worker is gone, which `receive` reports.
            self.unsent.clear()

    def receive(self) -> list[tuple[Receipt, bytes]]:
        """Reads once, and returns the replies that this completes."""
        data = self.socket.recv(_READ_BYTES)
        if not data:
            raise EOFError
        unread, replies = self._unread, []
        unread += data
        while len(unread) >= _HEADER.size:
            summary_size, size, is_shared = _HEADER.unpack_from(unread)
            start = _HEADER.size + summary_size
            end = start if is_shared else start + size
            if len(unread) < end:
                break
            receipt = Receipt(*marshal.loads(unread[_HEADER.size : start]))
            if is_shared and self._shared is not None:
                replies.append((receipt, self._shared[1 : 1 + size]))
                self._shared[0] = 0
            else:
                replies.append((receipt, bytes(memoryview(unread)[start:end])))
            del unread[:end]
        return replies

    def close(self) -> None:
        self.socket.close()
        if self._shared is not None:
            self._shared.close()
