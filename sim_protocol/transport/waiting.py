"""Waits for any of several sockets."""

from __future__ import annotations

import os
import selectors
import socket
from time import monotonic
from typing import Generic, TypeVar

Owner = TypeVar("Owner")

# Waking a core that has gone to sleep costs more than a cheap simulator's step. So while messages
# follow each other within this time, a waiter looks again and again instead of sleeping.
_QUICK_S = 0.0005
_QUICK_IN_A_ROW = 4
_yield = getattr(os, "sched_yield", lambda: None)


class Waiter(Generic[Owner]):
    """Each socket is watched under an owner, which `wait` gives back when the socket is ready."""

    def __init__(self) -> None:
        self._selector = selectors.DefaultSelector()
        self.has_spare_core = False  # Only then may it keep one busy.
        self._woke_at = 0.0
        self._quick_in_a_row = 0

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
        select = self._selector.select
        if timeout_s == 0 or not self.has_spare_core:
            return [entry.data for entry, _ in select(timeout_s)]
        ready = None
        quick_until = self._woke_at + _QUICK_S
        if self._quick_in_a_row >= _QUICK_IN_A_ROW:
            while not (ready := select(0)) and monotonic() < quick_until:
                _yield()
        ready = ready or select(timeout_s)
        self._woke_at = monotonic()
        self._quick_in_a_row = self._quick_in_a_row + 1 if self._woke_at < quick_until else 0
        return [entry.data for entry, _ in ready]

    def close(self) -> None:
        self._selector.close()
