"""Runs a fixed list of episodes on a pool, and starts the next as soon as any instance is free."""

from __future__ import annotations

import dataclasses
import enum
import math
import time
from collections import defaultdict, deque
from typing import TYPE_CHECKING, Hashable, Iterable, Iterator, Mapping, NamedTuple, Sequence

import numpy as np

from bridge.batching.batch import Batch
from bridge.batching.finite import find_non_finite
from bridge.kpis import EpisodeKpis, Kpi
from bridge.nested import Info, Nested
from bridge.policies.actor import Actor
from bridge.pool.events import Cause, Fault, Result
from bridge.pool.pool import Pool
from bridge.pool.state import State
from bridge.rllib.offline.transitions import EpisodeTransitions
from bridge.rllib.sampling.failures import FailurePolicy
from sim_protocol.errors import (
    ConfigError,
    InvalidValueError,
    NoServerError,
    RemoteSimError,
    SimulatorStartError,
)

if TYPE_CHECKING:
    from bridge.rllib.offline.writer import TransitionWriter

_POLL_S = 0.1
# For an episode whose instance is lost with its server, or with a process that it shares.
_ATTEMPTS = 3
_STARTING = (State.OPENING, State.RESETTING)


class Job(NamedTuple):
    """An episode that is to be run: a policy's name, a scenario's name and a seed."""

    policy: str
    scenario: str
    seed: int


class Status(enum.Enum):
    """How an episode ended."""

    FINISHED = "finished"
    CUT_OFF = "cut off"
    LOST = "lost"


@dataclasses.dataclass
class Outcome:
    """What came of a job. For a lost episode, the figures cover only the steps before the fault."""

    job: Job
    status: Status = Status.FINISHED
    total: float = 0.0
    length: int = 0
    agent_returns: dict[Hashable, float] = dataclasses.field(default_factory=dict)
    kpis: dict[str, float] = dataclasses.field(default_factory=dict)
    last_info: Info | None = None
    error: str = ""
    episode_id: str = ""  # in the recording


@dataclasses.dataclass
class _Running:
    """A job that has a slot."""

    outcome: Outcome
    kpis: EpisodeKpis
    has_begun: bool = False
    gone: set[Hashable] = dataclasses.field(default_factory=set)
    transitions: EpisodeTransitions | None = None


class EpisodeRunner:
    """Runs jobs.

    Args:
        pool: whose slots all run episodes.
        actors: by name.
        scenarios: the reset options for each name.
        kpis: what to take from the infos.
        max_steps: after which an episode is cut off.
        writers: for each policy whose transitions are recorded.

    Attributes:
        steps: how many have been taken.
        repeated: how many episodes were started again, because their instances were taken away.

    Raises:
        ConfigError: if an actor does not fit the simulator.
    """

    def __init__(
        self,
        pool: Pool,
        actors: Mapping[str, Actor],
        scenarios: Mapping[str, Nested],
        kpis: Sequence[Kpi] = (),
        max_steps: float = math.inf,
        writers: Mapping[str, TransitionWriter] | None = None,
    ) -> None:
        self._pool = pool
        self._agents: set[Hashable] = set(pool.spaces.agents)
        self._actors = actors
        self._scenarios = scenarios
        self._kpis = kpis
        self._max_steps = max_steps
        self._writers = writers or {}
        self._failures = FailurePolicy(len(pool.slots), has_worked=False)
        self._waiting: deque[Job] = deque()
        self._running: dict[int, _Running] = {}  # by slot
        self._ended: list[Outcome] = []
        self._losses: dict[Job, int] = defaultdict(int)
        self.steps = 0
        self.repeated = 0
        for name, actor in actors.items():
            try:
                actor.prepare(pool.spaces, len(pool.slots))
            except ConfigError as error:
                raise ConfigError(f"{name}: {error}") from None

    def run(self, jobs: Iterable[Job]) -> Iterator[Outcome]:
        """Gives one outcome for each job, in the order in which they end.

        Raises:
            RemoteSimError: if no simulator can be started, or an actor fails.
        """
        self._waiting += jobs
        for slot in self._pool.slots:
            self._start_next(slot.index)
        working_at = time.monotonic()
        while self._running:
            events = self._pool.poll(_POLL_S)
            for event in events:
                if isinstance(event, Fault):
                    self._fail(event)
            results = [event for event in events if isinstance(event, Result)]
            going_on = self._observe(results)
            yield from self._hand_over()
            self._act(going_on)
            self._refill()
            if results or self._is_working():
                working_at = time.monotonic()
            self._check_stall(time.monotonic() - working_at)

    def _hand_over(self) -> Iterator[Outcome]:
        while self._ended:
            yield self._ended.pop(0)

    # Starting episodes

    def _start_next(self, slot: int, delay_s: float = 0.0) -> None:
        if not self._waiting:
            return
        job = self._waiting.popleft()
        self._running[slot] = _Running(Outcome(job), EpisodeKpis(self._kpis, multi_agent=self._pool.spaces.multi_agent))
        self._pool.reset(slot, job.seed, self._scenarios[job.scenario], delay_s)

    def _refill(self) -> None:
        """Gives idle instances the jobs that are left, also those of slots that cannot get an instance."""
        slots = self._pool.slots
        if len(self._running) == len(slots):
            return
        for slot in slots:
            if slot.index in self._running:
                continue
            if not self._waiting and slot.state is State.IDLE:
                self._take_back_job()
            self._start_next(slot.index)

    def _take_back_job(self) -> None:
        for index, running in self._running.items():
            if not running.has_begun and self._pool.slots[index].state is State.EMPTY:
                self._pool.release(index)
                self._waiting.append(self._running.pop(index).outcome.job)
                return

    def _is_working(self) -> bool:
        if any(running.has_begun for running in self._running.values()):
            return True
        return not self._failures.start_error and any(slot.state in _STARTING for slot in self._pool.slots)

    def _check_stall(self, stalled_s: float) -> None:
        if stalled_s > self._pool.settings.server_wait_s:
            cause = self._failures.start_error or self._pool.servers.shortage(len(self._running))
            raise type(cause)(f"no simulator has run for {self._pool.settings.server_wait_s:g} s: {cause}")

    # One pass

    def _observe(self, results: list[Result]) -> list[Result]:
        """Takes in results, and returns those whose episodes go on."""
        results = [result for result in results if result.slot in self._running]
        bad = find_non_finite(Batch(results), allow_infinite_observations=True)
        going_on = []
        for position, result in enumerate(results):
            if position in bad:
                self._fail(Fault(result.slot, InvalidValueError(bad[position])))
            elif result.is_reset:
                self._begin(result)
                going_on.append(result)
            elif self._add_step(result):
                going_on.append(result)
        return going_on

    def _begin(self, result: Result) -> None:
        running = self._running[result.slot]
        job = running.outcome.job
        running.has_begun = True
        self._failures.episode_began(result.slot)
        self._actors[job.policy].begin(result.slot, job.seed)
        if job.policy in self._writers:
            running.transitions = self._writers[job.policy].begin(job.seed, result.value())
            running.outcome.episode_id = running.transitions.id

    def _add_step(self, result: Result) -> bool:
        """Returns whether the episode goes on."""
        running = self._running[result.slot]
        outcome = running.outcome
        spaces = self._pool.spaces
        value = result.value()
        _, reward, terminated, truncated, info = value
        is_over = spaces.ends_episode(value)
        if spaces.multi_agent:
            for agent in self._agents.intersection(reward) - running.gone:
                gained = np.asarray(reward[agent]).item()
                outcome.agent_returns[agent] = outcome.agent_returns.get(agent, 0.0) + gained
                outcome.total += gained
            running.gone.update(agent for flags in (terminated, truncated) for agent in flags if flags[agent])
            is_over = is_over or running.gone.issuperset(self._agents)
        else:
            outcome.total += np.asarray(reward).item()
        self.steps += 1
        outcome.length += 1
        running.kpis.add(info)
        is_cut_off = not is_over and outcome.length >= self._max_steps
        if running.transitions:
            running.transitions.stepped(value, is_cut_off=is_cut_off)
        if not (is_over or is_cut_off):
            return True
        outcome.status = Status.CUT_OFF if is_cut_off else Status.FINISHED
        outcome.kpis = running.kpis.values()
        outcome.last_info = info
        self._ended.append(self._end(result.slot))
        self._start_next(result.slot)
        return False

    def _end(self, slot: int) -> Outcome:
        running = self._running.pop(slot)
        if running.transitions:
            running.transitions.end()
        return running.outcome

    def _act(self, results: list[Result]) -> None:
        by_policy = defaultdict(list)
        for result in results:
            by_policy[self._running[result.slot].outcome.job.policy].append(result)
        for name, own in by_policy.items():
            try:
                for slots, rows in self._actors[name].act(own):
                    self._pool.step(slots, rows)
                    for slot, action in zip(slots, rows.values() if name in self._writers else ()):
                        if transitions := self._running[slot].transitions:
                            transitions.acted(action)
            except RemoteSimError as error:
                raise type(error)(f"{name}: {error}") from None
            self._pool.flush()

    # Faults

    def _fail(self, fault: Fault) -> None:
        slot = fault.slot
        error = fault.error
        if slot not in self._running:
            return
        self._pool.release(slot)
        outcome = self._end(slot)
        delay_s = 0.0
        if isinstance(error, (SimulatorStartError, NoServerError)):
            self._waiting.appendleft(outcome.job)
            delay_s = self._failures.start_failed(slot, error)
            if self._failures.never_starts(own.index for own in self._pool.slots if own.state in _STARTING):
                raise error
        elif fault.cause is not Cause.OWN and self._losses[outcome.job] + 1 < _ATTEMPTS:
            self._losses[outcome.job] += 1
            self.repeated += 1
            self._waiting.appendleft(outcome.job)
        else:
            outcome.status = Status.LOST
            outcome.error = str(error)
            self._ended.append(outcome)
        self._start_next(slot, delay_s)
