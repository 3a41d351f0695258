"""The life of an instance, as its client sees it. No I/O, and the clock is passed in.

A pool has a fixed number of slots. A slot is a lasting place for one instance at a time, and is in
one of the states below. Only this file changes a slot's state, and `TRANSITIONS` lists every change.

    EMPTY -> OPENING -> IDLE <-> RESETTING | STEPPING | CALLING
      ^---- CLOSING <---- any state that has an instance

Users ask for a reset, a step or a call. Each is answered by exactly one event, unless a later reset
overtakes it or the slot is released. A step is sent at once or fails. A reset or call is kept as the
slot's `pending_request` until it is answered: it waits for an instance if there is none, and a reset
goes to another instance if the first is lost through no fault of its own. An instance that is lost
while idle leaves a `deferred_error` for its next step.

A slot leaves CLOSING only when the server has freed the instance, so it never holds two.

Methods leave what is to be sent in `to_servers` and `to_workers`, and what users are told in `events`.
"""

from __future__ import annotations

import enum
import random
from collections import defaultdict
from dataclasses import dataclass
from typing import Callable, Sequence

from bridge.connections.data_connection import DataConnection
from bridge.connections.server_state import ServerState
from bridge.pool.events import Answer, Cause, Event, Fault, Result
from sim_protocol import errors
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows

_RESET_RETRIES = 2
# Until a heartbeat shows how full the server is.
_FULL_DELAY_S = 0.5


class State(enum.Enum):
    """A slot's."""

    EMPTY = enum.auto()
    OPENING = enum.auto()
    IDLE = enum.auto()
    RESETTING = enum.auto()
    STEPPING = enum.auto()
    CALLING = enum.auto()
    CLOSING = enum.auto()

    __hash__ = object.__hash__  # Enum's own is Python code.


TRANSITIONS = {
    State.EMPTY: {State.OPENING},
    State.OPENING: {State.IDLE, State.CLOSING, State.EMPTY},
    State.IDLE: {State.RESETTING, State.STEPPING, State.CALLING, State.CLOSING, State.EMPTY},
    State.RESETTING: {State.IDLE, State.CLOSING, State.EMPTY},
    State.STEPPING: {State.IDLE, State.CLOSING, State.EMPTY},
    State.CALLING: {State.IDLE, State.CLOSING, State.EMPTY},
    State.CLOSING: {State.CLOSING, State.EMPTY},  # It starts anew with a kill.
}
# For the two changes that every step makes, which are written out.
_IDLE = State.IDLE
_STEPPING = State.STEPPING
_RESETTING = State.RESETTING


class Slot:
    """One place for an instance."""

    def __init__(self, index: int) -> None:
        self.index = index
        self.state = State.EMPTY
        self.since = 0.0  # when it entered that state
        # Of the instance that it holds.
        self.server: ServerState | None = None
        self.address = ""
        self.instance = 0
        self.worker = 0  # 0 if the server does not say
        self.connection: DataConnection | None = None
        self.episodes = 0
        # Of what its user asked.
        self.pending_request: pb.Reset | pb.Call | None = None
        self.not_before = 0.0
        self.retries = 0
        self.discard_reply = False  # The outstanding request was overtaken.
        self.deferred_error: Fault | None = None
        self.seed: int | None = None  # the latest that its user gave
        self.replacements = 0  # instances that were given a seed derived from that one


@dataclass
class Usage:
    """Sums over all instances."""

    held_s: float = 0.0
    busy_s: float = 0.0
    cpu_s: float = 0.0
    starting_s: float = 0.0
    slow_calls: int = 0
    has_written: bool = False  # whether one has written to a file or pipe


def derived_seed(seed: int, number: int) -> int:
    """The `number`-th seed below 2**31 that follows from a user's. None comes twice before all have."""
    draw = random.Random(seed).getrandbits
    odd_stride = draw(31) | 1
    return (draw(31) + number * odd_stride) % 2**31


class SlotTable:
    """All slots of a pool. A ProtocolError from here means that a server broke a rule."""

    def __init__(self, size: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self.slots = [Slot(index) for index in range(size)]
        self.events: list[Event] = []
        self.to_servers: defaultdict[ServerState, list[pb.Request]] = defaultdict(list)
        self.to_workers: defaultdict[DataConnection, list[pb.Request]] = defaultdict(list)
        self.unplaced: dict[Slot, float] = {}  # the empty slots that want an instance, and since when
        self.may_place = False  # whether it is worth looking for room
        self.share = size  # the most instances that it may keep
        self.held = 0
        self.usage = Usage()
        self._counted_at = clock()

    @property
    def live(self) -> int:
        """Instances that run or are starting, and count towards the fair share."""
        staying = [slot for slot in self.slots if slot.server and not slot.server.is_leaving]
        return sum(slot.state is not State.CLOSING for slot in staying)

    def take_usage(self) -> Usage:
        """Since the last call."""
        self._count(0)
        usage = self.usage
        self.usage = Usage()
        return usage

    # What users ask

    def want_instance(self, slot: Slot) -> None:
        """Has an empty slot given an instance."""
        if slot.state is State.EMPTY:
            self.unplaced.setdefault(slot, max(self._clock(), slot.not_before))
            self.may_place = True

    def request_reset(self, slot: Slot, reset: pb.Reset, delay_s: float) -> None:
        """`delay_s` applies only if the slot needs a new instance."""
        if reset.HasField("seed"):
            slot.seed = reset.seed
            slot.replacements = 0
        slot.deferred_error = None
        self._request(slot, reset, delay_s)

    def request_call(self, slot: Slot, call: pb.Call) -> None:
        if slot.deferred_error:
            self.events.append(slot.deferred_error)
        else:
            self._request(slot, call, 0.0)

    def begin_steps(self, indices: Sequence[int]) -> dict[DataConnection, tuple[list[int], list[int]]]:
        """For each connection, the positions in `indices` that are to be sent on it, and their instances."""
        now = self._clock()
        slots = self.slots
        shares: dict[DataConnection, tuple[list[int], list[int]]] = {}
        connection = None
        for position, index in enumerate(indices):
            slot = slots[index]
            if slot.state is _IDLE and slot.episodes and slot.connection:
                slot.state = _STEPPING
                slot.since = now
                if slot.connection is not connection:
                    connection = slot.connection
                    positions, instances = shares.setdefault(connection, ([], []))
                positions.append(position)
                instances.append(slot.instance)
            else:
                self.events.append(
                    slot.deferred_error or Fault(index, errors.ConfigError("call reset() before step()"))
                )
        return shares

    def release(self, slot: Slot) -> None:
        """Ends the slot's instance, and forgets whatever was asked of it."""
        slot.pending_request = None
        self.unplaced.pop(slot, None)
        self.begin_close(slot)

    # What the pool decides

    def open(self, slot: Slot, server: ServerState, opening: pb.Open) -> None:
        """Asks that server for an unplaced slot's instance."""
        self._count(1)
        server.instances_opened += 1
        slot.server = server
        slot.address = server.address
        slot.instance = opening.instance = server.instances_opened
        server.slots[slot.instance] = slot
        server.most_instances = max(server.most_instances, len(server.slots))
        del self.unplaced[slot]
        self._move(slot, State.OPENING)
        self.to_servers[server].append(pb.Request(opens=[opening]))

    def begin_close(self, slot: Slot, *, kill: bool = False) -> None:
        """Asks the server to end the instance. A kill ends its whole process."""
        if slot.server and (kill or slot.state is not State.CLOSING):
            request = pb.Request(kills=[slot.instance]) if kill else pb.Request(closes=[slot.instance])
            self.to_servers[slot.server].append(request)
            self._move(slot, State.CLOSING)

    def give_up(self, slot: Slot, error: errors.RemoteSimError, *, kill: bool = False) -> None:
        """Fails an instance that the server still holds, and has it ended."""
        self._fail(slot, error)
        self.begin_close(slot, kill=kill)

    def refuse(self, slot: Slot, error: errors.RemoteSimError) -> None:
        """Fails the request of a slot for which there is no room."""
        if slot.pending_request:
            self.events.append(Fault(slot.index, error))
        self.release(slot)

    # What servers say

    def on_opened(self, server: ServerState, instance: int, connection: DataConnection) -> float | None:
        """Returns how long the start took, if the instance is still wanted."""
        slot = self._complete_request(server, instance, State.OPENING)
        if slot is None:
            return None
        starting_s = self._clock() - slot.since
        self.usage.starting_s += starting_s
        slot.connection = connection
        self._advance(slot)
        return starting_s

    def on_results(self, server: ServerState, instances: list[int], rows: Rows, is_reset: bool) -> None:
        expected = _RESETTING if is_reset else _STEPPING
        layout = rows.layout
        data = rows.data
        size = layout.size
        slots = server.slots
        add_event = self.events.append
        at = 0
        for instance in instances:
            slot = slots.get(instance)
            if slot is not None and slot.state is expected and not slot.discard_reply:
                slot.state = _IDLE
                slot.pending_request = None
                add_event(_new_result(Result, (slot.index, layout, data[at : at + size], is_reset)))
            else:
                self._complete_request(server, instance, expected)
            at += size

    def on_answer(self, server: ServerState, instance: int, value: object) -> None:
        if slot := self._complete_request(server, instance, State.CALLING):
            slot.pending_request = None
            self.events.append(Answer(slot.index, value))

    def on_error(self, server: ServerState, instance: int, error: errors.RemoteSimError) -> None:
        """A request has failed, and the instance lives on."""
        opening = server.slots.get(instance)
        if opening and opening.state is State.OPENING:
            raise errors.ProtocolError(f"it failed to open instance {instance}, yet kept it")
        if slot := self._complete_request(server, instance, None):
            fault = Fault(slot.index, error, server)
            if isinstance(slot.pending_request, pb.Reset):  # Some simulators never recover from that.
                slot.deferred_error = fault
                self.begin_close(slot)
            slot.pending_request = None
            self.events.append(fault)

    def on_ended(self, server: ServerState, instance: int, error: errors.RemoteSimError) -> None:
        """The instance is gone, or was refused. Its capacity is not free yet."""
        slot = server.slots.get(instance)
        if slot is None:
            return
        if isinstance(error, errors.CapacityError) and slot.state is State.OPENING:
            slot.not_before = self._clock() + _FULL_DELAY_S
        else:
            if isinstance(error, errors.SimulatorStartError):
                server.avoid(self._clock())
            self._fail(slot, error)
        self._move(slot, State.CLOSING)

    def on_closed(self, server: ServerState, instance: int) -> None:
        """The server has freed the instance."""
        if slot := server.slots.get(instance):
            self._fail(slot, errors.InstanceLostError(f"{server.address} closed the instance"))
            self._mark_closed(slot)

    def on_server_lost(self, server: ServerState, problem: Exception) -> None:
        self.to_servers.pop(server, None)
        for slot in list(server.slots.values()):
            error = errors.InstanceLostError(f"the server was lost: {problem}")
            self._fail(slot, error, incident=str(server.stream_number))
            self._mark_closed(slot)

    # The moves that those share

    def _move(self, slot: Slot, state: State) -> None:
        assert state in TRANSITIONS[slot.state], (slot.state, state)
        slot.state = state
        if state is not _IDLE:
            slot.since = self._clock()

    def _count(self, change: int) -> None:
        now = self._clock()
        self.usage.held_s += self.held * (now - self._counted_at)
        self.held += change
        self._counted_at = now

    def _request(self, slot: Slot, request: pb.Reset | pb.Call, delay_s: float) -> None:
        slot.pending_request = request
        slot.retries = 0
        slot.not_before = self._clock() + delay_s
        slot.discard_reply = slot.state in (_STEPPING, _RESETTING, State.CALLING)
        self._advance(slot)

    def _advance(self, slot: Slot) -> None:
        """Takes the pending request, if there is one, as far as it can go now."""
        request = slot.pending_request
        if request is None:
            return
        self.want_instance(slot)
        if slot.state is not _IDLE:
            return
        assert slot.server and slot.connection
        request.instance = slot.instance
        if isinstance(request, pb.Call):
            self.to_workers[slot.connection].append(pb.Request(calls=[request]))
            self._move(slot, State.CALLING)
        elif slot.server.is_leaving or 0 < slot.server.recycle_after <= slot.episodes or self._is_over_share():
            self.begin_close(slot)
        else:
            # A replacement cannot go on with the old instance's generator, but a seeded run stays repeatable.
            if not (slot.episodes or request.HasField("seed") or slot.seed is None):
                slot.replacements += 1
                request.seed = derived_seed(slot.seed, slot.replacements)
            self.to_workers[slot.connection].append(pb.Request(resets=[request]))
            slot.episodes += 1
            self._move(slot, _RESETTING)

    def _is_over_share(self) -> bool:
        return self.held > self.share and self.live > self.share

    def _complete_request(self, server: ServerState, instance: int, expected: State | None) -> Slot | None:
        """Ends the instance's outstanding request. Gives its slot if the answer is still wanted."""
        slot = server.slots.get(instance)
        if slot is None and not 0 < instance <= server.instances_opened:
            raise errors.ProtocolError(f"it answered for instance {instance}, which was never opened")
        if slot is None or slot.state is State.CLOSING:
            return None
        if slot.state is not (expected or slot.state) or slot.state is _IDLE:
            raise errors.ProtocolError(f"it sent instance {instance} an answer that was not asked for")
        self._move(slot, _IDLE)
        if not slot.discard_reply:
            return slot
        slot.discard_reply = False
        self._advance(slot)
        return None

    def _fail(self, slot: Slot, error: errors.RemoteSimError, incident: str = "") -> None:
        """Tells whoever waits on a slot that its instance is gone."""
        was_overtaken = slot.discard_reply
        slot.discard_reply = False
        if slot.state is State.CLOSING or was_overtaken:
            return
        server = slot.server
        assert server
        incident = incident or f"{server.stream_number}/{slot.worker or error}"
        fault = Fault(slot.index, error, server, _cause_of(error, server), incident)
        if slot.state is _IDLE:
            slot.deferred_error = fault if slot.episodes else None
            return
        # No step has been taken yet, so another instance can take over unnoticed.
        is_blameless = fault.cause is not Cause.OWN and not isinstance(error, errors.SimulatorTimeoutError)
        if is_blameless and slot.state in (State.OPENING, _RESETTING) and slot.retries < _RESET_RETRIES:
            slot.retries += 1
            return
        if slot.pending_request or slot.state is _STEPPING:  # Otherwise it was only started ahead of time.
            slot.deferred_error = fault
            self.events.append(fault)
        slot.pending_request = None

    def _mark_closed(self, slot: Slot) -> None:
        assert slot.server
        del slot.server.slots[slot.instance]
        self._move(slot, State.EMPTY)
        slot.server = None
        slot.connection = None
        slot.worker = 0
        slot.episodes = 0
        self._count(-1)
        self._advance(slot)


# A NamedTuple's own constructor is Python code, and this runs for every step.
_new_result = tuple.__new__


def _cause_of(error: errors.RemoteSimError, server: ServerState) -> Cause:
    if type(error) is errors.InstanceLostError:
        return Cause.OUTSIDE
    return Cause.SHARED if isinstance(error, errors.InstanceLostError) and server.hides_culprits else Cause.OWN
