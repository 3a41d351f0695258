"""Follows what a worker prints: a limited share goes to the log, and the end is kept for errors."""

from __future__ import annotations

import logging
import os
import time

from sim_protocol.log_throttle import ThrottledLog

_READ_BYTES = 64 << 10
_TAIL_BYTES = 4 << 10
_LINE_BYTES = 1000
_MOST_LINES_AT_ONCE = 100
_PAUSE_S = 0.02


class Output:
    """Reads a pipe, so that a talkative simulator needs no room on any disk."""

    def __init__(self, pipe: int, name: str) -> None:
        self._pipe = pipe
        self._name = name
        self._log = ThrottledLog(logging.getLogger(__name__), logging.INFO, burst=50, period_s=30)
        self._tail = b""

    @property
    def tail(self) -> str:
        """The last few thousand characters."""
        return self._tail.decode(errors="replace").rstrip()

    def follow(self) -> None:
        """Runs until the pipe's last writer has gone."""
        unfinished = b""
        while data := os.read(self._pipe, _READ_BYTES):
            self._tail = (self._tail + data[-_TAIL_BYTES:])[-_TAIL_BYTES:]
            *lines, unfinished = (unfinished + data).replace(b"\r\n", b"\n").replace(b"\r", b"\n").split(b"\n")
            unfinished = unfinished[:_LINE_BYTES]
            self._show(lines[:_MOST_LINES_AT_ONCE])
            if len(data) < _TAIL_BYTES:  # Otherwise each print would wake this thread.
                time.sleep(_PAUSE_S)
        self._show([unfinished])
        os.close(self._pipe)

    def _show(self, lines: list[bytes]) -> None:
        for line in filter(None, lines):
            self._log(f"{self._name}: {line[:_LINE_BYTES].decode(errors='replace')}")
