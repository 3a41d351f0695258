"""Which shared memory each slot of a pool has for large observations."""

from __future__ import annotations

from gymnasium import Space

from sim_protocol.errors import ProtocolError
from sim_protocol.transport.shared_rows import SharedBlock, large_row_bytes
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import LENT_BYTES


class Regions:
    """A slot keeps its region from one instance to the next, so that a batch can be read in place."""

    def __init__(self, observation_space: Space) -> None:
        self._row_bytes = large_row_bytes(observation_space)
        self._block: SharedBlock | None = None
        self._regions: dict[int, tuple[SharedBlock, memoryview]] = {}  # by slot, as is the next
        self._latest_offsets: dict[int, int] = {}

    def offer(self, slot: int, slots: int) -> pb.Region | None:
        """The region for that slot's next instance, in a pool of so many. None if observations need none."""
        if self._row_bytes and (self._block is None or self._block.regions < slots):
            # With room for an info, or for wider types than the space's.
            self._block = SharedBlock.create(slots, 2 * self._row_bytes + LENT_BYTES)
        if self._block is None:
            return None
        self._regions[slot] = self._block, self._block.region(slot)
        offer = self._block.offer(slot)
        # The last row of the slot's previous instance may still be in use.
        offer.starts_in_second_half = self._latest_offsets.get(slot) == 0
        return offer

    def read(self, slot: int, offset: int, size: int) -> memoryview:
        """The slot's newest row."""
        if slot not in self._regions:
            raise ProtocolError("results point into a region that was not offered")
        self._latest_offsets[slot] = offset
        return self._regions[slot][1][offset : offset + size]

    def abandon(self) -> None:
        """Gives new instances new memory. The workers of a lost server may still write to the old."""
        self._block = None
