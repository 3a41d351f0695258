"""The one scheduling loop: act on whichever instances are ready, and keep the rest running."""

from __future__ import annotations

import logging
import math
import shlex
import time
from collections import Counter, deque
from typing import Any, Callable

from bridge.batch import Batch
from bridge.finite import find_non_finite
from bridge.journal import Journal
from bridge.pool import Pool
from bridge.rllib.recording.base import Mode, Recorder
from bridge.rllib.sampling.failures import FailurePolicy
from bridge.rllib.sampling.pacing import BurstLimiter
from bridge.rllib.sampling.quota import Quota
from bridge.rllib.sampling.seeds import Seeds
from bridge.slots import Fault, Result, State
from sim_protocol.errors import InstanceLostError, InvalidValueError, RemoteSimError
from sim_protocol.spaces import EVERYONE, of_actors
from sim_protocol.throttle import ThrottledLog

log = logging.getLogger(__name__)

# Where only whole episodes count, and the simulator states no limit of its own.
DEFAULT_STEP_CAP = 10_000
_POLL_S = 0.05
_SAVED_FAULTS = 100
FAULT_KEY = "remote_sim_fault"


class _Run:
    """One slot's episode, from the request for its reset."""

    __slots__ = ("began", "is_penalised", "journal", "latest", "retry_s", "steps", "units")

    def __init__(self, journal: Journal) -> None:
        self.journal, self.began = journal, 0.0
        self.steps = self.units = 0
        self.is_penalised, self.retry_s = False, 0.0
        self.latest: Result | None = None


class SamplingLoop:
    def __init__(
        self,
        pool: Pool,
        seeds: Seeds,
        make_recorder: Callable[[], Recorder],
        tolerance: FailurePolicy,
        *,
        counts_agent_steps: bool,
        allows_infinity: bool,
    ) -> None:
        self._pool, self._settings, self._seeds, self._tolerance = pool, pool.settings, seeds, tolerance
        self._make_recorder = make_recorder
        self._counts_agent_steps, self._allows_infinity = counts_agent_steps, allows_infinity
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)
        self._saved_faults, self._stalled_s, self._pace = 0, 0.0, BurstLimiter()
        self.options = self._settings.reset_options
        self.counts: Counter[str] = Counter()
        self.restart()

    def restart(self) -> None:
        """Abandons every episode."""
        self._pool.poll(0)
        self.recorder = self._make_recorder()
        self._runs: dict[int, _Run] = {}
        self._backlog: deque[Any] = deque()
        # By seed, in the order they were started; None while one runs.
        self.durations: dict[int, float | None] = {}
        self.lost_seeds: list[int] = []

    def collect(
        self, quota: Quota, mode: Mode, timestep: Callable[[], int], deadline: float, *, episodes: float, whole: bool
    ) -> None:
        """Runs until the quota is met, or until the first `episodes` episodes have finished."""
        self._quota, self._mode, self._episodes, self._whole = quota, mode, episodes, whole
        needs_ends = whole and not self._pool.description.max_episode_steps
        self._step_cap = self._settings.max_episode_steps or (DEFAULT_STEP_CAP if needs_ends else math.inf)
        lockstep = self._settings.lockstep
        self._fill()
        while (room := self._room()) > 0 and time.monotonic() < deadline:
            self._act(timestep())
            events = self._take_in_lockstep() if lockstep else self._take(room)
            if events:
                self._observe(events)
            elif episodes < math.inf:
                self._fill()
        if not lockstep:  # The simulators work on while the learner does.
            self._act(timestep())
        self._pool.flush()

    def _fill(self) -> None:
        # Slots that have an instance go first, in case there is no capacity for the others.
        vacant = [slot for slot in self._pool.slots if slot.index not in self._runs]
        for slot in sorted(vacant, key=lambda slot: not self._settings.lockstep and slot.state is State.EMPTY):
            self._begin(slot.index)

    def _room(self) -> float:
        if self._episodes < math.inf:
            self._quota.remaining(True)
            first = zip(range(int(self._episodes)), self.durations.values())
            return math.inf if any(duration is None for _, duration in first) else 0
        return self._quota.remaining(not self._stalled_s)

    def _begin(self, slot: int, delay_s: float = 0.0) -> None:
        if len(self.durations) >= self._episodes:
            # An episode that is still waiting for capacity can have this slot's instance instead.
            waiting = (other for other in self._runs if self._pool.slots[other].state is State.EMPTY)
            other = next(waiting, None) if self._pool.slots[slot].state is State.IDLE else None
            if other is None or self._runs[other].latest or any(event.slot == other for event in self._backlog):
                return
            self._pool.release(other)
            del self.durations[self._runs.pop(other).journal.seed]
        seed = self._seeds.draw()
        self._runs[slot], self.durations[seed] = _Run(Journal(seed, self.options)), None
        self._pool.reset(slot, seed, self.options, delay_s)

    def _act(self, timestep: int) -> None:
        for slots, rows in self.recorder.act(self._mode, timestep):
            self._pool.step(slots, rows)
            layout, data, size = rows.layout, rows.data, rows.layout.size
            for row, slot in enumerate(slots):
                self._runs[slot].journal.add(layout, data[row * size : (row + 1) * size])

    def _poll(self, timeout_s: float) -> None:
        began = time.monotonic()
        events = self._pool.poll(timeout_s)
        waited_s = time.monotonic() - began
        self.counts["wait_s"] += waited_s  # type: ignore[assignment]
        self._backlog += [event for event in events if event.slot in self._runs]
        if not self._backlog:
            self._watch_for_stall(waited_s)

    def _take(self, room: float) -> list[Any]:
        pool, pace = self._pool, self._pace
        if pool.description.per_process > 1:
            # Packed instances answer all at once. In halves, they simulate while the policy runs.
            most: float = max((pool.held + 1) // 2, 1)
        else:
            pace.fit(pool.held if pool.is_all_near else 0, pool.quickest_step_s)
            if delay_s := pace.delay_s(time.monotonic()):
                time.sleep(delay_s)
                self.counts["wait_s"] += delay_s  # type: ignore[assignment]
            most = min(max(len(self._runs), 1), pace.allowance(time.monotonic()))
        if len(self._backlog) < most:
            self._poll(0 if self._backlog else _POLL_S)
        count = int(min(len(self._backlog), most, math.ceil(min(room, 1e9))))
        pace.took(time.monotonic(), count)
        return [self._backlog.popleft() for _ in range(count)]

    def _take_in_lockstep(self) -> list[Any]:
        if len(self._backlog) < len(self._runs):
            began = time.monotonic()
            self._poll(_POLL_S)
            if self._backlog and self._pool.held < len(self._runs):
                self._watch_for_stall(time.monotonic() - began, is_stalled=True)
            return []
        events, self._backlog = sorted(self._backlog, key=lambda event: event.slot), deque()
        return events

    def _observe(self, events: list[Any]) -> None:
        results = [event for event in events if type(event) is Result]
        faults = [event for event in events if type(event) is Fault] if len(results) < len(events) else []
        batch = Batch(results)
        if bad := find_non_finite(batch, allow_infinite_observations=self._allows_infinity):
            for position, problem in bad.items():
                slot = results[position].slot
                error = InvalidValueError(f"the simulator on {self._pool.slots[slot].address} failed:\n{problem}")
                faults.append(Fault(slot, error))
            results = [result for position, result in enumerate(results) if position not in bad]
        if faults:
            self._tolerance.has_worked |= bool(results)
            seen: set[str] = set()
            results += filter(None, [self._handle(fault, seen) for fault in faults])
            batch = Batch(results)
        if results:
            self._record(results, batch)

    def _record(self, results: list[Result], batch: Batch) -> None:
        runs, capped, units, self._stalled_s = self._runs, [], 0, 0.0
        for result in results:
            run = runs[result.slot]
            run.latest = result
            if result.is_reset:
                run.began = time.monotonic()
                self._tolerance.episode_began(result.slot)
                self.recorder.begin(result.slot, run.journal.seed)
                continue
            gained = len(result.layout.root.items[0].items) if self._counts_agent_steps else 1
            run.steps += 1
            run.units += gained
            units += gained
            if run.steps >= self._step_cap:
                capped.append(result.slot)
        if not self._whole:
            self._quota.own += units
        if capped and not self._settings.max_episode_steps:
            self._warn(
                f"an episode was cut off after {self._step_cap:.0f} steps; set `max_episode_steps` to change that"
            )
        for slot in self.recorder.observe(results, batch, capped, self._mode):
            run = self._end(slot)
            self.durations[run.journal.seed] = time.monotonic() - run.began
            if not run.is_penalised:
                self._tolerance.episode_finished(self._pool.slots[slot].address)
            self._begin(slot, run.retry_s)

    def _end(self, slot: int) -> _Run:
        run = self._runs.pop(slot)
        if self._whole:
            self._quota.own += run.units
        return run

    # Faults

    def _handle(self, fault: Fault, seen: set[str]) -> Result | None:
        """Starts over on a fresh instance. Returns a last step, if crashes are to be penalised."""
        pool, tolerance, slot, error = self._pool, self._tolerance, fault.slot, fault.error
        run, server, link = self._runs[slot], pool.slots[slot].address, pool.slots[slot].link
        is_innocent = type(error) is InstanceLostError
        # The end of a packed process comes once for each instance in it, and its culprit is unknown.
        is_shared = isinstance(error, InstanceLostError) and pool.description.per_process > 1
        is_news = not ((is_innocent or is_shared) and str(error) in seen)
        seen.add(str(error))
        pool.release(slot)
        self.counts["faults"] += is_news
        if not is_innocent and is_news and (run.latest or tolerance.has_worked):
            self._warn(f"{error}{self._save(run, error)}")

        if run.latest is None:
            run.retry_s = tolerance.start_failed(slot, error)
            starting = [other.index for other in pool.slots if other.state in (State.OPENING, State.RESETTING)]
            if tolerance.never_starts(starting) and not self._quota.others_worked_within(5):
                raise error
        elif not is_innocent and is_news:
            run.is_penalised = self._settings.crash_penalty is not None and not is_shared
            instances = len(link.slots) if link else 0
            run.retry_s = tolerance.episode_failed(server, instances, run.steps, is_penalised=run.is_penalised)
            if tolerance.all_are_broken(usable.address for usable in pool.fleet.usable()):
                advice = "" if run.is_penalised else "\nIf the policy's actions cause that, set `crash_penalty`."
                raise type(error)(
                    f"on every server, ten or more episodes in a row have failed. In the last, {error}{advice}"
                )
        if link and not is_innocent:
            link.avoid()
        if run.latest and run.is_penalised:
            return self._penalty(run.latest, error)
        if run.latest:
            self.recorder.lose(slot)
            self.lost_seeds.append(run.journal.seed)
        del self.durations[self._end(slot).journal.seed]
        self._begin(slot, run.retry_s)
        return None

    def _penalty(self, latest: Result, error: RemoteSimError) -> Result:
        penalty, info = self._settings.crash_penalty, {FAULT_KEY: str(error)}
        self.counts["episodes_penalised"] += 1
        if not self._pool.spaces.multi_agent:
            return Result.made_up(latest.slot, (latest.value()[0], penalty, True, False, info))
        actors = of_actors(latest.value())
        rewards, infos = dict.fromkeys(actors, penalty), dict.fromkeys(actors, info)
        return Result.made_up(latest.slot, (actors, rewards, {EVERYONE: True}, {}, infos))

    def _save(self, run: _Run, error: RemoteSimError) -> str:
        self._saved_faults += 1
        if self._saved_faults > _SAVED_FAULTS:
            return ""
        try:
            path = run.journal.save(self._settings.fault_dir, self._settings.init, error, self._allows_infinity)
        except OSError as problem:
            return f"\nThe episode could not be saved: {problem}"
        return f"\nTo repeat it: remote-sim replay {shlex.quote(str(path))} {shlex.quote(self._settings.target)}"

    def _watch_for_stall(self, waited_s: float, *, is_stalled: bool = False) -> None:
        """Counts the time without any running episode, and stops the run once that is too long."""
        pool, error = self._pool, self._tolerance.start_error
        is_starting = not error and any(slot.state in (State.OPENING, State.RESETTING) for slot in pool.slots)
        if not is_stalled and (is_starting or any(run.latest for run in self._runs.values())):
            self._stalled_s = 0.0
            return
        before, self._stalled_s = self._stalled_s, self._stalled_s + waited_s
        is_hopeless = not (self._tolerance.has_worked or pool.fleet.usable())
        limit_s = pool.fleet.connect_timeout_s if is_hopeless else self._settings.server_wait_s
        if self._stalled_s > limit_s:
            self._stalled_s = waited_s
            if is_stalled or not self._quota.others_worked_within(limit_s):
                cause = error or pool.fleet.shortage(len(self._runs))
                raise type(cause)(f"no simulator has run for {limit_s:g} s: {cause}")
        elif before < 10 <= self._stalled_s:
            cause = error or pool.fleet.shortage(len(self._runs))
            self._warn(f"this runner has no simulator, and waits up to {limit_s:g} s for one: {cause}")
