"""Checks what servers send, and turns it into a pool's events."""

from __future__ import annotations

import copy
import logging
import math
import time
from typing import Any

from bridge.connections.server_connection import ServerConnection
from bridge.connections.server_set import ServerSet, short_name
from bridge.pool.events import Answer, Fault, Result, State
from bridge.pool.state import SlotTable
from bridge.pool.timeouts import CallTimeouts, Phase
from sim_protocol import errors
from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.spaces import Spaces
from sim_protocol.spaces.conform import Conformance
from sim_protocol.transport.reply_blocks import read_results
from sim_protocol.transport.shared_rows import map_region
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import unpack_value

log = logging.getLogger(__name__)

_IDLE, _STEPPING, _RESETTING, _CLOSING = State.IDLE, State.STEPPING, State.RESETTING, State.CLOSING
_RESET, _STEP = Phase.RESET, Phase.STEP
_noticed: set[str] = set()


class Replies:
    def __init__(
        self, table: SlotTable, fleet: ServerSet, patience: CallTimeouts, description: pb.Description, spaces: Spaces
    ) -> None:
        self._table, self._fleet, self._patience = table, fleet, patience
        self._description, self._spaces, self.conformance = description, spaces, Conformance(spaces)
        self.quickest_step_s = 0.0
        self._accepted_spaces = {description.spaces.SerializeToString()}
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)

    def read(self, link: ServerConnection, reply: Any, blocks: Any) -> None:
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

    def _take_results(self, link: ServerConnection, results: pb.Results, block: Any) -> None:
        instances, is_reset = results.instances[:], results.reset
        first = link.slots.get(instances[0]) if instances else None
        if not instances or (first and first.state is _CLOSING and len(instances) == 1):
            return
        rows = read_results(results, block, len(instances), first.region if first else None)
        self.conformance.check_results(rows)
        if seconds := results.seconds[:]:
            self._table.usage.busy_s += sum(seconds)
            self._table.usage.cpu_s += results.cpu_seconds
            if not is_reset:  # It falls at once and rises slowly, so that a straggler counts for little.
                self.quickest_step_s = max(0.0, min(seconds[0], 1.01 * self.quickest_step_s or math.inf))
            self._patience.saw(_RESET if is_reset else _STEP, max(seconds))
        layout, data, size, at = rows.layout, rows.data, rows.layout.size, 0
        expected, events = _RESETTING if is_reset else _STEPPING, self._table.events
        for instance in instances:
            slot = link.slots.get(instance)
            if slot is not None and slot.state is expected and not slot.stale:
                slot.state, slot.errand, slot.is_reported = _IDLE, None, False
                events.append(Result(slot.index, layout, data[at : at + size], is_reset))
            else:
                self._table.settle(link, instance, expected)
            at += size

    def _take_news(self, link: ServerConnection, reply: pb.Reply) -> None:
        self._table.may_place = bool(self._table.unplaced)
        for opened in reply.opened:
            self._accept(opened.description)
            link.description = copy.copy(opened.description)
            if slot := self._table.settle(link, opened.instance, State.OPENING):
                slot.region = map_region(opened.region) if link.may_share else None
                slot.lane = link.lane(opened.lane)
                starting_s = time.monotonic() - slot.since
                self._table.usage.starting_s += starting_s
                self._patience.saw(Phase.START, starting_s)
                self._table.advance(slot)
        for answer in reply.answers:
            value = unpack_value(answer.value)
            if slot := self._table.settle(link, answer.instance, State.CALLING):
                slot.errand = None
                self._table.events.append(Answer(slot.index, value))
        for failure in reply.failures:
            self._take_failure(link, failure)
        for instance in reply.closed:
            if slot := link.slots.get(instance):
                self._table.fail(slot, errors.InstanceLostError(f"{link.address} closed the instance"))
                self._table.vacate(slot)
        for notice in reply.notices:
            if notice not in _noticed and len(_noticed) < 1000:
                _noticed.add(notice)
                log.warning("%s: %s", link.address, notice[:1000])

    def _accept(self, description: pb.Description) -> None:
        expected = self._description.name
        if expected and description.name and short_name(description.name) != short_name(expected):
            raise errors.ProtocolError(f"it runs {description.name}, but the target's simulator is {expected}")
        key = description.spaces.SerializeToString()
        if key not in self._accepted_spaces:
            theirs = Spaces.unpack(description.spaces)
            if theirs.pack() != self._spaces.pack():
                raise errors.ProtocolError(
                    f"its spaces differ. Expected {self._spaces.observation} and {self._spaces.action}, "
                    f"got {theirs.observation} and {theirs.action}"
                )
            self._accepted_spaces.add(key)

    def _take_failure(self, link: ServerConnection, failure: pb.Failure) -> None:
        kind = errors.ERROR_FOR_CAUSE.get(failure.cause, errors.InstanceLostError)
        failed = link.slots.get(failure.instance)
        if failure.in_lane_step and failed and failed.lane and failed.state is _STEPPING:
            kind = errors.SimulatorCrashError
        verb = "cannot start" if kind is errors.SimulatorStartError else "failed"
        error = kind(f"the simulator on {link.address} {verb}:\n{failure.message}")
        if failure.cause in errors.SURVIVED:
            if slot := self._table.settle(link, failure.instance, None):
                if isinstance(slot.errand, pb.Reset):  # Some simulators never recover from that.
                    slot.loss = error
                    self._table.retire(slot)
                slot.errand = None
                self._table.events.append(Fault(slot.index, error, link))
        elif slot := failed:
            if failure.cause == pb.Failure.FULL:
                slot.not_before = time.monotonic() + 0.5  # Until a heartbeat shows how full it is.
            else:
                if kind is errors.SimulatorStartError:
                    link.avoid()
                self._table.fail(slot, error)
            self._table.enter(slot, _CLOSING)

    def _lose(self, link: ServerConnection, problem: Exception, retry_s: float = 0.5) -> None:
        if link.slots and (isinstance(problem, errors.ProtocolError) or self._fleet.claim):
            self._warn(f"lost {len(link.slots)} instances: {problem}")
        self._fleet.drop(link, problem, retry_s)
        self._table.outgoing.pop(link, None)
        for slot in list(link.slots.values()):
            self._table.fail(slot, errors.InstanceLostError(f"the server was lost: {problem}"))
            self._table.vacate(slot)
