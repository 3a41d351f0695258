"""When faults are bad luck, and when they mean that the run cannot go on. No I/O."""

from __future__ import annotations

from sim_protocol.errors import RemoteSimError

# An episode that got this far shows that the simulator works, even if it never ends.
_HEALTHY_STEPS = 200
_START_ATTEMPTS = 3
_MAX_DELAY_S = 30.0


class Tolerance:
    def __init__(self, slots: int, *, has_worked: bool) -> None:
        self.has_worked, self._slots = has_worked, slots
        self.start_error: RemoteSimError | None = None
        self._failed_starts, self._failed_episodes = [0] * slots, 0

    def episode_began(self, slot: int) -> None:
        self.has_worked, self.start_error, self._failed_starts[slot] = True, None, 0

    def episode_finished(self) -> None:
        self._failed_episodes = 0

    def start_failed(self, slot: int, error: RemoteSimError) -> float:
        """Returns the delay before the next try."""
        self.start_error = error
        self._failed_starts[slot] += 1
        return float(min(0.25 * 2 ** min(self._failed_starts[slot] - 1, 10), _MAX_DELAY_S))

    def never_starts(self, others_are_trying: bool) -> bool:
        attempts = _START_ATTEMPTS * (self._slots + 1 if others_are_trying else 1)
        return not self.has_worked and sum(self._failed_starts) >= attempts

    def episode_failed(self, steps: int, error: RemoteSimError) -> None:
        self._failed_episodes = 0 if steps >= _HEALTHY_STEPS else self._failed_episodes + 1
        # One outage can take every running episode, so the limit lies beyond that.
        if self._failed_episodes >= 10 + self._slots:
            raise type(error)(f"{self._failed_episodes} episodes in a row have failed. In the last, {error}")
