"""Runs a fixed number of slots on a target's servers, from one thread.

This file does the I/O. `state.py` says what happens to a slot, `timeouts.py` when to stop waiting,
and `placement.py` where an instance goes.
"""

from __future__ import annotations

import operator
import os
import time
import weakref
from typing import Iterator, Sequence, SupportsIndex

from bridge.connections.describing import describe
from bridge.connections.direct import Carrier
from bridge.connections.server_connection import ServerConnection
from bridge.connections.server_set import LONGEST_TICK_S, ServerSet
from bridge.pool import placement
from bridge.pool.events import Event
from bridge.pool.replies import Replies
from bridge.pool.state import Slot, SlotTable, Usage
from bridge.pool.timeouts import CallTimeouts, CallWatch
from bridge.settings import Settings
from sim_protocol import errors
from sim_protocol.limits import MAX_PARTS_IN_BATCH, MAX_VALUE_BYTES
from sim_protocol.spaces import Spaces
from sim_protocol.spaces.conform import own_form
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows, pack_value

_TICK_S = 0.1
_CLOSE_WAIT_S = 5.0
_JOINED_BYTES = 1 << 20


class Pool:
    """Each reset, step or call is answered by exactly one event from `poll`, unless a later reset overtakes it."""

    def __init__(
        self,
        settings: Settings,
        size: int,
        known: pb.Description | None = None,
        claim: pb.Claim | None = None,
        *,
        wants_masks: bool = False,
    ) -> None:
        """Describes the simulator, unless that is `known`.

        With a `claim`, slots wait for capacity without a limit, and share it with other trainers.
        """
        self.settings = settings
        self._wants_masks = wants_masks and settings.action_masks
        self.servers = ServerSet(settings, claim)
        self._pid = os.getpid()
        self._finalize = weakref.finalize(self, _close_if_owner, self.servers, self._pid)
        self._is_closed = False
        try:
            self.description = known or describe(self.servers)
            self.spaces = Spaces.unpack(self.description.spaces)
        except BaseException:
            self._finalize()
            raise
        self._timeouts = CallTimeouts(settings)
        self._begin(size)

    def _begin(self, size: int) -> None:
        self._table = SlotTable(size, time.monotonic)
        self._replies = Replies(self._table, self.servers, self._timeouts, self.description, self.spaces)
        self._watch = CallWatch(self._table, self._timeouts)
        self._ticked_at = 0.0
        self.slots = self._table.slots

    @property
    def held(self) -> int:
        """How many slots have an instance."""
        return self._table.held

    @property
    def is_packed(self) -> bool:
        """Whether some server runs several instances in a process."""
        return any(server.is_packed for server in self.servers.connections.values())

    @property
    def quickest_step_s(self) -> float:
        """Of the simulators' recent steps, or 0 before the first."""
        return self._replies.quickest_step_s

    def claim(self, instances: int) -> None:
        """Tells the servers how many instances this trainer now wants."""
        assert self.servers.claim
        self.servers.claim.wanted = instances
        for server in self.servers.connections.values():
            server.send(pb.Request(claim=self.servers.claim))
        self._update_share()

    def start_all(self) -> None:
        """Asks for an instance for each slot, ahead of its first request."""
        for slot in self.slots:
            self._table.want_instance(slot)

    def resize(self, size: int, wanted: int) -> None:
        """Makes sure of `size` slots, of which only the first `wanted` keep their instances."""
        self.slots += [Slot(index) for index in range(len(self.slots), size)]
        for slot in self.slots[wanted:]:
            self._table.release(slot)
        self.claim(wanted)

    def take_usage(self) -> Usage:
        """Since the last call."""
        return self._table.take_usage()

    def start_over(self) -> None:
        """Gives up every instance. After an interrupt, nothing on the old connections can be trusted."""
        if os.getpid() == self._pid:
            self.servers.disconnect()
            self._begin(len(self.slots))

    def close(self) -> None:
        """Waits a moment for the instances to go, so that their capacity can be taken again."""
        if not self._is_closed and os.getpid() == self._pid:
            deadline = time.monotonic() + _CLOSE_WAIT_S
            try:
                for slot in self.slots:
                    self._table.release(slot)
                while self.held and time.monotonic() < deadline and self._finalize.alive:
                    self.poll(0.005)
            finally:
                self._is_closed = True
                self._finalize()

    def _require_open(self) -> None:
        if self._is_closed or os.getpid() != self._pid:
            raise errors.ConfigError("this env is closed, or was made in another process; make a new one")

    # Requests. Only a step is sent at once; the others go with the next `flush` or `poll`.

    def reset(self, index: int, seed: SupportsIndex | None, options: object, delay_s: float = 0.0) -> None:
        """Starts an episode. `delay_s` holds back a new instance, if one is needed."""
        self._require_open()
        request = pb.Reset(options=None if options is None else pack_value(options, "options"))
        if seed is not None:
            try:
                request.seed = operator.index(seed)
            except (TypeError, ValueError):
                raise errors.InvalidValueError(f"a seed is a whole number from 0 to 2**64 - 1, not {seed!r}") from None
        self._table.request_reset(self.slots[index], request, delay_s)

    def call(self, index: int, call: pb.Call) -> None:
        """Calls a method of the simulator, or reads or sets an attribute."""
        self._require_open()
        self._table.request_call(self.slots[index], pb.Call.FromString(call.SerializeToString()))

    def check_actions(self, actions: Rows) -> None:
        """Raises an InvalidValueError if they do not fit the action space."""
        self._replies.conformance.check_actions(actions)

    def step(self, indices: Sequence[int], actions: Rows) -> None:
        """Sends each of those slots its row of the actions."""
        self._require_open()
        if actions.layout is not self._replies.conformance.latest_action:
            self.check_actions(actions)
        for server in self.servers.connections.values():
            if server.description and not server.description.takes_any_form:
                actions = self._in_own_form(actions)
                break
        layout = actions.layout
        most = min(MAX_VALUE_BYTES // 2 // (layout.size + 16), MAX_PARTS_IN_BATCH // layout.root.parts) or 1
        for connection, (positions, instances) in self._table.begin_steps(indices).items():
            for start in range(0, len(positions), most):
                some = positions[start : start + most]
                rows = actions.data if len(some) == actions.count else actions.take(some).data
                request = pb.Request()
                request.steps.add(instances=instances[start : start + most], form=layout.form, rows=bytes(rows))
                connection.send(request.SerializeToString())

    def _in_own_form(self, actions: Rows) -> Rows:
        own = [Rows.of(own_form(self.spaces.action, action, "action")) for action in actions.values()]
        return Rows(own[0].layout, b"".join(rows.data for rows in own), len(own))

    def release(self, index: int) -> None:
        """Ends the slot's instance, and forgets whatever was asked of it."""
        self._table.release(self.slots[index])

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
        table = self._table
        now = time.monotonic()
        deadline = now + timeout_s
        while True:
            self.flush()
            wait_s = 0 if table.events else max(min(deadline, self._ticked_at + _TICK_S) - now, 0)
            for server, content in self.servers.inbox.take(wait_s):
                self._replies.read(server, content)
            now = time.monotonic()
            if now >= self._ticked_at + _TICK_S:
                self._tick(now)
            if table.events or now >= deadline:
                self.flush()
                events = table.events
                table.events = []
                return events

    def flush(self) -> None:
        """Sends what is due."""
        table = self._table
        if table.may_place:
            self._place(time.monotonic())
        while table.to_workers:
            connection, requests = table.to_workers.popitem()
            for message in _as_messages(requests):
                connection.send(message)
        while table.to_servers:
            server, requests = table.to_servers.popitem()
            assert isinstance(server, ServerConnection)
            for message in _as_messages(requests):
                server.stream.send(message)

    def _tick(self, now: float) -> None:
        for server, content in self.servers.inbox.empty_sockets():  # No call is judged whose answer has come.
            self._replies.read(server, content)
        elapsed_s = min(now - self._ticked_at, LONGEST_TICK_S)
        self._ticked_at = now
        self.servers.tick(now)
        self._replies.tick(elapsed_s)
        self._watch.tick(now, elapsed_s)
        self._update_share()
        table = self._table
        table.may_place = bool(table.unplaced)
        if not self.servers.claim:
            overdue = [slot for slot, since in table.unplaced.items() if now - since > self.servers.connect_timeout_s]
            if overdue:
                shortage = self.servers.shortage(len(self.slots))
                for slot in overdue:
                    table.refuse(slot, shortage)

    def _update_share(self) -> None:
        if self.servers.claim:
            heartbeats = [server.heartbeat for server in self.servers.usable() if server.heartbeat]
            self._table.share = placement.fair_share(self.servers.claim, heartbeats)

    def _place(self, now: float) -> None:
        self._table.may_place = False
        if not self.servers.connections:
            self.servers.tick(now)
        usable = self.servers.usable()
        if not usable or self.servers.is_greeting(now):
            return
        self._update_share()
        is_urgent = bool(self.servers.claim and self.servers.claim.priority)
        for slot, server in placement.place(self._table, usable, now, is_urgent=is_urgent):
            self._table.open(slot, server, self._opening(slot, server))

    def _opening(self, slot: Slot, server: ServerConnection) -> pb.Open:
        opening = pb.Open(
            setup=self.servers.setup,
            accepts_lz4=not server.is_near,
            wants_masks=self._wants_masks,
            wants_ticket=server.carrier is not Carrier.RELAY,
            region=self._replies.regions.offer(slot.index, len(self.slots)) if server.carrier is Carrier.UNIX else None,
        )
        request = slot.pending_request
        if self.settings.lockstep and isinstance(request, pb.Reset) and request.HasField("seed"):
            opening.global_seed = request.seed
        return opening


def _as_messages(requests: list[pb.Request]) -> Iterator[bytes]:
    """Small requests share a message, since serialized ones that are laid end to end read as one."""
    group: list[bytes] = []
    size = 0
    for request in requests:
        message = request.SerializeToString()
        if group and size + len(message) > _JOINED_BYTES:
            yield b"".join(group)
            group = []
            size = 0
        group.append(message)
        size += len(message)
    yield b"".join(group)


def _close_if_owner(servers: ServerSet, pid: int) -> None:
    if os.getpid() == pid:
        servers.close()
