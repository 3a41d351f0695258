"""Spreads instances over a long episode. No I/O.

Instances that start together stay together if episodes have a fixed length. Each batch then shows one
stretch of the episode, and the policy forgets the others. The length is seldom known, so each instance
restarts at its step t with probability 1/t. As in reservoir sampling, the times since the last restart
are then spread evenly at every moment. One instance never restarts. The end of its episode ends this, and so
do enough episodes that end by themselves, which show that no help is needed.
"""

from __future__ import annotations

import math
import random

from bridge.rllib.sampling.episodes import Ending, Episode

# An episode that outlasts this may never end.
_LAST_STEP = 10_000


class Spreader:
    """Chooses where episodes are cut, and which of them may still count in the returns."""

    def __init__(self, first_step: float, instances: int, seed: int) -> None:
        self._ends_to_go = max(instances // 4, 3)
        self._first_step = first_step
        self._random = random.Random(seed)
        self._leader: Episode | None = None
        self._at_risk: list[Episode] = []
        self._shortest = math.inf
        self._has_cut = False
        self.is_active = first_step < _LAST_STEP

    def began(self, episode: Episode) -> None:
        """Sets the episode's `cut_at`."""
        if not self.is_active:
            return
        if self._leader is None:
            self._leader = episode
            return
        now = self._leader.steps
        restart_at = max(now, self._first_step) / (1 - self._random.random())
        if restart_at < _LAST_STEP:
            episode.cut_at = restart_at - now
        self._at_risk.append(episode)

    def ended(self, episode: Episode) -> None:
        """Takes note of any episode's end."""
        if not self.is_active:
            return
        self._has_cut |= episode.ending is Ending.CUT
        if episode.ending is Ending.FINISHED:
            self._shortest = min(self._shortest, episode.steps)
            self._ends_to_go -= 1
        if episode is self._leader and episode.ending is Ending.LOST:
            running = [other for other in self._at_risk if not other.ending]
            self._leader = max(running, key=lambda other: other.steps, default=None)
            if self._leader:
                self._leader.cut_at = math.inf
        elif self._leader and (self._leader.ending or self._leader.steps >= _LAST_STEP or self._ends_to_go <= 0):
            self._finish()

    def _finish(self) -> None:
        """Long episodes were the likeliest to be cut, so those that escaped would make a mean of short ones.

        An episode still counts if it was at risk only for a time in which none has ended by itself.
        """
        self.is_active = False
        assert self._leader
        lengths_vary = self._shortest < self._leader.steps
        for episode in self._at_risk:
            episode.cut_at = math.inf
            may_be_biased = lengths_vary if episode.ending else episode.steps > self._shortest
            if self._has_cut and may_be_biased and episode is not self._leader:
                episode.is_counted = False
        self._at_risk.clear()
