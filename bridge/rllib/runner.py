"""The RLlib env runner that never waits for a straggler."""

from __future__ import annotations

import contextlib
import functools
import math
import time
import uuid
from typing import Any, NamedTuple

from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from bridge.pool import Pool
from bridge.rllib.plan import (
    FORMAT,
    Style,
    max_seeds_per_call,
    plan_of,
    steps_in_round,
    stored_description,
    style_of,
)
from bridge.rllib.recording.base import LOST, SEED, Mode, Recorder
from bridge.rllib.recording.columns import ColumnRecorder, only_flattens
from bridge.rllib.recording.live import LiveRecorder, MultiAgentRecorder
from bridge.rllib.recording.spaces import PolicySpaces
from bridge.rllib.sampling.failures import FailurePolicy
from bridge.rllib.sampling.loop import SamplingLoop
from bridge.rllib.sampling.metrics import RESULTS_KEY, EpisodeMetrics
from bridge.rllib.sampling.quota import Quota
from bridge.rllib.sampling.seeds import Seeds
from bridge.settings import Settings
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.spaces import Spaces
from sim_protocol.v1 import simulator_pb2 as pb

_SHARE_OF_TIMEOUT = 0.8
_EPISODE_CALLBACKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


class DriverState(NamedTuple):
    """What the driver tells a remote runner with each call. A restarted runner thus misses nothing."""

    round_number: int
    steps_delivered: int  # towards this round's goal, by earlier rounds
    tally: Any
    seed_floor: int
    reset_options: Any
    interruptions: int


class _Runner:
    """Replaces the stepping of a stock runner. Its weights, connectors and checkpoints stay."""

    config: Any
    metrics: Any
    module: Any
    worker_index: Any
    num_env_steps_sampled_lifetime: int

    def __init__(self, *, config: Any, **kwargs: Any) -> None:
        if config.is_multi_agent != isinstance(self, MultiAgentEnvRunner):
            raise ConfigError("this runner does not fit the config's agents; let `autoconfigure` choose it")
        self._settings = Settings.parse(config.env_config)
        self._pool: Pool | None = None
        self._loop: SamplingLoop | None = None
        self._ledger = EpisodeMetrics(self)
        self._held: dict[int, Any] = {}  # finished, but after one that is not
        self._situation: tuple[Any, ...] = ()
        self.briefing: DriverState | None = None
        self.reset_options = self._settings.reset_options
        self.interruptions = 0  # of the driver, which may then have dropped a sample
        self.steps_delivered, self.has_sampled = 0, False
        lane, lanes = kwargs.get("worker_index") or 0, (config.num_env_runners or 0) + 1
        self.seeds = Seeds(config.seed, lane, lanes, is_evaluation=config.in_evaluation)
        super().__init__(config=config, **kwargs)  # type: ignore[call-arg]

    def make_env(self: Any) -> None:
        self.num_envs = self.config.num_envs_per_env_runner
        description = stored_description(self.config, self._settings) or self._connect().description
        self._view = PolicySpaces(Spaces.unpack(description.spaces))
        if self._view.real.multi_agent != self.config.is_multi_agent:
            raise ConfigError("the simulator and the config disagree on being multi-agent; see `config.multi_agent`")
        self.env = self._view.spaces_only_env(self.num_envs)
        if self.worker_index or not self.config.num_env_runners:
            # Claims a share before the others take everything. RLlib would hide an error raised
            # here, so it is left to come again in `sample()`.
            with contextlib.suppress(RemoteSimError):
                if not self._connect().fleet.target.is_owned:
                    self._connect().fleet.connect(1.0)
        context = EnvContext(self.config.env_config, worker_index=self.worker_index, num_workers=self.num_workers)
        make_callback(
            "on_environment_created",
            self._callbacks,
            self.config.callbacks_on_environment_created,
            kwargs={"env_runner": self, "metrics_logger": self.metrics, "env": self.env, "env_context": context},
        )

    def _connect(self) -> Pool:
        if self._pool is None:
            size = self.config.num_envs_per_env_runner
            claim = pb.Claim(client=uuid.uuid4().hex, wanted=size, priority=self.config.in_evaluation)
            self._pool = Pool(self._settings, size, stored_description(self.config, self._settings), claim)
        return self._pool

    @functools.cached_property
    def has_episode_callbacks(self: Any) -> bool:
        return any(
            getattr(self.config, f"callbacks_{name}")
            or any(getattr(type(own), name, None) is not getattr(RLlibCallback, name) for own in self._callbacks)
            for name in _EPISODE_CALLBACKS
        )

    @functools.cached_property
    def has_own_connectors(self: Any) -> bool:
        config = self.config
        return bool(
            (config._env_to_module_connector and not only_flattens(self._env_to_module))
            or config._module_to_env_connector
            or not config.add_default_connectors_to_env_to_module_pipeline
            or not config.add_default_connectors_to_module_to_env_pipeline
        )

    def _make_recorder(self: Any) -> Recorder:
        if self.config.is_multi_agent:
            return MultiAgentRecorder(self, self._view)
        needs_episodes = self.has_episode_callbacks or self.has_own_connectors or not self.episodes_to_numpy
        is_live = needs_episodes or self.module.is_stateful()
        return (LiveRecorder if is_live else ColumnRecorder)(self, self._view)

    def _schedule(self) -> SamplingLoop:
        if self._loop is None:
            config, pool = self.config, self._connect()
            self._loop = SamplingLoop(
                pool,
                self.seeds,
                self._make_recorder,
                FailurePolicy(len(pool.slots), has_worked=self.num_env_steps_sampled_lifetime > 0),
                counts_agent_steps=config.is_multi_agent and config.count_steps_by == "agent_steps",
                # A module of the user's own may take them, as an additive action mask does.
                allows_infinity=config._rl_module_spec is not None,
            )
            self._measured_at = time.monotonic()
        self._loop.options = self.reset_options
        return self._loop

    def brief(self, briefing: DriverState) -> None:
        self.briefing, self.reset_options, self.steps_delivered = briefing, briefing.reset_options, 0
        self.interruptions = briefing.interruptions
        self.seeds.continue_from(briefing.seed_floor, max_seeds_per_call(self.config))

    def sample(
        self, *, num_timesteps: Any = None, num_episodes: Any = None, force_reset: bool = False, **kwargs: Any
    ) -> Any:
        self._is_round, self._force_reset = num_timesteps is None and num_episodes is None, force_reset
        try:
            return super().sample(num_timesteps=num_timesteps, num_episodes=num_episodes, **kwargs)  # type: ignore[misc]
        except BaseException as error:
            self._situation = ("interrupted",)  # Steps may be half handed over, so no episode goes on.
            if self._pool and not isinstance(error, Exception):  # Ctrl-C may have left a reply half read.
                self._pool.start_over()
            raise

    def _sample(
        self: Any,
        *,
        explore: bool,
        num_timesteps: Any = None,
        num_episodes: Any = None,
        random_actions: bool = False,
        **_: Any,
    ) -> list[Any]:
        began, scheduler, mode = time.monotonic(), self._schedule(), Mode(explore, random_actions)
        episodes = math.inf if self._is_round or num_episodes is None else num_episodes
        whole = num_timesteps is None
        self._restart_if_stale(mode, whole, episodes < math.inf)
        quota, runners = self._quota(math.inf if whole else num_timesteps), self.config.num_env_runners or 1

        def timestep() -> int:
            return int(self.num_env_steps_sampled_lifetime + quota.own * runners)

        try:
            scheduler.collect(quota, mode, timestep, began + self._time_allowed(), episodes=episodes, whole=whole)
        except Exception:
            quota.call_off()
            raise
        chunks = scheduler.recorder.cut(finished_only=whole)
        if episodes < math.inf:
            chunks = self._in_start_order(chunks, episodes)
        # A turn-based step may join a chunk only later, but the round must not be counted short.
        by_arrival = not whole and self.config.count_steps_by == "env_steps"
        ended = len(scheduler.durations)
        self._ledger.add(chunks, scheduler.durations, quota.own if by_arrival else sum(map(len, chunks)))
        self._log_health(scheduler, ended - len(scheduler.durations), began)
        if episodes == math.inf:  # What is left had no chunk, as when no agent ever acted.
            scheduler.durations = {seed: None for seed, duration in scheduler.durations.items() if duration is None}
        self.has_sampled = True
        if self._is_round:
            self.steps_delivered += quota.own
        return chunks

    def _restart_if_stale(self: Any, mode: Mode, whole: bool, by_episodes: bool) -> None:
        """Episodes go on across calls, but never into the next evaluation, or past a gap."""
        config = self.config
        resets_for_evaluation = config.in_evaluation and config.evaluation_force_reset_envs_before_iteration
        situation = (mode, whole, by_episodes, self._weights_seq_no if by_episodes else None, self.interruptions)
        is_new_evaluation = self._force_reset or (resets_for_evaluation and not self.worker_index)
        if self._situation and (is_new_evaluation or situation != self._situation):
            self._loop.restart()
            self._ledger.forget()
            self._held.clear()
        self._situation = situation

    def _quota(self, steps: float) -> Quota:
        config, briefing, self.briefing = self.config, self.briefing, None
        tally, runners = briefing and briefing.tally, config.num_env_runners or 1
        if not self._is_round:
            return Quota(math.ceil(steps) if steps < math.inf else steps, tally)
        is_shared = tally and style_of(config) is not Style.STREAM and not self._settings.lockstep
        remaining = max(steps_in_round(config) - (briefing.steps_delivered if briefing else 0), 1)
        if briefing and is_shared:
            return Quota(remaining, tally, briefing.round_number, runners)
        return Quota(math.ceil(remaining / runners), tally)

    def _time_allowed(self) -> float:
        """RLlib drops what arrives after its timeout, but asks again for what is missing."""
        config = self.config
        if not self.worker_index:
            return float(plan_of(config).get("probe_s", math.inf))
        if config.in_evaluation:
            timeout_s = None if config.evaluation_duration == "auto" else config.evaluation_sample_timeout_s
        else:
            timeout_s = config.sample_timeout_s if self._is_round and style_of(config) is not Style.STREAM else None
        return float(timeout_s * _SHARE_OF_TIMEOUT if timeout_s else math.inf)

    def _in_start_order(self: Any, chunks: list[Any], count: int) -> list[Any]:
        """Taking the first to finish would favour short episodes."""
        self._held.update({chunk.custom_data[SEED]: chunk for chunk in chunks if LOST not in chunk.custom_data})
        ordered = []
        for seed, duration in list(self._loop.durations.items())[:count]:
            if duration is None:
                break
            if seed in self._held:
                ordered.append(self._held.pop(seed))
            else:
                del self._loop.durations[seed]
        return ordered

    def _log_health(self: Any, scheduler: SamplingLoop, finished: int, began: float) -> None:
        usage, now = self._pool.take_usage(), time.monotonic()
        self._ledger.forget(scheduler.lost_seeds)
        sums = {
            **dict.fromkeys(("faults", "episodes_penalised", "wait_s"), 0),
            **scheduler.counts,
            "episodes_lost": len(scheduler.lost_seeds),
            "episodes_finished": finished,
            "slow_calls": usage.slow_calls,
            "sample_s": now - began,
            "simulator_busy_s": usage.busy_s,
            "simulator_cpu_s": usage.cpu_s,
            "simulator_held_s": usage.held_s,
            "runner_s": now - self._measured_at,
        }
        self.metrics.log_dict(sums, key=RESULTS_KEY, reduce="sum")
        for name in ("faults", "episodes_lost"):
            self.metrics.log_value((RESULTS_KEY, f"{name}_lifetime"), sums[name], reduce="lifetime_sum")
        scheduler.counts.clear()
        scheduler.lost_seeds.clear()
        self._measured_at = now

    def get_state(self, *args: Any, **kwargs: Any) -> Any:
        own = {
            "format": FORMAT,
            "is_evaluation": self.config.in_evaluation,
            "seed_floor": self.seeds.floor,
            "reset_options": self.reset_options,
            "configured_options": repr(self._settings.reset_options),
        }
        return {**super().get_state(*args, **kwargs), RESULTS_KEY: own}  # type: ignore[misc]

    def set_state(self, state: Any) -> None:
        super().set_state(state)  # type: ignore[misc]
        own = state.get(RESULTS_KEY)
        # RLlib also hands the training runner's state to the evaluation runner.
        if own and own["is_evaluation"] == self.config.in_evaluation:
            self.seeds.continue_from(own["seed_floor"])
            if own["configured_options"] == repr(self._settings.reset_options):
                self.reset_options = own["reset_options"]

    def stop(self) -> None:
        if self._pool:
            self._pool.close()


class RemoteSimEnvRunner(_Runner, SingleAgentEnvRunner):
    """Runs the policy on whichever instances are ready. `autoconfigure` installs it."""


class RemoteSimMultiAgentEnvRunner(_Runner, MultiAgentEnvRunner):
    """The same for multi-agent simulators."""
