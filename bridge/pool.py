"""Runs a fixed number of slots on a target's servers, from one thread.

Each reset, step or call is answered by exactly one event from `poll`, unless a later reset
overtakes it.
"""

from __future__ import annotations

import logging
import operator
import os
import queue
import random
import time
import weakref
from collections import defaultdict
from typing import Any, Sequence

from bridge import placement
from bridge.fleet import Fleet
from bridge.link import Link
from bridge.patience import Patience, Phase
from bridge.settings import Settings
from bridge.slots import PHASES, Answer, Event, Fault, Result, Slot, State
from sim_protocol import errors
from sim_protocol.conform import Conformance, own_form
from sim_protocol.framing import read_results
from sim_protocol.limits import MAX_VALUE_BYTES
from sim_protocol.regions import map_region
from sim_protocol.rows import Rows, pack_value, unpack_value
from sim_protocol.spaces import Spaces
from sim_protocol.throttle import ThrottledLog
from sim_protocol.v1 import simulator_pb2 as pb

log = logging.getLogger(__name__)

_TICK_S = 0.1
_CLOSE_S = 15.0
_EVICT_AFTER_S = 2.0
_RESET_RETRIES = 2
_IDLE, _STEPPING, _RESETTING, _CLOSING = State.IDLE, State.STEPPING, State.RESETTING, State.CLOSING
_noticed: set[str] = set()


class Pool:
    """With a `claim`, slots wait for capacity without a limit, and share it with other trainers."""

    def __init__(
        self, settings: Settings, size: int, known: pb.Description | None = None, claim: pb.Claim | None = None
    ) -> None:
        self.settings, self._claim = settings, claim
        self.fleet = Fleet(settings, claim)
        self._finalize = weakref.finalize(self, _close_if_owner, self.fleet, os.getpid())
        self._pid = os.getpid()
        try:
            self.description = known or self.fleet.describe()
            self.spaces = Spaces.unpack(self.description.spaces)
        except BaseException:
            self._finalize()
            raise
        self._accepted_spaces = {self.description.spaces.SerializeToString()}
        self._conformance, self._patience = Conformance(self.spaces), Patience(settings)
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)
        self.busy_s, self.cpu_s, self.slow_calls = 0.0, 0.0, 0
        self._share, self.held, self._held_s, self._counted_at = size, 0, 0.0, time.monotonic()
        self._clear(size)

    def _clear(self, size: int) -> None:
        self.slots = [Slot(index) for index in range(size)]
        self._events: list[Event] = []
        self._outgoing: defaultdict[Link, pb.Request] = defaultdict(pb.Request)
        self._unplaced: dict[Slot, float] = {}  # since when
        self._ticked_at, self._may_place = 0.0, False
        self._count(-self.held)

    def _count(self, change: int) -> None:
        now = time.monotonic()
        self._held_s += self.held * (now - self._counted_at)
        self.held, self._counted_at = self.held + change, now

    def take_held_s(self) -> float:
        """The instance-seconds held since the last call."""
        self._count(0)
        held_s, self._held_s = self._held_s, 0.0
        return held_s

    def start_over(self) -> None:
        """Gives up every instance. After an interrupt, nothing on the old streams can be trusted."""
        self.fleet.disconnect()
        self._clear(len(self.slots))

    def close(self) -> None:
        """Waits a moment for the instances to go, so that their capacity can be taken again."""
        if self._finalize.alive and os.getpid() == self._pid:
            deadline = time.monotonic() + 5
            try:
                for slot in self.slots:
                    self.release(slot.index)
                while self.held and time.monotonic() < deadline:
                    self.poll(0.01)
            finally:
                self._finalize()

    # Requests

    def reset(self, index: int, seed: Any, options: Any, delay_s: float = 0.0) -> None:
        errand = pb.Reset(options=None if options is None else pack_value(options, "options"))
        if seed is not None:
            try:
                errand.seed = operator.index(seed)
            except (TypeError, ValueError):
                raise errors.InvalidValueError(f"a seed is a whole number from 0 to 2**64 - 1, not {seed!r}") from None
        self.slots[index].loss = None
        self._assign(self.slots[index], errand, delay_s)

    def call(self, index: int, call: pb.Call) -> None:
        slot = self.slots[index]
        if slot.loss:
            self._events.append(Fault(index, slot.loss))
        else:
            self._assign(slot, pb.Call.FromString(call.SerializeToString()), 0.0)

    def check_actions(self, actions: Rows) -> None:
        self._conformance.check_actions(actions)

    def step(self, indices: Sequence[int], actions: Rows) -> None:
        self.check_actions(actions)
        if not self.description.takes_any_form:
            own = [Rows.of(own_form(self.spaces.action, action, "action")) for action in actions.values()]
            actions = Rows(own[0].layout, b"".join(rows.data for rows in own), len(own))
        now, by_link, slots = time.monotonic(), defaultdict(list), self.slots
        for position, index in enumerate(indices):
            slot = slots[index]
            if slot.state is _IDLE and slot.episodes:
                slot.state, slot.since = _STEPPING, now
                by_link[slot.link].append(position)
            else:
                self._events.append(Fault(index, slot.loss or errors.ConfigError("call reset() before step()")))
        most = max(MAX_VALUE_BYTES // 2 // (actions.layout.size + 16), 1)
        for link, positions in by_link.items():
            assert link
            for start in range(0, len(positions), most):
                some = positions[start : start + most]
                request = pb.Request()
                request.steps.add(
                    instances=[slots[indices[position]].instance for position in some],
                    form=actions.layout.form,
                    rows=actions.data if len(some) == actions.count else actions.take(some).data,
                )
                link.send(request)

    def release(self, index: int) -> None:
        """Ends the slot's instance, and forgets whatever was asked of it."""
        slot = self.slots[index]
        slot.errand = None
        self._unplaced.pop(slot, None)
        self._retire(slot)

    def _assign(self, slot: Slot, errand: pb.Reset | pb.Call, delay_s: float) -> None:
        if not self._finalize.alive or os.getpid() != self._pid:
            raise errors.ConfigError("this env is closed, or was made in another process; make a new one")
        slot.errand, slot.retries, slot.not_before = errand, 0, time.monotonic() + delay_s
        slot.stale = slot.state in (_STEPPING, _RESETTING, State.CALLING)
        self._advance(slot)

    def _advance(self, slot: Slot) -> None:
        errand, link = slot.errand, slot.link
        if errand is None:
            return
        if slot.state is State.EMPTY:
            self._unplaced.setdefault(slot, max(time.monotonic(), slot.not_before))
            self._may_place = True
        elif slot.state is _IDLE and link:
            errand.instance = slot.instance
            if isinstance(errand, pb.Call):
                self._outgoing[link].calls.append(errand)
                self._enter(slot, State.CALLING)
            elif link.is_leaving or 0 < self.description.recycle_after <= slot.episodes or self._is_over_share():
                self._retire(slot)
            else:
                # A replacement cannot go on with the old instance's generator, but a seeded run stays repeatable.
                if not (slot.episodes or errand.HasField("seed") or slot.seed is None):
                    errand.seed = random.Random(slot.seed).getrandbits(31)
                slot.seed = errand.seed if errand.HasField("seed") else slot.seed
                errand.has_region = slot.region is not None
                self._outgoing[link].resets.append(errand)
                slot.episodes += 1
                self._enter(slot, _RESETTING)

    def _is_over_share(self) -> bool:
        return self.held > self._share and self.live > self._share

    @property
    def live(self) -> int:
        """Instances that run or are starting, and count towards the fair share."""
        return sum(1 for s in self.slots if s.link and s.state is not _CLOSING and not s.link.is_leaving)

    def _enter(self, slot: Slot, state: State) -> None:
        slot.state, slot.since, slot.is_reported = state, time.monotonic(), False

    def _retire(self, slot: Slot, *, kill: bool = False) -> None:
        if slot.link and (kill or slot.state is not _CLOSING):
            request = self._outgoing[slot.link]
            (request.kills if kill else request.closes).append(slot.instance)
            self._enter(slot, _CLOSING)

    def _vacate(self, slot: Slot) -> None:
        assert slot.link
        del slot.link.slots[slot.instance]
        slot.link, slot.state, slot.stale, slot.episodes = None, State.EMPTY, False, 0
        slot.region = None
        self._count(-1)
        self._advance(slot)

    # Waiting

    def poll(self, timeout_s: float) -> list[Event]:
        """Returns as soon as there are events."""
        now, inbox = time.monotonic(), self.fleet.inbox
        deadline = now + timeout_s
        while True:
            self.flush()
            if not self._events:
                try:  # noqa: SIM105  contextlib.suppress costs time on every step.
                    self._receive(*inbox.get(timeout=max(min(deadline, self._ticked_at + _TICK_S) - now, 0)))
                except queue.Empty:
                    pass
            for _ in range(inbox.qsize()):
                self._receive(*inbox.get())
            now = time.monotonic()
            if now >= self._ticked_at + _TICK_S:
                self._tick(now)
            if self._events or now >= deadline:
                self.flush()
                events, self._events = self._events, []
                return events

    def flush(self) -> None:
        if self._may_place:
            self._place(time.monotonic())
        while self._outgoing:
            link, request = self._outgoing.popitem()
            link.send(request)

    def _tick(self, now: float) -> None:
        self.fleet.tick(now)
        self._ticked_at, self._may_place = now, bool(self._unplaced)
        self._update_share()
        for slot in self.slots:
            if slot.state in PHASES:
                self._judge(slot, now - slot.since)
            elif slot.state is _CLOSING and now - slot.since > _CLOSE_S and not self._may_be_queued(slot):
                self._retire(slot, kill=True)
        if not self._claim:
            overdue = [s for s, since in self._unplaced.items() if now - since > self.fleet.connect_timeout_s]
            shortage = self.fleet.shortage(len(self.slots)) if overdue else None
            for slot in overdue:
                assert shortage
                self.release(slot.index)
                self._events.append(Fault(slot.index, shortage))

    def _may_be_queued(self, closing: Slot) -> bool:
        """In a packed process a close waits behind the calls of others, which have limits of their own."""
        siblings = closing.link.slots.values() if closing.link and self.description.per_process > 1 else ()
        return any(other.state in PHASES and other.since < closing.since + _CLOSE_S for other in siblings)

    def _update_share(self) -> None:
        if self._claim:
            heartbeats = [link.heartbeat for link in self.fleet.usable() if link.heartbeat]
            self._share = placement.fair_share(self._claim, heartbeats)

    def _judge(self, slot: Slot, waited_s: float) -> None:
        phase, heartbeat = PHASES[slot.state], slot.link and slot.link.heartbeat
        idle_s = min(heartbeat.idle_seconds.get(slot.instance, 0.0), waited_s) if heartbeat and waited_s > 1 else 0.0
        if reason := self._patience.reason_to_stop(phase, waited_s, idle_s):
            kind = errors.SimulatorStartError if phase is Phase.START else errors.SimulatorTimeoutError
            self._fail(slot, kind(f"the simulator on {slot.address} was stopped: its {phase.value} {reason}"))
            self._retire(slot, kill=True)
        elif not slot.is_reported and self._patience.is_unusual(phase, waited_s):
            slot.is_reported = True
            self.slow_calls += 1
            doing = f"has been idle for {idle_s:.0f} s" if idle_s > 1 else "is still working"
            self._warn(f"waited {waited_s:.0f} s for a {phase.value} on {slot.address}; the simulator {doing}")

    def _place(self, now: float) -> None:
        self._may_place = False
        if not self.fleet.links:
            self.fleet.tick(now)
        usable = self.fleet.usable()
        if not usable or self.fleet.is_greeting(now):
            return
        self._update_share()
        room = self._share - self.live
        for slot, since in list(self._unplaced.items()):
            if now < slot.not_before:
                continue
            link = placement.choose(usable, now) if room > 0 else None
            if not link and room > 0 and self._claim and self._claim.priority and now - since > _EVICT_AFTER_S:
                link = random.SystemRandom().choice(usable)  # Asking a full server makes it evict.
            if not link:
                return
            room -= 1
            self._count(1)
            link.instances_opened += 1
            slot.link, slot.address, slot.instance = link, link.address, link.instances_opened
            link.slots[slot.instance] = slot
            del self._unplaced[slot]
            self._enter(slot, State.OPENING)
            self._outgoing[link].opens.add(instance=slot.instance, setup=self.fleet.setup, accepts_lz4=not link.is_near)

    # Replies

    def _receive(self, link: Link, reply: Any, blocks: Any) -> None:
        link.taken += 1
        if link.is_closed:
            return
        if isinstance(reply, Exception):
            return self._lose(link, reply)
        try:
            for results, block in zip(reply.results, blocks):
                self._take_results(link, results, block)
            if len(reply.ListFields()) > bool(blocks) + bool(reply.rows) or not blocks:
                self._take_news(link, reply)
        except errors.RemoteSimError as error:
            self._lose(link, errors.ProtocolError(f"{link.address} is refused: {error}"), retry_s=30)

    def _take_results(self, link: Link, results: pb.Results, block: Any) -> None:
        instances, is_reset = results.instances[:], results.reset
        first = link.slots.get(instances[0]) if instances else None
        if not instances or (first and first.state is _CLOSING and len(instances) == 1):
            return
        rows = read_results(results, block, len(instances), first.region if first else None)
        self._conformance.check_results(rows)
        if seconds := results.seconds[:]:
            self.busy_s += sum(seconds)
            self.cpu_s += results.cpu_seconds
            self._patience.saw(Phase.RESET if is_reset else Phase.STEP, max(seconds))
        layout, data, size, at = rows.layout, rows.data, rows.layout.size, 0
        expected, events = _RESETTING if is_reset else _STEPPING, self._events
        for instance in instances:
            slot = link.slots.get(instance)
            if slot is not None and slot.state is expected and not slot.stale:
                slot.state, slot.errand, slot.is_reported = _IDLE, None, False
                events.append(Result(slot.index, layout, data[at : at + size], is_reset))
            else:
                self._settle(link, instance, expected)
            at += size

    def _settle(self, link: Link, instance: int, expected: State | None) -> Slot | None:
        """Ends the instance's outstanding request. Gives its slot if the answer is still wanted."""
        slot = link.slots.get(instance)
        if slot is None and not 0 < instance <= link.instances_opened:
            raise errors.ProtocolError(f"it answered for instance {instance}, which was never opened")
        if slot is None or slot.state is _CLOSING:
            return None
        if slot.state is not (expected or slot.state) or slot.state is _IDLE:
            raise errors.ProtocolError(f"it sent instance {instance} an answer that was not asked for")
        was_stale, slot.stale, slot.state = slot.stale, False, _IDLE
        if was_stale:
            self._advance(slot)
        return None if was_stale else slot

    def _take_news(self, link: Link, reply: pb.Reply) -> None:
        self._may_place = bool(self._unplaced)
        for opened in reply.opened:
            self._accept(opened.description)
            if slot := self._settle(link, opened.instance, State.OPENING):
                slot.region = map_region(opened.region) if link.is_near else None
                self._patience.saw(Phase.START, time.monotonic() - slot.since)
                self._advance(slot)
        for answer in reply.answers:
            value = unpack_value(answer.value)
            if slot := self._settle(link, answer.instance, State.CALLING):
                slot.errand = None
                self._events.append(Answer(slot.index, value))
        for failure in reply.failures:
            self._take_failure(link, failure)
        for instance in reply.closed:
            if slot := link.slots.get(instance):
                self._fail(slot, errors.InstanceLostError(f"{link.address} closed the instance"))
                self._vacate(slot)
        for notice in reply.notices:
            if notice not in _noticed and len(_noticed) < 1000:
                _noticed.add(notice)
                log.warning("%s: %s", link.address, notice[:1000])

    def _accept(self, description: pb.Description) -> None:
        key = description.spaces.SerializeToString()
        if key not in self._accepted_spaces:
            theirs = Spaces.unpack(description.spaces)
            if theirs.pack() != self.spaces.pack():
                raise errors.ProtocolError(
                    f"its spaces differ. Expected {self.spaces.observation} and {self.spaces.action}, "
                    f"got {theirs.observation} and {theirs.action}"
                )
            self._accepted_spaces.add(key)
        self.description.takes_any_form = description.takes_any_form
        self.description.recycle_after = description.recycle_after
        self.description.per_process = description.per_process

    def _take_failure(self, link: Link, failure: pb.Failure) -> None:
        kind = errors.ERROR_FOR_CAUSE.get(failure.cause, errors.InstanceLostError)
        verb = "cannot start" if kind is errors.SimulatorStartError else "failed"
        error = kind(f"the simulator on {link.address} {verb}:\n{failure.message}")
        if failure.cause in errors.SURVIVED:
            if slot := self._settle(link, failure.instance, None):
                if isinstance(slot.errand, pb.Reset):  # Some simulators never recover from that.
                    slot.loss = error
                    self._retire(slot)
                slot.errand = None
                self._events.append(Fault(slot.index, error))
        elif slot := link.slots.get(failure.instance):
            if failure.cause == pb.Failure.FULL:
                slot.not_before = time.monotonic() + 0.5  # Until a heartbeat shows how full it is.
            else:
                if kind is errors.SimulatorStartError:
                    link.avoid()
                self._fail(slot, error)
            self._enter(slot, _CLOSING)

    def _lose(self, link: Link, problem: Exception, retry_s: float = 0.5) -> None:
        if link.slots and (isinstance(problem, errors.ProtocolError) or self._claim):
            self._warn(f"lost {len(link.slots)} instances: {problem}")
        self.fleet.drop(link, problem, retry_s)
        self._outgoing.pop(link, None)
        for slot in list(link.slots.values()):
            self._fail(slot, errors.InstanceLostError(f"the server was lost: {problem}"))
            self._vacate(slot)

    def _fail(self, slot: Slot, error: errors.RemoteSimError) -> None:
        """Tells whoever waits on a slot that its instance is gone."""
        state, was_stale, slot.stale = slot.state, slot.stale, False
        if state is _CLOSING or was_stale:
            return
        if state is _IDLE:
            slot.loss = error if slot.episodes else None
            return
        # No step has been taken yet, so another instance can take over unnoticed.
        blameless = type(error) is errors.InstanceLostError and state in (State.OPENING, _RESETTING)
        if blameless and slot.retries < _RESET_RETRIES:
            slot.retries += 1
            return
        slot.errand, slot.loss = None, error
        self._events.append(Fault(slot.index, error))


def _close_if_owner(fleet: Fleet, pid: int) -> None:
    if os.getpid() == pid:
        fleet.close()
