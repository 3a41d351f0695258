"""Where an instance goes, and how many a trainer may hold. No I/O."""

from __future__ import annotations

import random
from typing import Any, Iterable, Sequence

from sim_protocol.v1 import simulator_pb2 as pb

_random = random.SystemRandom()  # Seeded runners must not all pick the same server.


def choose(links: Sequence[Any], now: float) -> Any:
    """The server with the largest part of its capacity free, or None if all are full."""

    def appeal(link: Any) -> tuple[bool, float, int]:
        return now >= link.avoid_until, link.free / max(link.heartbeat.load.capacity, 1), link.free

    ranked = [(appeal(link), link) for link in links if link.free > 0]
    best = max((rank for rank, _ in ranked), default=None)
    return _random.choice([link for rank, link in ranked if rank == best]) if ranked else None


def fair_share(own: pb.Claim, heartbeats: Iterable[pb.Heartbeat]) -> int:
    """Splits all capacity evenly between claims; what one does not want goes to the others.

    Every claimant sees the same heartbeats, so their shares agree without any talk between them.
    """
    left, claims = 0, {}
    for heartbeat in heartbeats:
        left += heartbeat.load.capacity - heartbeat.unclaimed
        claims.update({claim.client: claim for claim in heartbeat.claims})
    claims[own.client] = own
    ordered = sorted(claims.values(), key=lambda claim: (claim.wanted, claim.client))
    urgent = [claim for claim in ordered if claim.priority]
    ordinary = [claim for claim in ordered if not claim.priority]
    # Evaluation comes first, but on a shrunken fleet it leaves training at least half.
    reserved = min(sum(claim.wanted for claim in urgent), left // 2 if ordinary else left)
    if own.priority:
        return max(_split(reserved, urgent)[own.client], 1)
    return _split(left - reserved, ordinary)[own.client]


def _split(total: int, claims: list[pb.Claim]) -> dict[str, int]:
    shares = {}
    for position, claim in enumerate(claims):
        shares[claim.client] = min(claim.wanted, max(total, 0) // (len(claims) - position))
        total -= shares[claim.client]
    return shares
