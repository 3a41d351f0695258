"""What a client knows of one server. No I/O."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from sim_protocol.v1 import simulator_pb2 as pb

if TYPE_CHECKING:
    from bridge.pool.state import Slot

_AVOID_S = 30.0
_stream_numbers = itertools.count(1)


class ServerState:
    """It lasts as long as one stream to that server."""

    def __init__(self, address: str) -> None:
        self.address = address
        self.stream_number = next(_stream_numbers)
        self.heartbeat: pb.Heartbeat | None = None
        self.description: pb.Description | None = None  # of the instance that opened last
        self.slots: dict[int, Slot] = {}  # by instance number
        self.instances_opened = 0
        self.most_instances = 0  # that it has held at once
        self.is_listed = True  # by the target
        self.avoid_until = 0.0

    @property
    def is_leaving(self) -> bool:
        """Whether it should be given no new episode."""
        return not self.is_listed or (self.heartbeat is not None and self.heartbeat.load.draining)

    @property
    def is_packed(self) -> bool:
        """Whether its instances share processes, and so their crashes."""
        return self.description is not None and self.description.per_process > 1

    @property
    def hides_culprits(self) -> bool:
        """Whether it cannot tell which instance in a packed process crashed or is slow."""
        return self.is_packed and not (self.heartbeat and self.heartbeat.tracks_calls)

    @property
    def recycle_after(self) -> int:
        """After how many episodes it wants an instance replaced, or 0."""
        return self.description.recycle_after if self.description else 0

    @property
    def free(self) -> int:
        """Its room. This stream's own instances count as they are now, not as the last heartbeat saw them."""
        beat = self.heartbeat
        return beat.load.capacity - beat.load.used + beat.held - len(self.slots) if beat else 0

    def avoid(self, now: float) -> None:
        """For a while, new instances come here only if no other server has room."""
        self.avoid_until = now + _AVOID_S
