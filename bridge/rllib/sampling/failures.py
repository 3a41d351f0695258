"""When faults are bad luck, and when they mean that the run cannot go on. No I/O."""

from __future__ import annotations

from collections import defaultdict
from typing import Iterable

from sim_protocol.errors import RemoteSimError

# An episode that got this far shows that the simulator works, even if it never ends.
_HEALTHY_STEPS = 200
# Crashes that a policy may have caused are expected, so it takes ten times as many.
_PENALISED_WEIGHT = 0.1
_START_ATTEMPTS = 3
_MAX_DELAY_S = 30.0
_BROKEN_SERVER_DELAY_S = 2.0


class FailurePolicy:
    """Counts failed starts for each slot, and failed episodes for each server."""

    def __init__(self, slots: int, *, has_worked: bool) -> None:
        self.has_worked = has_worked
        self.start_error: RemoteSimError | None = None
        self._failed_starts = [0] * slots
        self._failed_episodes: defaultdict[str, float] = defaultdict(float)  # in a row, by server
        self._broken: set[str] = set()

    def episode_began(self, slot: int) -> None:
        """Takes note that a slot's instance has started, and answered a reset."""
        self.has_worked = True
        self.start_error = None
        self._failed_starts[slot] = 0

    def episode_finished(self, server: str) -> None:
        """Takes note that a server works."""
        self._failed_episodes.pop(server, None)
        self._broken.discard(server)

    def start_failed(self, slot: int, error: RemoteSimError) -> float:
        """Returns the delay before the next try."""
        self.start_error = error
        self._failed_starts[slot] += 1
        return float(min(0.25 * 2 ** min(self._failed_starts[slot] - 1, 10), _MAX_DELAY_S))

    def never_starts(self, starting_slots: Iterable[int]) -> bool:
        """A slot on its first try may hold the one licence that the others are refused."""
        has_hope = self.has_worked or any(not self._failed_starts[slot] for slot in starting_slots)
        return not has_hope and sum(self._failed_starts) >= _START_ATTEMPTS

    def episode_failed(self, server: str, instances: int, steps: int, *, is_penalised: bool) -> float:
        """Returns the delay before the next try."""
        if steps >= (1 if is_penalised else _HEALTHY_STEPS):
            self.episode_finished(server)
            return 0.0
        self._failed_episodes[server] += _PENALISED_WEIGHT if is_penalised else 1
        # One outage can take every running episode, so the limit lies beyond that.
        if self._failed_episodes[server] >= 10 + instances:
            self._broken.add(server)
        return _BROKEN_SERVER_DELAY_S if server in self._broken else 0.0

    def all_are_broken(self, servers: Iterable[str]) -> bool:
        """Whether there are servers, and too many episodes in a row have failed on each."""
        return bool(listed := set(servers)) and listed <= self._broken
