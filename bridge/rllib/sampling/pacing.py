"""Spreads out a crowd of instances. No I/O.

Hundreds that get their actions at once also finish at once, and starve the runner each time they do.
"""

from __future__ import annotations

import math

_BURST = 32
_GROUP = 16  # So that a pass of the policy is still shared.
_HEADROOM = 1.1
# About the CPU time that one step's round trip takes. Wider gaps would gain nothing.
_WIDEST_GAP_S = 0.00025
# What a result may wait for others. A pass for every few would take the CPU that the crowd needs.
_GATHER_SHARE_OF_STEP = 0.02


class BurstLimiter:
    """Limits how many results are taken at once, so that the instances do not all step at the same moment."""

    def __init__(self) -> None:
        self._gather_s = 0.0
        self._took_at = -math.inf
        self._gap_s = self._due = 0.0

    def fit(self, instances: int, quickest_step_s: float) -> None:
        """The pace stays above what the instances can deliver, so it holds back only a burst."""
        is_crowd = instances > 2 * _BURST
        self._gap_s = min(quickest_step_s / instances / _HEADROOM, _WIDEST_GAP_S) if is_crowd else 0.0
        self._gather_s = min(_BURST * self._gap_s, _GATHER_SHARE_OF_STEP * quickest_step_s)

    def delay_s(self, now: float) -> float:
        """How long to wait before the next result may be taken."""
        paced_at = self._due - (_BURST - _GROUP) * self._gap_s
        return max(paced_at - now, self._took_at + self._gather_s - now, 0.0)

    def allowance(self, now: float) -> float:
        """How many results may be taken now."""
        return max(_BURST - max(self._due - now, 0) / self._gap_s, 1) if self._gap_s else math.inf

    def took(self, now: float, count: int) -> None:
        """Counts results that were taken."""
        self._due = max(self._due, now) + count * self._gap_s
        if count:
            self._took_at = now
