"""Turns a runner's calls of `sample()` into goals for the sampling loop, and its results into chunks and metrics."""

from __future__ import annotations

import logging
import math
import time
from typing import Callable, NamedTuple

import psutil
from ray.rllib.env.env_runner import EnvRunner

from bridge.pool.pool import Pool
from bridge.rllib import compat
from bridge.rllib.offline.writer import TransitionWriter
from bridge.rllib.plan import ENVS, Style, is_chosen, kpis_of, plan_of, steps_in_round, style_of
from bridge.rllib.recording.base import SEED, Chunk, Mode, Recorder
from bridge.rllib.sampling import goals
from bridge.rllib.sampling.episodes import Ending, Episode
from bridge.rllib.sampling.extras import EpisodeExtras
from bridge.rllib.sampling.failures import FailurePolicy
from bridge.rllib.sampling.faults import FaultHandler
from bridge.rllib.sampling.instance_count import InstanceCount
from bridge.rllib.sampling.loop import SamplingLoop
from bridge.rllib.sampling.metrics import RESULTS_KEY, EpisodeMetrics
from bridge.rllib.sampling.quota import Quota
from bridge.rllib.sampling.returns import ENOUGH_EPISODES
from bridge.rllib.sampling.run_state import DriverState, RunState
from bridge.rllib.sampling.spreading import Spreader
from sim_protocol.resources import granted_cpus

log = logging.getLogger("bridge.autoconfigure")

# A quicker simulator would only take the learner's CPU, to give it older samples.
_WORTH_OVERLAP_S = 0.002
_REPLAY_WINDOW = 1000


class Request(NamedTuple):
    """One call of `sample()`. With neither count, it asks for whole episodes."""

    mode: Mode
    steps: int | None
    episodes: int | None
    is_round: bool  # The caller gave no count, so the config says how much.
    force_reset: bool
    time_allowed_s: float
    driver: DriverState | None


class Sampler:
    """One runner's episodes, from one call to the next."""

    def __init__(
        self,
        runner: EnvRunner,
        pool: Pool,
        state: RunState,
        make_recorder: Callable[[], Recorder],
        writer: TransitionWriter | None,
        *,
        allows_infinity: bool,
    ) -> None:
        config = self._config = runner.config
        self._runner = runner
        self._pool = pool
        self._state = state
        self._make_recorder = make_recorder
        self._runners = config.num_env_runners or 1
        policy = FailurePolicy(len(pool.slots), has_worked=runner.num_env_steps_sampled_lifetime > 0)
        self.metrics = EpisodeMetrics(runner)
        self.loop = SamplingLoop(
            pool,
            FaultHandler(pool, policy, allows_infinity=allows_infinity),
            self._new_episode,
            self.metrics.began,
            EpisodeExtras(kpis_of(config), writer, multi_agent=config.is_multi_agent),
            counts_agent_steps=config.is_multi_agent and config.count_steps_by == "agent_steps",
        )
        self.loop.wanted = config.num_envs_per_env_runner
        self.steps_delivered = 0  # by rounds, since the driver last called
        self._count = None
        if is_chosen(config, ENVS) and not (config.in_evaluation or pool.settings.lockstep):
            cpus = granted_cpus() / self._runners if pool.servers.target.is_owned else None
            self._count = InstanceCount(self.loop.wanted, runner.num_envs, cpus, plan_of(config).get("step_s"))
        self._situation: tuple[object, ...] | None = None
        self._next_round: tuple[goals.Goal, Mode] | None = None
        self._episode_length: float | None = pool.settings.max_episode_steps or pool.description.max_episode_steps
        pool.take_usage()  # What instances did with a head start belongs to no iteration.
        self._clocks = self._read_clocks()
        self._step_s = 0.0

    def abandon(self) -> None:
        """Makes the next call start new episodes."""
        self._situation = None
        self._next_round = None

    def sample(self, request: Request) -> list[Chunk]:
        """Collects what a call asks for, and logs its metrics."""
        began = time.monotonic()
        self.loop.faults.has_driver = request.driver is not None
        self._restart_if_stale(request)
        goal = self._goal(request)
        try:
            self.loop.collect(goal, request.mode, lambda: self._timestep(goal), began + request.time_allowed_s)
        except Exception:
            goal.quota.call_off()
            raise
        chunks = self.loop.recorder.cut(finished_only=goal.is_whole)
        ended = self.loop.ended
        self.loop.ended = []
        lost = sum(episode.ending is Ending.LOST and episode.latest is not None for episode in ended)
        if request.episodes is not None:
            chunks, ended = self._in_start_order(chunks, ended, request.episodes)
        # A turn-based step may join a chunk only later, but the round must not be counted short.
        by_arrival = not goal.is_whole and self._config.count_steps_by == "env_steps"
        self.metrics.add(chunks, goal.quota.own if by_arrival else sum(map(len, chunks)))
        finished = self.metrics.close(ended)
        if type(goal) in (goals.Goal, goals.WholeEpisodes):
            self.metrics.report_in_order(min(self._pool.held, ENOUGH_EPISODES))
        else:
            self.metrics.report_all()
        self._log_health(finished, lost, time.monotonic() - began)

        if isinstance(goal, goals.FreshEpisodes):
            self._episode_length = goal.expected
        if request.is_round:
            self.steps_delivered += goal.quota.own
        is_overlapped = request.is_round and type(goal) is goals.Goal and not self._pool.settings.lockstep
        if is_overlapped and self._step_s > _WORTH_OVERLAP_S:
            self._next_round = goals.Goal(Quota(steps_in_round(self._config))), request.mode
        return chunks

    def sample_meanwhile(self) -> None:
        """Serves the instances that are ready, towards the next round. A learner calls it between its steps."""
        if self._next_round:
            goal, mode = self._next_round
            self.loop.advance(goal, mode, self._timestep(goal))

    def _timestep(self, goal: goals.Goal) -> int:
        return int(self._runner.num_env_steps_sampled_lifetime + goal.quota.own * self._runners)

    def _new_episode(self) -> Episode:
        episode = Episode(self._state.seeds.draw(), self._state.reset_options)
        self.metrics.asked(episode)
        return episode

    def _restart_if_stale(self, request: Request) -> None:
        """Episodes go on across calls, but never into the next evaluation, or past a gap."""
        weights = None if request.episodes is None else compat.weights_number(self._runner)
        situation = (request.mode, request.steps is None, request.episodes is None, weights, self._state.restarts)
        if situation == self._situation and not request.force_reset:
            return
        self._next_round = None
        self._started: list[Episode] = []
        self._held: dict[int, Chunk] = {}  # finished, but after one that is not
        self.metrics.forget()
        self.loop.restart(self._make_recorder(), self._spreader(request))
        self._situation = situation

    def _spreader(self, request: Request) -> Spreader:
        """A batch covers an episode well enough if that is under twice as long as each instance's share of it."""
        config = self._config
        first_step = math.inf
        is_training = request.is_round and request.steps is not None and not config.in_evaluation
        if is_training and self._pool.settings.spread_starts:
            # A replay buffer mixes all that it has, so it needs the spread only until it has filled.
            steps = _REPLAY_WINDOW if style_of(config) is Style.REPLAY else config.total_train_batch_size
            first_step = 2 * steps / (self.loop.wanted * self._runners)
        return Spreader(first_step, self.loop.wanted, self._state.seeds.floor + (self._runner.worker_index or 0))

    def _goal(self, request: Request) -> goals.Goal:
        config = self._config
        is_fresh = request.steps is None and style_of(config) is Style.BATCH
        quota = self._quota(request, may_share=not is_fresh)
        if self._next_round:
            quota.own = self._next_round[0].quota.own
            self._next_round = None
        if request.episodes is not None:
            return goals.EpisodeCount(quota, request.episodes, self._started)
        if request.steps is None:
            return goals.FreshEpisodes(quota, self._episode_length) if is_fresh else goals.WholeEpisodes(quota)
        if config.in_evaluation:
            return goals.EvaluationSteps(quota, self._episode_length or math.inf)
        return goals.Goal(quota)

    def _quota(self, request: Request, *, may_share: bool) -> Quota:
        config = self._config
        driver = request.driver
        counter = driver.counter if driver else None
        if not request.is_round or config.in_evaluation:
            return Quota(math.inf if request.steps is None else math.ceil(request.steps), counter)
        remaining = max(steps_in_round(config) - (driver.steps_delivered if driver else 0), 1)
        is_shared = may_share and style_of(config) is not Style.STREAM and not self._pool.settings.lockstep
        if driver and is_shared and self._runners > 1:
            return Quota(remaining, counter, driver.round_number, self._runners)
        return Quota(math.ceil(remaining / self._runners), counter)

    def _in_start_order(
        self, chunks: list[Chunk], ended: list[Episode], count: int
    ) -> tuple[list[Chunk], list[Episode]]:
        """The episodes to hand over, and those to close. Taking the first to finish would favour short ones."""
        self._held.update({chunk.custom_data[SEED]: chunk for chunk in chunks})
        due: list[Episode] = []
        while self._started and self._started[0].ending and len(due) < count:
            due.append(self._started.pop(0))
        lost = [episode for episode in ended if episode.ending is Ending.LOST]
        for episode in lost:
            self._held.pop(episode.seed, None)
        # An episode has no chunk if no agent ever acted in it.
        return [self._held.pop(episode.seed) for episode in due if episode.seed in self._held], due + lost

    def _read_clocks(self) -> tuple[float, float, float, int, int]:
        return time.monotonic(), psutil.cpu_times().idle, self.loop.wait_s, self.loop.steps, self.loop.passes

    def _log_health(self, finished: int, lost: int, sample_s: float) -> None:
        usage = self._pool.take_usage()
        clocks = self._read_clocks()
        elapsed_s, idle_cpu_s, wait_s, steps, passes = (now - then for now, then in zip(clocks, self._clocks))
        self._clocks = clocks
        self._step_s = usage.busy_s / max(steps, 1)
        counts = self.loop.faults.counts
        sums = {
            "faults": counts.pop("faults", 0),
            "episodes_penalised": counts.pop("episodes_penalised", 0),
            "episodes_lost": lost,
            "episodes_finished": finished,
            "slow_calls": usage.slow_calls,
            "wait_s": wait_s,
            "sample_s": sample_s,
            "simulator_busy_s": usage.busy_s,
            "simulator_cpu_s": usage.cpu_s,
            "simulator_held_s": usage.held_s,
            "simulator_starting_s": usage.starting_s,
            "runner_s": elapsed_s,
        }
        self._runner.metrics.log_dict(sums, key=RESULTS_KEY, reduce="sum")
        for name in ("faults", "episodes_lost"):
            self._runner.metrics.log_value((RESULTS_KEY, f"{name}_lifetime"), sums[name], reduce="lifetime_sum")
        if self._count is None or self._pool.is_packed:  # Packed instances answer in bursts, whatever the load.
            return
        seen = self._count.seen
        seen.seconds += elapsed_s
        seen.steps += int(steps)
        seen.passes += int(passes)
        seen.busy_s += usage.busy_s
        seen.simulator_cpu_s += usage.cpu_s
        seen.starting_s += usage.starting_s
        seen.idle_cpu_s += idle_cpu_s
        if why := self._count.review():
            log.info("going from %d to %d instances: %s", self.loop.wanted, self._count.count, why)
            self.loop.wanted = self._count.count
            self._pool.claim(self._count.count)
