"""Waits for any of several sockets."""

from __future__ import annotations

import selectors
import socket
from typing import Generic, TypeVar

Owner = TypeVar("Owner")


class Waiter(Generic[Owner]):
    """Each socket is watched under an owner, which `wait` gives back when the socket is ready."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()

    def watch(self, connection: socket.socket, owner: Owner) -> None:
        """Watches for something to read."""
        self._selector.register(connection, selectors.EVENT_READ, owner)

    def watch_writing(self, connection: socket.socket, owner: Owner, is_wanted: bool) -> None:
        """Also watches for room to write, or no longer."""
        self._selector.modify(connection, selectors.EVENT_READ | (selectors.EVENT_WRITE if is_wanted else 0), owner)

    def forget(self, connection: socket.socket) -> None:
        self._selector.unregister(connection)

    def wait(self, timeout_s: float | None) -> list[Owner]:
        """The owners of the sockets that are ready, once there are any or the time is up."""
        return [entry.data for entry, _ in self._selector.select(timeout_s)]

    def close(self) -> None:
        self._selector.close()
