"""Where an instance goes, and how many a trainer may hold. No I/O."""

from __future__ import annotations

import random
from typing import Iterable, Iterator, Sequence, TypeVar

from bridge.connections.server_state import ServerState
from bridge.pool.state import Slot, SlotTable
from sim_protocol.v1 import simulator_pb2 as pb

Server = TypeVar("Server", bound=ServerState)

_EVICT_AFTER_S = 2.0
_random = random.SystemRandom()  # Seeded runners must not all pick the same server.


def place(table: SlotTable, servers: Sequence[Server], now: float, *, is_urgent: bool) -> Iterator[tuple[Slot, Server]]:
    """A server for each waiting slot that can have one. Each is to be opened before the next is asked for."""
    room = table.share - table.live
    for slot, since in list(table.unplaced.items()):
        if now < slot.not_before:
            continue
        server = choose(servers, now)
        if not server and is_urgent and now - since > _EVICT_AFTER_S:
            server = _random.choice(servers)  # Asking a full server makes it evict.
        if not server or room <= 0:
            return
        room -= 1
        yield slot, server


def choose(servers: Sequence[Server], now: float) -> Server | None:
    """The server with the largest part of its capacity free, or None if all are full."""

    def appeal(server: Server) -> tuple[bool, float, int]:
        capacity = server.heartbeat.load.capacity if server.heartbeat else 0
        return now >= server.avoid_until, server.free / max(capacity, 1), server.free

    ranked = [(appeal(server), server) for server in servers if server.free > 0]
    best = max((rank for rank, _ in ranked), default=None)
    return _random.choice([server for rank, server in ranked if rank == best]) if ranked else None


def fair_share(own: pb.Claim, heartbeats: Iterable[pb.Heartbeat]) -> int:
    """Splits all capacity evenly between claims; what one does not want goes to the others.

    Every claimant sees the same heartbeats, so their shares agree without any talk between them.
    """
    left = 0
    claims = {}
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
