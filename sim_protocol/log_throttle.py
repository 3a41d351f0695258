"""Keeps a repeating message from flooding a log."""

from __future__ import annotations

import logging
import time


class ThrottledLog:
    """Logs a burst of messages in each period, then counts the rest and says how many."""

    def __init__(self, log: logging.Logger, level: int, burst: int, period_s: float) -> None:
        self._log, self._level, self._burst, self._period_s = log, level, burst, period_s
        self._period_end, self._seen = 0.0, 0

    def __call__(self, message: str) -> None:
        now = time.monotonic()
        if now >= self._period_end:
            if self._seen > self._burst:
                self._log.log(self._level, "(%d similar messages were left out)", self._seen - self._burst)
            self._period_end, self._seen = now + self._period_s, 0
        self._seen += 1
        if self._seen <= self._burst:
            self._log.log(self._level, "%s", message)
