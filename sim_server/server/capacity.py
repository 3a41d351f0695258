"""The server's capacity, which all its streams share."""

from __future__ import annotations

import threading
from collections import Counter

from sim_protocol.v1 import simulator_pb2 as pb


class Capacity:
    """Counts the instances that each holder has, and keeps its claim. A holder is any object."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.draining = False
        self._lock = threading.Lock()
        self._held: Counter[object] = Counter()
        self._claims: dict[object, pb.Claim] = {}

    def take(self, holder: object) -> bool:
        """Whether there was room for one more instance."""
        with self._lock:
            if self.draining or self.used >= self.capacity:
                return False
            self._held[holder] += 1
            self.used += 1
            return True

    def give_back(self, holder: object) -> None:
        with self._lock:
            self.used -= 1
            self._held[holder] -= 1
            if not self._held[holder]:
                del self._held[holder]

    def set_claim(self, holder: object, claim: pb.Claim | None) -> None:
        with self._lock:
            self._claims.pop(holder, None)
            if claim is not None:
                self._claims[holder] = claim

    def claimed(self) -> int:
        """How many instances all trainers want."""
        with self._lock:
            return sum(claim.wanted for claim in self._claims.values())

    def who_must_yield_to(self, holder: object) -> object:
        """The ordinary claimant with the most instances, if `holder` has priority."""
        with self._lock:
            if self.draining or holder not in self._claims or not self._claims[holder].priority:
                return None
            others = [other for other, claim in self._claims.items() if not claim.priority and self._held[other]]
            return max(others, key=self._held.__getitem__, default=None)

    def load(self) -> pb.Load:
        return pb.Load(capacity=self.capacity, used=self.used, draining=self.draining)

    def heartbeat(self, holder: object) -> pb.Heartbeat:
        """A heartbeat with what that holder is told about the capacity."""
        with self._lock:
            return pb.Heartbeat(
                load=self.load(),
                held=self._held[holder],
                claims=list(self._claims.values()) if holder in self._claims else [],
                unclaimed=self.used - sum(self._held[claimant] for claimant in self._claims),
            )
