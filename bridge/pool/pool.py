"""Runs a fixed number of slots on a target's servers, from one thread.

Each reset, step or call is answered by exactly one event from `poll`, unless a later reset
overtakes it.
"""

from __future__ import annotations

import logging
import operator
import os
import random
import time
import weakref
from collections import defaultdict
from typing import Any, Sequence

from bridge.connections.server_set import ServerSet
from bridge.pool import placement
from bridge.pool.events import PHASES, Event, Fault, Slot, State
from bridge.pool.replies import Replies
from bridge.pool.state import SlotTable, Usage
from bridge.pool.timeouts import CallTimeouts, Phase
from bridge.settings import Settings
from sim_protocol import errors
from sim_protocol.limits import MAX_VALUE_BYTES
from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.spaces import Spaces
from sim_protocol.spaces.conform import own_form
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows, pack_value

log = logging.getLogger(__name__)

_TICK_S = 0.1
_CLOSE_S = 15.0
_EVICT_AFTER_S = 2.0
_IDLE, _STEPPING, _RESETTING, _CLOSING = State.IDLE, State.STEPPING, State.RESETTING, State.CLOSING


class Pool:
    """With a `claim`, slots wait for capacity without a limit, and share it with other trainers."""

    def __init__(
        self,
        settings: Settings,
        size: int,
        known: pb.Description | None = None,
        claim: pb.Claim | None = None,
        *,
        wants_masks: bool = False,
    ) -> None:
        self.settings = settings
        self._wants_masks = wants_masks and settings.action_masks
        self.servers = ServerSet(settings, claim)
        self._finalize = weakref.finalize(self, _close_if_owner, self.servers, os.getpid())
        self._pid = os.getpid()
        try:
            self.description = known or self.servers.describe()
            self.spaces = Spaces.unpack(self.description.spaces)
        except BaseException:
            self._finalize()
            raise
        self._patience, self._warn = CallTimeouts(settings), ThrottledLog(log, logging.WARNING, burst=3, period_s=60)
        self._begin(size)

    def _begin(self, size: int) -> None:
        self._table, self._ticked_at = SlotTable(size), 0.0
        self._replies = Replies(self._table, self.servers, self._patience, self.description, self.spaces)
        self.slots = self._table.slots

    @property
    def held(self) -> int:
        return self._table.held

    @property
    def is_all_near(self) -> bool:
        return all(link.is_near for link in self.servers.links.values())

    @property
    def is_packed(self) -> bool:
        """Whether some server runs several instances in a process."""
        return any(link.is_packed for link in self.servers.links.values())

    @property
    def quickest_step_s(self) -> float:
        """Of the simulators' recent steps, or 0 before the first."""
        return self._replies.quickest_step_s

    def claim(self, instances: int) -> None:
        """Tells the servers how many instances this trainer now wants."""
        assert self.servers.claim
        self.servers.claim.wanted = instances
        for link in self.servers.links.values():
            link.send(pb.Request(claim=self.servers.claim))
        self._update_share()

    def start_all(self) -> None:
        """Asks for an instance for each slot, ahead of its first request."""
        self._table.unplaced.update(dict.fromkeys(self.slots, time.monotonic()))
        self._table.may_place = True

    def resize(self, size: int, wanted: int) -> None:
        """Makes sure of `size` slots, of which only the first `wanted` keep their instances."""
        self.slots += [Slot(index) for index in range(len(self.slots), size)]
        for slot in self.slots[wanted:]:
            self.release(slot.index)
        self.claim(wanted)

    def take_usage(self) -> Usage:
        """Since the last call."""
        return self._table.take_usage()

    def start_over(self) -> None:
        """Gives up every instance. After an interrupt, nothing on the old streams can be trusted."""
        if os.getpid() == self._pid:
            self.servers.disconnect()
            self._begin(len(self.slots))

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

    def _require_open(self) -> None:
        if os.getpid() != self._pid or not self._finalize.alive:
            raise errors.ConfigError("this env is closed, or was made in another process; make a new one")

    # Requests

    def reset(self, index: int, seed: Any, options: Any, delay_s: float = 0.0) -> None:
        errand = pb.Reset(options=None if options is None else pack_value(options, "options"))
        if seed is not None:
            try:
                errand.seed = operator.index(seed)
            except (TypeError, ValueError):
                raise errors.InvalidValueError(f"a seed is a whole number from 0 to 2**64 - 1, not {seed!r}") from None
            self.slots[index].seed = errand.seed
            self.slots[index].replacements = 0
        self.slots[index].loss = None
        self._assign(self.slots[index], errand, delay_s)

    def call(self, index: int, call: pb.Call) -> None:
        slot = self.slots[index]
        if slot.loss:
            self._table.events.append(Fault(index, slot.loss, slot.lost_on))
        else:
            self._assign(slot, pb.Call.FromString(call.SerializeToString()), 0.0)

    def check_actions(self, actions: Rows) -> None:
        self._replies.conformance.check_actions(actions)

    def step(self, indices: Sequence[int], actions: Rows) -> None:
        self._require_open()
        self.check_actions(actions)
        if not all(link.description.takes_any_form for link in self.servers.links.values() if link.description):
            own = [Rows.of(own_form(self.spaces.action, action, "action")) for action in actions.values()]
            actions = Rows(own[0].layout, b"".join(rows.data for rows in own), len(own))
        now, by_route, slots = time.monotonic(), defaultdict(list), self.slots
        for position, index in enumerate(indices):
            slot = slots[index]
            if slot.state is _IDLE and slot.episodes:
                slot.state, slot.since = _STEPPING, now
                by_route[slot.link, slot.lane].append(position)
            else:
                error = slot.loss or errors.ConfigError("call reset() before step()")
                self._table.events.append(Fault(index, error, slot.lost_on))
        most = max(MAX_VALUE_BYTES // 2 // (actions.layout.size + 16), 1)
        for (link, lane), positions in by_route.items():
            assert link
            for start in range(0, len(positions), most):
                some = positions[start : start + most]
                request = pb.Request()
                request.steps.add(
                    instances=[slots[indices[position]].instance for position in some],
                    form=actions.layout.form,
                    rows=actions.data if len(some) == actions.count else actions.take(some).data,
                )
                if not (lane and lane.send(request.SerializeToString())):
                    link.send(request)
                    for position in some if lane else ():  # So that a slot with a lane has its step there.
                        slots[indices[position]].lane = None

    def release(self, index: int) -> None:
        """Ends the slot's instance, and forgets whatever was asked of it."""
        slot = self.slots[index]
        slot.errand = None
        self._table.unplaced.pop(slot, None)
        self._table.retire(slot)

    def _assign(self, slot: Slot, errand: pb.Reset | pb.Call, delay_s: float) -> None:
        self._require_open()
        slot.errand, slot.retries, slot.not_before = errand, 0, time.monotonic() + delay_s
        slot.stale = slot.state in (_STEPPING, _RESETTING, State.CALLING)
        self._table.advance(slot)

    # Waiting

    def wait(self, count: int) -> list[Event]:
        """Polls until there are at least so many events. Each request has a deadline of its own."""
        events = self.poll(60)
        while len(events) < count:
            events += self.poll(60)
        return events

    def poll(self, timeout_s: float) -> list[Event]:
        """Returns as soon as there are events."""
        self._require_open()
        now, inbox = time.monotonic(), self.servers.inbox
        deadline = now + timeout_s
        while True:
            self.flush()
            wait_s = 0 if self._table.events else max(min(deadline, self._ticked_at + _TICK_S) - now, 0)
            for news in inbox.take(wait_s):
                self._replies.read(*news)
            now = time.monotonic()
            if now >= self._ticked_at + _TICK_S:
                self._tick(now)
            if self._table.events or now >= deadline:
                self.flush()
                events, self._table.events = self._table.events, []
                return events

    def flush(self) -> None:
        if self._table.may_place:
            self._place(time.monotonic())
        while self._table.outgoing:
            link, request = self._table.outgoing.popitem()
            link.send(request)

    def _tick(self, now: float) -> None:
        for news in self.servers.inbox.empty_lanes():  # No call is judged whose answer has come.
            self._replies.read(*news)
        self.servers.tick(now)
        self._ticked_at, self._table.may_place = now, bool(self._table.unplaced)
        self._update_share()
        for slot in self.slots:
            if slot.state in PHASES:
                self._judge(slot, now - slot.since)
            elif slot.state is _CLOSING and now - slot.since > _CLOSE_S and not self._may_be_queued(slot):
                self._table.retire(slot, kill=True)
        if not self.servers.claim:
            overdue = [s for s, since in self._table.unplaced.items() if now - since > self.servers.connect_timeout_s]
            shortage = self.servers.shortage(len(self.slots)) if overdue else None
            for slot in overdue:
                assert shortage
                self.release(slot.index)
                self._table.events.append(Fault(slot.index, shortage))

    def _may_be_queued(self, closing: Slot) -> bool:
        """In a packed process a close waits behind the calls of others, which have limits of their own."""
        siblings = closing.link.slots.values() if closing.link and closing.link.is_packed else ()
        return any(other.state in PHASES and other.since < closing.since + _CLOSE_S for other in siblings)

    def _update_share(self) -> None:
        if self.servers.claim:
            heartbeats = [link.heartbeat for link in self.servers.usable() if link.heartbeat]
            self._table.share = placement.fair_share(self.servers.claim, heartbeats)

    def _judge(self, slot: Slot, waited_s: float) -> None:
        phase, heartbeat = PHASES[slot.state], slot.link and slot.link.heartbeat
        idle_s = min(heartbeat.idle_seconds.get(slot.instance, 0.0), waited_s) if heartbeat and waited_s > 1 else 0.0
        if reason := self._patience.reason_to_stop(phase, waited_s, idle_s):
            kind = errors.SimulatorStartError if phase is Phase.START else errors.SimulatorTimeoutError
            self._table.fail(slot, kind(f"the simulator on {slot.address} was stopped: its {phase.value} {reason}"))
            self._table.retire(slot, kill=True)
        elif not slot.is_reported and self._patience.is_unusual(phase, waited_s):
            slot.is_reported = True
            self._table.usage.slow_calls += 1
            doing = f"has been idle for {idle_s:.0f} s" if idle_s > 1 else "is still working"
            self._warn(f"waited {waited_s:.0f} s for a {phase.value} on {slot.address}; the simulator {doing}")

    def _place(self, now: float) -> None:
        self._table.may_place = False
        if not self.servers.links:
            self.servers.tick(now)
        usable = self.servers.usable()
        if not usable or self.servers.is_greeting(now):
            return
        self._update_share()
        room, is_urgent = self._table.share - self._table.live, self.servers.claim and self.servers.claim.priority
        for slot, since in list(self._table.unplaced.items()):
            if now < slot.not_before:
                continue
            link = placement.choose(usable, now) if room > 0 else None
            if not link and room > 0 and is_urgent and now - since > _EVICT_AFTER_S:
                link = random.SystemRandom().choice(usable)  # Asking a full server makes it evict.
            if not link:
                return
            room -= 1
            opening = self._table.open(slot, link, self.servers.setup)
            opening.wants_masks = self._wants_masks
            if self.settings.lockstep and isinstance(slot.errand, pb.Reset) and slot.errand.HasField("seed"):
                opening.global_seed = slot.errand.seed


def _close_if_owner(fleet: ServerSet, pid: int) -> None:
    if os.getpid() == pid:
        fleet.close()
