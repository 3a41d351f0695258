"""Lets other threads wake one that waits on sockets."""

from __future__ import annotations

import contextlib
import socket


class Wakeup:
    """`socket` is readable from `ring` until `clear`."""

    def __init__(self) -> None:
        self.socket, self._sender = socket.socketpair()
        self.socket.setblocking(False)
        self._sender.setblocking(False)

    def ring(self) -> None:
        with contextlib.suppress(OSError):  # It is full or closed, so nobody waits.
            self._sender.send(b"!")

    def clear(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self.socket.recv(4096)

    def close(self) -> None:
        self.socket.close()
        self._sender.close()
