"""Lets the runners of one algorithm fill a round together, so that a slow one idles no other."""

from __future__ import annotations

import time
from typing import Any

import ray

_REPORT_S = 0.05
_OVERSHOOT = 0.05


class SharedStepCounter:
    """Runs as a small Ray actor."""

    def __init__(self) -> None:
        self._round, self._total, self._last_working = -1, 0, float("-inf")

    def add(self, round_number: int, steps: int, is_working: bool) -> int:
        if round_number > self._round:
            self._round, self._total = round_number, 0
        if is_working:
            self._last_working = time.monotonic()
        if round_number < self._round:
            return 2**62
        self._total += steps
        return self._total

    def seconds_since_working(self) -> float:
        return time.monotonic() - self._last_working


def start_tally() -> Any:
    return ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(SharedStepCounter).remote()


class Quota:
    """The steps that one `sample()` is to collect. With a round number, it shares them with others."""

    def __init__(self, steps: float, tally: Any = None, round_number: int | None = None, runners: int = 1) -> None:
        self.goal, self._tally, self._round = steps, tally, round_number
        self.own = self._reported = self._others = 0
        self._reported_at = time.monotonic()
        self._quantum = max(1, int(min(steps, 2**62) * _OVERSHOOT / runners))

    def remaining(self, is_working: bool) -> float:
        if self._tally:
            self._report(is_working)
        return self.goal - self.own - self._others

    def _report(self, is_working: bool) -> None:
        unreported, silent_s = self.own - self._reported, time.monotonic() - self._reported_at
        if self._round is None:
            if silent_s > 1:
                self._tally.add.remote(-1, 0, is_working)
                self._reported_at = time.monotonic()
        elif unreported >= self._quantum or silent_s > _REPORT_S or self.own + self._others >= self.goal:
            self._others = ray.get(self._tally.add.remote(self._round, unreported, is_working)) - self.own
            self._reported, self._reported_at = self.own, time.monotonic()

    def others_worked_within(self, seconds: float) -> bool:
        return bool(self._tally) and ray.get(self._tally.seconds_since_working.remote()) < seconds

    def call_off(self) -> None:
        """Ends the round for everyone, so that a fatal error reaches the user without delay."""
        if self._tally and self._round is not None:
            self._tally.add.remote(self._round, 2**62, False)
