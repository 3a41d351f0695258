"""Lets the runners of one algorithm fill a round together, so that a slow one idles no other."""

from __future__ import annotations

import contextlib
import time

import ray
from ray.actor import ActorHandle

_REPORT_S = 0.05
_OVERSHOOT = 0.05
_ANSWER_S = 10.0
_OVER = 2**62


class SharedStepCounter:
    """Counts the steps of a round, and of the whole run. It runs as a small Ray actor."""

    def __init__(self) -> None:
        self._round = -1
        self._in_round = 0
        self._in_all = 0
        self._last_working = float("-inf")

    def add(self, round_number: int, steps: int, is_working: bool) -> int:
        """Adds a runner's steps, and returns those of all runners in that round."""
        self._in_all += steps
        if round_number > self._round:
            self._round = round_number
            self._in_round = 0
        if is_working:
            self._last_working = time.monotonic()
        if round_number < self._round:
            return _OVER
        self._in_round += steps
        return self._in_round

    def call_off(self, round_number: int) -> None:
        """Makes a round count as complete."""
        self._round = max(self._round, round_number)
        self._in_round = _OVER

    def steps(self) -> int:
        """All steps that have been reported."""
        return self._in_all

    def seconds_since_working(self) -> float:
        """How long it is since any runner had a running episode."""
        return time.monotonic() - self._last_working


def start_counter() -> ActorHandle:
    """Starts the actor, and waits for it, since a runner's time must not run meanwhile."""
    counter = ray.remote(num_cpus=0, max_restarts=-1, max_task_retries=-1)(SharedStepCounter).remote()
    ray.wait([counter.steps.remote()], timeout=60)
    return counter


class Quota:
    """The steps that one `sample()` is to collect. With a round number, it shares them with other runners."""

    def __init__(
        self, steps: float, counter: ActorHandle | None = None, round_number: int | None = None, runners: int = 1
    ) -> None:
        self.goal = steps
        self.own = 0
        self._counter = counter
        self._round = round_number
        self._runners = runners
        self._reported = 0
        self._others = 0
        self._reported_at = time.monotonic()
        self._quantum = max(1, int(min(steps, _OVER) * _OVERSHOOT / runners))

    def remaining(self, is_working: bool) -> float:
        """The steps that are still missing."""
        if self._counter:
            self._report(self._counter, is_working)
        return self.goal - self.own - self._others

    def _report(self, counter: ActorHandle, is_working: bool) -> None:
        unreported = self.own - self._reported
        silent_s = time.monotonic() - self._reported_at
        if self._round is None:
            if silent_s < 1:
                return
            counter.add.remote(-1, unreported, is_working)
        elif unreported >= self._quantum or silent_s > _REPORT_S or self.own + self._others >= self.goal:
            try:
                total = ray.get(counter.add.remote(self._round, unreported, is_working), timeout=_ANSWER_S)
                self._others = total - self.own
            except ray.exceptions.GetTimeoutError:  # The others cannot reach it either, so each takes its share.
                self._counter = None
                self._others = int(self.goal - self.goal / self._runners)
        else:
            return
        self._reported = self.own
        self._reported_at = time.monotonic()

    def others_worked_within(self, seconds: float) -> bool:
        """Whether some runner has had a running episode that recently."""
        with contextlib.suppress(ray.exceptions.GetTimeoutError):
            if self._counter:
                return bool(ray.get(self._counter.seconds_since_working.remote(), timeout=_ANSWER_S) < seconds)
        return False

    def call_off(self) -> None:
        """Ends the round for everyone, so that a fatal error reaches the user without delay."""
        if self._counter and self._round is not None:
            self._counter.call_off.remote(self._round)
