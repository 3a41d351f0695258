"""Follows what a worker prints: a limited share goes to the log, and the end is kept for errors."""

from __future__ import annotations

import logging
import os

from sim_protocol.log_throttle import ThrottledLog

_READ_BYTES = 8 << 10
_FILE_BYTES = 1 << 20


class Output:
    def __init__(self, path: str, name: str) -> None:
        self._path, self._name, self._position = path, name, 0
        self._log = ThrottledLog(logging.getLogger(__name__), logging.INFO, burst=50, period_s=30)
        self.tail = ""

    def follow(self) -> None:
        try:
            size = os.path.getsize(self._path)
            if size == self._position:
                return
            with open(self._path, "r+b") as file:
                file.seek(max(self._position, size - _READ_BYTES))
                text = file.read(_READ_BYTES).decode(errors="replace")
                self._position = file.tell()
                if size > _FILE_BYTES:
                    self._position = file.truncate(0)
        except OSError:  # The worker has not opened it yet.
            return
        self.tail = (self.tail + text)[-_READ_BYTES // 2 :]
        for line in text.splitlines():
            self._log(f"{self._name}: {line[:1000]}")
