"""A seed of its own for every episode of a run. No I/O.

Episodes are numbered, and each runner takes every `lanes`-th number. Seeds stay below 2**31,
which is all that many simulators accept.
"""

from __future__ import annotations

import numpy as np

_HALF = 2**30
_SCRAMBLE = 663_608_943  # Odd, so it permutes; consecutive seeds suit simple generators badly.


class Seeds:
    """The seeds of one runner's episodes. No other runner draws the same ones."""

    def __init__(self, run_seed: int | None, lane: int, lanes: int, *, is_evaluation: bool) -> None:
        self._lane = lane % lanes
        self._lanes = lanes
        self._offset = _HALF * is_evaluation
        self._is_fresh = True
        # No number from here on has been used.
        self.floor = int(np.random.SeedSequence(run_seed).generate_state(1)[0])

    def draw(self) -> int:
        """The next episode's seed."""
        number = self.floor + (self._lane - self.floor) % self._lanes
        self.floor = number + 1
        self._is_fresh = False
        return number * _SCRAMBLE % _HALF + self._offset

    def continue_from(self, floor: int, unreported: int = 0) -> None:
        """`unreported` is how many seeds an earlier life of this runner may have drawn past `floor`."""
        self.floor = floor + unreported * self._lanes if self._is_fresh else max(self.floor, floor)
        self._is_fresh = False

    def skip_lost(self, unreported: int) -> None:
        """A runner died. It may have been new, and so have skipped ahead before it drew."""
        self.continue_from(self.floor + 2 * (unreported + 1) * self._lanes)
