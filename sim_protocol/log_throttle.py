"""Keeps a repeating message from flooding a log."""

from __future__ import annotations

import logging
import time

from sim_protocol.text import printable


class ThrottledLog:
    """Logs a burst of messages in each period, then counts the rest and says how many."""

    def __init__(self, log: logging.Logger, level: int, burst: int, period_s: float) -> None:
        self._log = log
        self._level = level
        self._burst = burst
        self._period_s = period_s
        self._period_end = 0.0
        self._seen = 0

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if now >= self._period_end:
            if self._seen > self._burst:
                self._log.log(self._level, "(%d similar messages were left out)", self._seen - self._burst)
            self._period_end = now + self._period_s
            self._seen = 0
        self._seen += 1
        if self._seen <= self._burst:
            self._log.log(self._level, "%s", printable(message))
