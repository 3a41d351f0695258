"""How long to wait for a call: slow is not dead. No I/O."""

from __future__ import annotations

import enum
import logging
from dataclasses import dataclass

from bridge.pool.state import Slot, SlotTable, State
from bridge.settings import Settings
from sim_protocol import errors
from sim_protocol.log_throttle import ThrottledLog

log = logging.getLogger(__name__)

# Longer than a server gives a call to finish and `close()` to run.
CLOSE_S = 30.0
_UNUSUAL_S = 10.0
# A heartbeat that is this much younger than a request knows of it.
_FRESH_S = 1.0


class Phase(enum.Enum):
    """The kinds of call, each with limits of its own."""

    START = "start"
    RESET = "reset"
    STEP = "step"
    CALL = "call"

    __hash__ = object.__hash__  # Enum's own is Python code, and this is looked up for every reply.


_PHASES = {
    State.OPENING: Phase.START,
    State.RESETTING: Phase.RESET,
    State.STEPPING: Phase.STEP,
    State.CALLING: Phase.CALL,
}


class CallTimeouts:
    """The limits for each kind of call, which follow the slowest of its kind so far."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._slowest_s: dict[Phase, float] = {}

    def saw(self, phase: Phase, seconds: float) -> None:
        """Takes note of a call that has finished."""
        if seconds > self._slowest_s.get(phase, -1.0):
            self._slowest_s[phase] = seconds

    def is_unusual(self, phase: Phase, waited_s: float) -> bool:
        return waited_s > max(_UNUSUAL_S, 3 * self._slowest_s.get(phase, 0.0))

    def is_silent(self, phase: Phase, idle_s: float) -> bool:
        return idle_s > max(self._settings.hang_timeout_s, 10 * self._slowest_s.get(phase, 0.0))

    def own_limit_s(self, phase: Phase) -> float | None:
        """The user's hard limit, which replaces the others."""
        return getattr(self._settings, f"{phase.value}_timeout_s", None)

    def reason_to_stop(self, phase: Phase, running_s: float, idle_s: float) -> str | None:
        if (limit_s := self.own_limit_s(phase)) is not None:
            return f"took longer than `{phase.value}_timeout_s` ({limit_s:g} s)" if running_s > limit_s else None
        if running_s > self._settings.max_call_s:
            return f"took longer than `max_call_s` ({self._settings.max_call_s:g} s)"
        # Until one has finished, silence may be just how this simulator works.
        if self.is_silent(phase, idle_s) and phase in self._slowest_s:
            return f"hung: it used no CPU and moved no bytes for {idle_s:.0f} s (`hang_timeout_s`)"
        return None


@dataclass
class _Wait:
    since: float  # tells it from the slot's other waits
    seconds: float = 0.0
    was_called_slow: bool = False
    was_called_silent: bool = False


class CallWatch:
    """Stops the calls that pass their limits, and logs those that are slow.

    A wait counts only the time in which the pool was polled. Otherwise a trainer that was learning,
    or was suspended, would stop calls whose answers are about to be read.
    """

    def __init__(self, table: SlotTable, timeouts: CallTimeouts) -> None:
        self._table = table
        self._timeouts = timeouts
        self._waits: dict[Slot, _Wait] = {}
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)

    def tick(self, now: float, elapsed_s: float) -> None:
        for slot in self._table.slots:
            if slot.state is State.IDLE or slot.state is State.EMPTY:
                continue
            wait = self._waits.get(slot)
            if wait is None or wait.since != slot.since:
                wait = self._waits[slot] = _Wait(slot.since)
            wait.seconds += min(elapsed_s, now - slot.since)
            if slot.state is not State.CLOSING:
                self._judge(slot, _PHASES[slot.state], wait)
            elif wait.seconds > CLOSE_S and not _may_be_queued(slot):
                self._table.begin_close(slot, kill=True)

    def _judge(self, slot: Slot, phase: Phase, wait: _Wait) -> None:
        running_s, idle_s = _own_times(slot, wait.seconds)
        waited = f"waited {wait.seconds:.0f} s for a {phase.value} on {slot.address}"
        if reason := self._timeouts.reason_to_stop(phase, running_s, idle_s):
            kind = errors.SimulatorStartError if phase is Phase.START else errors.SimulatorTimeoutError
            error = kind(f"the simulator on {slot.address} was stopped: its {phase.value} {reason}")
            self._table.give_up(slot, error, kill=True)
        elif self._timeouts.is_silent(phase, idle_s) and not (
            wait.was_called_silent or self._timeouts.own_limit_s(phase)
        ):
            wait.was_called_silent = True
            self._warn(
                f"{waited}, which has used no CPU and moved no bytes for {idle_s:.0f} s. No {phase.value} has finished "
                "yet, so that may be normal; it is stopped only at `max_call_s`"
            )
        elif self._timeouts.is_unusual(phase, wait.seconds) and not wait.was_called_slow:
            wait.was_called_slow = True
            self._table.usage.slow_calls += 1
            doing = f"has been idle for {idle_s:.0f} s" if idle_s > 1 else "is still working"
            self._warn(f"{waited}; the simulator {doing}")


def _own_times(slot: Slot, waited_s: float) -> tuple[float, float]:
    """For how long the slot's own call has run, and for how long it has done nothing."""
    server = slot.server
    if server is None or server.heartbeat is None:
        return waited_s, 0.0
    heartbeat = server.heartbeat
    idle_s = min(heartbeat.idle_seconds.get(slot.instance, 0.0), waited_s) if waited_s > _FRESH_S else 0.0
    if not heartbeat.tracks_calls:
        return waited_s, idle_s
    # The rest of the wait went on the calls of others in its process.
    return max(min(heartbeat.running_seconds.get(slot.instance, 0.0), waited_s), idle_s), idle_s


def _may_be_queued(closing: Slot) -> bool:
    """In a packed process a close waits behind the calls of others, which have limits of their own."""
    siblings = closing.server.slots.values() if closing.server and closing.server.is_packed else ()
    return any(other.state in _PHASES and other.since < closing.since + CLOSE_S for other in siblings)
