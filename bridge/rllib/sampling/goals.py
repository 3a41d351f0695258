"""What one `sample()` is to collect, and so which episodes it may start. No I/O."""

from __future__ import annotations

import math
import statistics
from typing import Collection

from bridge.rllib.sampling.episodes import Ending, Episode
from bridge.rllib.sampling.quota import Quota


class Goal:
    """So many steps, from episodes that go on from one call to the next."""

    # Whether only finished episodes are handed over.
    is_whole = False

    def __init__(self, quota: Quota) -> None:
        self.quota = quota

    def room(self, running: Collection[Episode], *, is_working: bool) -> float:
        """How many more results may be taken. The call is over at 0."""
        return self.quota.remaining(is_working)

    def may_start(self, running: Collection[Episode]) -> bool:
        """Whether an idle instance should start an episode."""
        return True

    def began(self, episode: Episode) -> None:
        """Takes note of an episode's start."""

    def took_steps(self, units: int) -> None:
        """Counts steps as they arrive."""
        self.quota.own += units

    def ended(self, episode: Episode) -> None:
        """Takes note of an episode's end."""


class WholeEpisodes(Goal):
    """So many steps in whole episodes, for an algorithm that does not mind old ones."""

    is_whole = True

    def took_steps(self, units: int) -> None:
        pass

    def ended(self, episode: Episode) -> None:
        self.quota.own += episode.units


class FreshEpisodes(WholeEpisodes):
    """So many steps in whole episodes, all from the current weights.

    It starts only as many as it expects to need, and waits for all of them. `expected` is their length,
    as far as it is known, and without one the first episode runs alone.
    """

    def __init__(self, quota: Quota, expected: float | None) -> None:
        super().__init__(quota)
        self._earlier = expected
        self._lengths: list[int] = []

    @property
    def expected(self) -> float | None:
        """The mean length of this call's episodes, or the earlier estimate while none has finished."""
        return statistics.fmean(self._lengths) if self._lengths else self._earlier

    def room(self, running: Collection[Episode], *, is_working: bool) -> float:
        is_short = self.quota.remaining(is_working) > 0
        return math.inf if is_short or running else 0

    def may_start(self, running: Collection[Episode]) -> bool:
        # Short episodes end first, so this call's own mean starts out too low.
        expected = max(self.expected or math.inf, self._earlier or 0)
        return self.quota.own + sum(max(episode.units, expected) for episode in running) < self.quota.goal

    def ended(self, episode: Episode) -> None:
        super().ended(episode)
        if episode.ending is Ending.FINISHED:
            self._lengths.append(episode.units)


class EvaluationSteps(Goal):
    """So many steps, in episodes that each have room to finish. Only the last is left unfinished."""

    def __init__(self, quota: Quota, longest: float) -> None:
        super().__init__(quota)
        self._longest = longest

    def may_start(self, running: Collection[Episode]) -> bool:
        promised = sum(self._longest - episode.steps for episode in running)
        return not running or self.quota.own + promised + self._longest <= self.quota.goal


class EpisodeCount(WholeEpisodes):
    """So many episodes: the first that are started, not the first to finish.

    `started` lists those that have not been handed over, and grows as the loop starts more.
    """

    def __init__(self, quota: Quota, count: int, started: list[Episode]) -> None:
        super().__init__(quota)
        self._count = count
        self._started = started

    def room(self, running: Collection[Episode], *, is_working: bool) -> float:
        self.quota.remaining(is_working)
        is_met = len(self._started) >= self._count and all(first.ending for first in self._started[: self._count])
        return 0 if is_met else math.inf

    def may_start(self, running: Collection[Episode]) -> bool:
        return len(self._started) < self._count

    def began(self, episode: Episode) -> None:
        self._started.append(episode)

    def ended(self, episode: Episode) -> None:
        if episode.ending is Ending.LOST:
            self._started.remove(episode)
