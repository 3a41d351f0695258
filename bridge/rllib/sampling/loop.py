"""The one sampling loop: act on whichever instances are ready, and keep the rest running.

Each slot of the pool runs one episode at a time. The loop takes the results that have come, has the
recorder store them and draw actions, and sends those at once. A `Goal` says when a call is over and
which episodes may start. Steps that are in flight at the end of a call belong to the next.
"""

from __future__ import annotations

import logging
import math
import time
from collections import deque
from typing import Callable

from bridge.batching.batch import Batch
from bridge.batching.finite import find_non_finite
from bridge.pool.events import Event, Fault, Result
from bridge.pool.pool import Pool
from bridge.pool.state import State
from bridge.rllib.recording.base import CUT, Mode, Recorder
from bridge.rllib.sampling.episodes import DEFAULT_STEP_CAP, Ending, Episode
from bridge.rllib.sampling.extras import EpisodeExtras
from bridge.rllib.sampling.faults import FaultHandler
from bridge.rllib.sampling.goals import Goal
from bridge.rllib.sampling.pacing import BurstLimiter
from bridge.rllib.sampling.spreading import Spreader
from sim_protocol.errors import InvalidValueError
from sim_protocol.log_throttle import ThrottledLog

log = logging.getLogger(__name__)

_POLL_S = 0.05


class SamplingLoop:
    """Runs episodes on the first `wanted` slots of a pool."""

    def __init__(
        self,
        pool: Pool,
        faults: FaultHandler,
        new_episode: Callable[[], Episode],
        on_reset: Callable[[Episode], None],
        extras: EpisodeExtras,
        *,
        counts_agent_steps: bool,
    ) -> None:
        self._pool = pool
        self._settings = pool.settings
        self._new_episode = new_episode
        self._on_reset = on_reset
        self._extras = extras
        self._running: dict[int, Episode] = {}  # by slot
        self._counts_agent_steps = counts_agent_steps
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)
        self._bursts = BurstLimiter()
        self.faults = faults
        self.wanted = len(pool.slots)
        self.wait_s = 0.0
        # Counts for its whole life.
        self.steps = 0
        self.passes = 0

    def restart(self, recorder: Recorder, spreader: Spreader) -> None:
        """Abandons every episode."""
        self._pool.poll(0)
        self.recorder = recorder
        self._spreader = spreader
        for episode in self._running.values():
            self._extras.ended(episode)
        self._running = {}
        self._backlog: deque[Event] = deque()
        self._may_have_room = True
        self.ended: list[Episode] = []  # until the runner takes them

    def collect(self, goal: Goal, mode: Mode, timestep: Callable[[], int], deadline: float) -> None:
        """Runs until the goal is met, or until the deadline."""
        self._aim(goal, mode)
        lockstep = self._settings.lockstep
        while (room := self._room()) > 0 and time.monotonic() < deadline:
            self._act(timestep())
            events = self._take_in_lockstep() if lockstep else self._take(room, _POLL_S)
            if events:
                self._observe(events)
            if self._may_have_room or not events:
                self._fill()
        if not lockstep:  # The simulators work on while the learner does.
            self._act(timestep())
        self._pool.flush()

    def advance(self, goal: Goal, mode: Mode, timestep: int) -> None:
        """Serves the instances that are ready, and waits for none."""
        self._goal = goal
        self._mode = mode
        if (room := self._room()) > 0 and (events := self._take(room, 0)):
            self._observe(events)
            self._act(timestep)
            self._fill()
            self._pool.flush()

    def _aim(self, goal: Goal, mode: Mode) -> None:
        self._goal = goal
        self._mode = mode
        needs_ends = goal.is_whole and not self._pool.description.max_episode_steps
        self._step_cap = self._settings.max_episode_steps or (DEFAULT_STEP_CAP if needs_ends else math.inf)
        self._may_have_room = True
        self._fill()

    def _room(self) -> float:
        return self._goal.room(self._running.values(), is_working=not self.faults.stalled_s)

    # Starting and ending episodes

    def _fill(self) -> None:
        self._may_have_room = False
        if len(self._running) >= self.wanted:
            return
        vacant = [slot for slot in self._pool.slots[: self.wanted] if slot.index not in self._running]
        # Slots that have an instance go first, in case there is no capacity for the others.
        for slot in sorted(vacant, key=lambda slot: not self._settings.lockstep and slot.state is State.EMPTY):
            self._begin(slot.index)

    def _begin(self, slot: int, delay_s: float = 0.0) -> None:
        if slot >= self.wanted:
            return self._pool.release(slot)
        if not self._goal.may_start(self._running.values()) and not self._take_over(slot):
            return None
        episode = self._running[slot] = self._new_episode()
        self._goal.began(episode)
        return self._pool.reset(slot, episode.seed, episode.actions.options, delay_s)

    def _take_over(self, slot: int) -> bool:
        """Drops an episode that is still waiting for capacity, if this slot's instance can run it instead."""
        slots = self._pool.slots
        if slots[slot].state is not State.IDLE:
            return False
        other = next((other for other in self._running if slots[other].state is State.EMPTY), None)
        if other is None or self._running[other].latest or any(event.slot == other for event in self._backlog):
            return False
        self._pool.release(other)
        self._end(other, Ending.LOST)
        return True

    def _end(self, slot: int, ending: Ending) -> Episode:
        episode = self._running.pop(slot)
        episode.ending = ending
        episode.duration_s = time.monotonic() - episode.began
        self.ended.append(episode)
        self._extras.ended(episode)
        self._goal.ended(episode)
        self._spreader.ended(episode)
        self._may_have_room = True
        return episode

    # One pass

    def _act(self, timestep: int) -> None:
        for slots, rows in self.recorder.act(self._mode, timestep):
            self._pool.step(slots, rows)
            size = rows.layout.size
            for row, slot in enumerate(slots):
                self._running[slot].actions.add(rows.layout, rows.data[row * size : (row + 1) * size])
            if self._extras.is_needed:
                self._extras.acted([self._running[slot] for slot in slots], rows)

    def _poll(self, timeout_s: float) -> None:
        began = time.monotonic()
        events = self._pool.poll(timeout_s)
        self._backlog += [event for event in events if event.slot in self._running]
        if not timeout_s:
            return
        waited_s = time.monotonic() - began
        self.wait_s += waited_s
        if self._backlog:
            return
        if any(episode.latest for episode in self._running.values()) or self.faults.is_starting():
            self.faults.stalled_s = 0.0
        else:
            self.faults.stalled(waited_s, len(self._running), self._goal.quota)

    def _take(self, room: float, timeout_s: float) -> list[Event]:
        pool = self._pool
        bursts = self._bursts
        if pool.is_packed:
            # Packed instances answer all at once. In halves, they simulate while the policy runs.
            most: float = max((pool.held + 1) // 2, 1)
        else:
            bursts.fit(pool.held, pool.quickest_step_s)
            if timeout_s and (delay_s := bursts.delay_s(time.monotonic())):
                time.sleep(delay_s)
                self.wait_s += delay_s
            most = min(max(len(self._running), 1), bursts.allowance(time.monotonic()))
        if len(self._backlog) < most:
            self._poll(0 if self._backlog else timeout_s)
        count = int(min(len(self._backlog), most, math.ceil(min(room, 1e9))))
        bursts.took(time.monotonic(), count)
        return [self._backlog.popleft() for _ in range(count)]

    def _take_in_lockstep(self) -> list[Event]:
        if len(self._backlog) < len(self._running):
            began = time.monotonic()
            self._poll(_POLL_S)
            if self._backlog and self._pool.held < len(self._running):
                self.faults.stalled(time.monotonic() - began, len(self._running), None)
            return []
        events = sorted(self._backlog, key=lambda event: event.slot)
        self._backlog.clear()
        return events

    def _observe(self, events: list[Event]) -> None:
        results = [event for event in events if type(event) is Result]
        faults = [event for event in events if type(event) is Fault] if len(results) < len(events) else []
        batch = Batch(results)
        if bad := find_non_finite(batch, allow_infinite_observations=self.faults.allows_infinity):
            for position, problem in bad.items():
                slot = self._pool.slots[results[position].slot]
                error = InvalidValueError(f"the simulator on {slot.address} failed:\n{problem}")
                faults.append(Fault(slot.index, error, slot.server))
            results = [result for position, result in enumerate(results) if position not in bad]
        if faults:
            self.faults.policy.has_worked |= bool(results)
            seen: set[str] = set()
            results += filter(None, [self._handle(fault, seen) for fault in faults])
            batch = Batch(results)
        if results:
            self._record(results, batch)

    def _handle(self, fault: Fault, seen: set[str]) -> Result | None:
        episode = self._running[fault.slot]
        if last_step := self.faults.handle(fault, episode, seen, self._goal.quota):
            return last_step
        if episode.latest:
            self.recorder.lose(fault.slot)
        self._end(fault.slot, Ending.LOST)
        self._begin(fault.slot, episode.retry_s)
        return None

    def _record(self, results: list[Result], batch: Batch) -> None:
        self.faults.stalled_s = 0.0
        stepped = []
        capped = []
        cut = []
        for result in results:
            episode = self._running[result.slot]
            episode.latest = result
            if result.is_reset:
                episode.began = time.monotonic()
                self.faults.policy.episode_began(result.slot)
                self.recorder.begin(result.slot, episode.seed)
                self._spreader.began(episode)
                self._on_reset(episode)
                continue
            stepped.append(result.slot)
            episode.steps += 1
            if episode.steps >= self._step_cap:
                capped.append(result.slot)
            elif episode.steps >= episode.cut_at and not self._pool.spaces.ends_episode(result.value()):
                cut.append(result.slot)
                self.recorder.mark(result.slot, CUT)
        if capped and not self._settings.max_episode_steps:
            self._warn(
                f"an episode was cut off after {self._step_cap:.0f} steps; set `max_episode_steps` to change that"
            )
        if self._extras.is_needed:
            self._extras.observed([self._running[result.slot] for result in results], results, batch, capped + cut)
        over = self.recorder.observe(results, batch, capped + cut, self._mode)
        self._count(stepped)
        for slot in over:
            episode = self._end(slot, Ending.CUT if slot in cut else Ending.FINISHED)
            if not episode.is_penalised:
                self.faults.policy.episode_finished(self._pool.slots[slot].address)
            self._begin(slot, episode.retry_s)

    def _count(self, stepped: list[int]) -> None:
        total = 0
        for slot in stepped:
            units = self.recorder.agent_steps(slot) if self._counts_agent_steps else 1
            self._running[slot].units += units
            total += units
        self._goal.took_steps(total)
        self.steps += len(stepped)
        self.passes += 1
