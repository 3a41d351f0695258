"""The two ends of the hop between the server and one worker process.

Requests go down as length-prefixed messages. Each reply comes up as a serialized Reply, which the
server passes on unread, behind a short Receipt that tells the server what it needs to know.
Steps on a lane pass the server by. It gets their receipts later, and sees in shared memory that one runs.
"""

from __future__ import annotations

import marshal
import mmap
import selectors
import socket
import struct
import time
from typing import Any, Iterator, NamedTuple

from sim_protocol.lanes import Lane
from sim_protocol.limits import MAX_LANE_MESSAGE_BYTES
from sim_protocol.values.flatten import LENT_BYTES

# Large replies cross in shared memory where there is any. Only the pages in use cost memory.
SHARED_BYTES = 32 << 20
_READ_BYTES = 256 << 10
_LENGTH = struct.Struct("<I")
_HEADER = struct.Struct("<II?")  # receipt size, reply size, whether the reply is in shared memory
# Shared memory starts with when the running lane step began, or 0, and whether a reply waits after that.
_BEGAN = struct.Struct("d")
_IS_FULL = _BEGAN.size
_REPLY = _IS_FULL + 1
_REPORT_S = 2.0


class Receipt(NamedTuple):
    answered: list[int]  # instances that may be asked again
    in_episode: dict[int, bool]  # where that has changed
    gone: list[int]
    step_seconds: list[float]
    faults: list[tuple[int, int, str]]  # instance, cause, message

    @classmethod
    def empty(cls) -> Receipt:
        return cls([], {}, [], [], [])


class WorkerEnd:
    def __init__(self, connection: socket.socket, shared: mmap.mmap | None) -> None:
        connection.setblocking(True)
        connection.set_inheritable(False)
        self._socket = connection
        self._shared: Any = shared  # Never None where there are lanes.
        self._selector = selectors.DefaultSelector()
        self._selector.register(connection, selectors.EVENT_READ)
        self._answers_on: Lane | None = None
        self._report_at = 0.0

    def add_lane(self, lane: Lane) -> None:
        self._selector.register(lane.socket, selectors.EVENT_READ, lane)

    def requests(self) -> Iterator[tuple[bytes, bool]]:
        """Each request, and whether it came on the lane. An empty one asks for a receipt."""
        unread = bytearray()
        while True:
            for entry, _ in self._selector.select(_REPORT_S if self._report_at else None):
                if entry.data is None:
                    if not (data := self._socket.recv(_READ_BYTES)):
                        yield b"", False
                        return
                    unread += data
                    for request in _whole_requests(unread):
                        yield request, False
                elif request := entry.data.receive():
                    self._answers_on = entry.data
                    _BEGAN.pack_into(self._shared, 0, time.monotonic())
                    yield request, True
                    _BEGAN.pack_into(self._shared, 0, 0.0)
                    self._answers_on = None
                else:
                    self._selector.unregister(entry.fileobj)
            if self._report_at and time.monotonic() >= self._report_at:
                self._report_at = 0.0
                yield b"", False

    def send_on_lane(self, chunks: list[Any]) -> bool:
        """Whether the request came there, and the reply has gone."""
        if self._answers_on is None:
            return False
        now = time.monotonic()
        _BEGAN.pack_into(self._shared, 0, now)
        self._report_at = self._report_at or now + _REPORT_S
        return sum(map(len, chunks)) <= MAX_LANE_MESSAGE_BYTES and self._answers_on.send(b"".join(chunks))

    def send(self, receipt: Receipt, chunks: list[Any]) -> None:
        summary, size, shared = marshal.dumps(tuple(receipt)), sum(map(len, chunks)), self._shared
        if shared is not None and LENT_BYTES <= size <= SHARED_BYTES - _REPLY and not shared[_IS_FULL]:
            shared.seek(_IS_FULL)
            for chunk in (b"\1", *chunks):
                shared.write(chunk)
            self._socket.sendall(_HEADER.pack(len(summary), size, True) + summary)
        else:
            self._socket.sendall(b"".join([_HEADER.pack(len(summary), size, False), summary, *chunks]))


def _whole_requests(unread: bytearray) -> Iterator[bytes]:
    while len(unread) >= _LENGTH.size and len(unread) >= (end := _LENGTH.size + _LENGTH.unpack_from(unread)[0]):
        yield bytes(unread[_LENGTH.size : end])
        del unread[:end]


class ServerEnd:
    """Never blocks, so that a stuck worker holds up no other."""

    def __init__(self, connection: socket.socket, shared: mmap.mmap | None) -> None:
        connection.setblocking(False)
        self.socket, self._shared = connection, shared
        self.unsent, self._unread = bytearray(), bytearray()

    @property
    def lane_step_began(self) -> float:
        """0 if none runs."""
        return 0.0 if self._shared is None else float(_BEGAN.unpack(self._shared[: _BEGAN.size])[0])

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
                replies.append((receipt, self._shared[_REPLY : _REPLY + size]))
                self._shared[_IS_FULL] = 0
            else:
                replies.append((receipt, bytes(memoryview(unread)[start:end])))
            del unread[:end]
        return replies

    def close(self) -> None:
        self.socket.close()
        if self._shared is not None:
            self._shared.close()
