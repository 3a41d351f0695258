"""Decides how many pods a cluster has room for. It does no I/O.

Pods that wait for room do harm: they take whatever becomes free, such as a killed trainer's share of a quota, and they
hold up rolling updates. So they are given up, and asked for again later. By then an autoscaler may have added nodes.
"""

from __future__ import annotations

import math

from bridge.targets.k8s.fleet import Fleet

PATIENCE_S = 60.0
# No autoscaler adds to a quota, and no priority wins a trainer's share of it back.
REFUSED_PATIENCE_S = 5.0
FIRST_RETRY_S = 300.0
_LONGEST_RETRY_S = 3600.0


class Room:
    """Turns what one run sees of the fleet into a limit, which all runs on that fleet share."""

    def __init__(self) -> None:
        self._blocked_since = math.inf
        self._retry_at = math.inf
        self._retry_s = FIRST_RETRY_S
        self._has_made_way = False

    def next_limit(self, limit: int | None, fleet: Fleet, now: float) -> int | None:
        """The most pods to ask for from now on, or None for no limit."""
        self._blocked_since = min(self._blocked_since, now) if fleet.obstacle else math.inf
        if limit is None:
            self._retry_at = math.inf
            self._has_made_way = False
        elif self._retry_at == math.inf:
            self._retry_at = now + self._retry_s
        if now >= self._retry_at:
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
            self._blocked_since = math.inf
            return None
        if now - self._blocked_since < (REFUSED_PATIENCE_S if fleet.is_refused else PATIENCE_S):
            return limit
        self._blocked_since = math.inf
        if fleet.placed < fleet.replicas:
            return fleet.placed
        # Only a rolling update's new pods wait. If one free place does not help them, more will not either.
        if fleet.leaving or self._has_made_way:
            return limit
        self._has_made_way = True
        return fleet.replicas - 1
