"""Moves a pool's slots between their states, and notes what is then to be sent and told. No I/O."""

from __future__ import annotations

import random
import time
from collections import defaultdict
from dataclasses import dataclass

from bridge.connections.server_connection import ServerConnection
from bridge.pool.events import Event, Fault, Slot, State
from sim_protocol import errors
from sim_protocol.v1 import simulator_pb2 as pb

_RESET_RETRIES = 2


def derived_seed(seed: int, number: int) -> int:
    """The `number`-th seed below 2**31 that follows from a user's. None comes twice before all have."""
    draw = random.Random(seed).getrandbits
    odd_stride = draw(31) | 1
    return (draw(31) + number * odd_stride) % 2**31


@dataclass
class Usage:
    """Sums over all instances."""

    held_s: float = 0.0
    busy_s: float = 0.0
    cpu_s: float = 0.0
    starting_s: float = 0.0
    slow_calls: int = 0


class SlotTable:
    def __init__(self, size: int) -> None:
        self.usage = Usage()
        self.slots = [Slot(index) for index in range(size)]
        self.events: list[Event] = []
        self.outgoing: defaultdict[ServerConnection, pb.Request] = defaultdict(pb.Request)
        self.unplaced: dict[Slot, float] = {}  # since when
        self.may_place, self.share = False, size
        self.held, self._counted_at = 0, time.monotonic()

    def take_usage(self) -> Usage:
        self._count(0)
        usage, self.usage = self.usage, Usage()
        return usage

    def open(self, slot: Slot, link: ServerConnection, setup: pb.Setup) -> pb.Open:
        self._count(1)
        link.instances_opened += 1
        slot.link, slot.address, slot.instance = link, link.address, link.instances_opened
        link.slots[slot.instance] = slot
        link.most_instances = max(link.most_instances, len(link.slots))
        del self.unplaced[slot]
        self.enter(slot, State.OPENING)
        return self.outgoing[link].opens.add(
            instance=slot.instance, setup=setup, accepts_lz4=not link.is_near, wants_lane=link.wants_lanes
        )

    def _count(self, change: int) -> None:
        now = time.monotonic()
        self.usage.held_s += self.held * (now - self._counted_at)
        self.held, self._counted_at = self.held + change, now

    def advance(self, slot: Slot) -> None:
        errand, link = slot.errand, slot.link
        if errand is None:
            return
        if slot.state is State.EMPTY:
            self.unplaced.setdefault(slot, max(time.monotonic(), slot.not_before))
            self.may_place = True
        elif slot.state is State.IDLE and link:
            errand.instance = slot.instance
            if isinstance(errand, pb.Call):
                self.outgoing[link].calls.append(errand)
                self.enter(slot, State.CALLING)
            elif link.is_leaving or 0 < link.recycle_after <= slot.episodes or self._is_over_share():
                self.retire(slot)
            else:
                # A replacement cannot go on with the old instance's generator, but a seeded run stays repeatable.
                if not (slot.episodes or errand.HasField("seed") or slot.seed is None):
                    slot.replacements += 1
                    errand.seed = derived_seed(slot.seed, slot.replacements)
                errand.has_region = slot.region is not None
                self.outgoing[link].resets.append(errand)
                slot.episodes += 1
                self.enter(slot, State.RESETTING)

    def _is_over_share(self) -> bool:
        return self.held > self.share and self.live > self.share

    @property
    def live(self) -> int:
        """Instances that run or are starting, and count towards the fair share."""
        return sum(1 for s in self.slots if s.link and s.state is not State.CLOSING and not s.link.is_leaving)

    def enter(self, slot: Slot, state: State) -> None:
        slot.state, slot.since, slot.is_reported = state, time.monotonic(), False

    def retire(self, slot: Slot, *, kill: bool = False) -> None:
        if slot.link and (kill or slot.state is not State.CLOSING):
            request = self.outgoing[slot.link]
            (request.kills if kill else request.closes).append(slot.instance)
            self.enter(slot, State.CLOSING)

    def vacate(self, slot: Slot) -> None:
        assert slot.link
        del slot.link.slots[slot.instance]
        slot.link, slot.state, slot.stale, slot.episodes = None, State.EMPTY, False, 0
        slot.region = slot.lane = None
        self._count(-1)
        self.advance(slot)

    def settle(self, link: ServerConnection, instance: int, expected: State | None) -> Slot | None:
        """Ends the instance's outstanding request. Gives its slot if the answer is still wanted."""
        slot = link.slots.get(instance)
        if slot is None and not 0 < instance <= link.instances_opened:
            raise errors.ProtocolError(f"it answered for instance {instance}, which was never opened")
        if slot is None or slot.state is State.CLOSING:
            return None
        if slot.state is not (expected or slot.state) or slot.state is State.IDLE:
            raise errors.ProtocolError(f"it sent instance {instance} an answer that was not asked for")
        was_stale, slot.stale, slot.state = slot.stale, False, State.IDLE
        if was_stale:
            self.advance(slot)
        return None if was_stale else slot

    def fail(self, slot: Slot, error: errors.RemoteSimError) -> None:
        """Tells whoever waits on a slot that its instance is gone."""
        state, was_stale, slot.stale = slot.state, slot.stale, False
        if state is State.CLOSING or was_stale:
            return
        if state is State.IDLE:
            slot.loss = error if slot.episodes else None
            slot.lost_on = slot.link
            return
        # No step has been taken yet, so another instance can take over unnoticed.
        may_be_a_neighbours = isinstance(error, errors.SimulatorCrashError) and slot.link and slot.link.is_packed
        blameless = type(error) is errors.InstanceLostError or may_be_a_neighbours
        if blameless and state in (State.OPENING, State.RESETTING) and slot.retries < _RESET_RETRIES:
            slot.retries += 1
            return
        slot.errand, slot.loss = None, error
        slot.lost_on = slot.link
        self.events.append(Fault(slot.index, error, slot.link))
