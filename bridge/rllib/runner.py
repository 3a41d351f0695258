"""The RLlib env runners that never wait for a straggler. Checkpoints name these classes."""

from __future__ import annotations

import contextlib
import functools
import math
import uuid
from typing import TYPE_CHECKING

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.callbacks.utils import make_callback
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.typing import StateDict

from bridge.fitting import has_same_shapes
from bridge.head_start import take_started
from bridge.masks import has_choices
from bridge.pool.pool import Pool
from bridge.rllib import compat
from bridge.rllib.compat import is_stock_pipeline
from bridge.rllib.learning.threads import ThreadLimit
from bridge.rllib.offline.output import open_writer
from bridge.rllib.offline.writer import TransitionWriter
from bridge.rllib.plan import Style, max_seeds_per_call, most_envs, plan_of, stored_description, style_of
from bridge.rllib.recording.base import Chunk, Mode, Recorder
from bridge.rllib.recording.columns import ColumnRecorder, only_flattens
from bridge.rllib.recording.live import LiveRecorder
from bridge.rllib.recording.multi_agent import MultiAgentRecorder
from bridge.rllib.recording.spaces import PolicySpaces
from bridge.rllib.sampling.metrics import RESULTS_KEY, Outcome
from bridge.rllib.sampling.run_state import DriverState, RunState
from bridge.rllib.sampling.sampler import Request, Sampler
from bridge.settings import Settings
from bridge.tools.fault_file import FaultFile
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.spaces import Spaces
from sim_protocol.v1 import simulator_pb2 as pb

_SHARE_OF_TIMEOUT = 0.8
_EPISODE_CALLBACKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")

if TYPE_CHECKING:
    from ray.rllib.env.env_runner import EnvRunner as _StockRunner
else:
    _StockRunner = object


class _Runner(_StockRunner):
    """Replaces the stepping of a stock runner. Its weights, connectors and checkpoints stay."""

    def __init__(self, *, config: AlgorithmConfig, worker_index: int | None = None, **kwargs: object) -> None:
        if config.is_multi_agent != isinstance(self, MultiAgentEnvRunner):
            raise ConfigError("this runner does not fit the config's agents; let `autoconfigure` choose it")
        self._settings = Settings.parse(config.env_config)
        self._pool: Pool | None = None
        self._sampler: Sampler | None = None
        self._writer: TransitionWriter | None = None
        self._driver: DriverState | None = None
        self._drivers_options = repr(self._settings.reset_options)
        self.run_state = RunState(config, worker_index or 0)
        self.has_sampled = False
        super().__init__(config=config, worker_index=worker_index, **kwargs)

    def make_env(self) -> None:
        """Takes up the config's `env_config`. After a change of it, episodes start anew on new instances."""
        settings = Settings.parse(self.config.env_config)
        if repr(settings) != repr(self._settings):
            self.stop()
            if repr(settings.reset_options) != repr(self._settings.reset_options):
                self.run_state.reset_options = settings.reset_options
            self._settings = settings
            self._pool = self._sampler = None
        self.num_envs = most_envs(self.config)
        description = stored_description(self.config) or self._connect().description
        self.policy_spaces = PolicySpaces(Spaces.unpack(description.spaces), plan_of(self.config).get("fitting"))
        if self.policy_spaces.real.multi_agent != self.config.is_multi_agent:
            raise ConfigError("the simulator and the config disagree on being multi-agent; see `config.multi_agent`")
        # RLlib's multi-agent runner looks up a sub-env for each slot, and the count of slots in use may grow.
        count = self.num_envs if self.config.is_multi_agent else self.config.num_envs_per_env_runner
        self.env = self.policy_spaces.spaces_only_env(count)
        if self.worker_index or not self.config.num_env_runners:
            # Claims a share before the others take everything. RLlib would hide an error raised
            # here, so it is left to come again in `sample()`.
            with contextlib.suppress(RemoteSimError):
                if not self._connect().servers.target.is_owned:
                    self._connect().servers.connect(1.0)
        context = EnvContext(self.config.env_config, worker_index=self.worker_index, num_workers=self.num_workers)
        make_callback(
            "on_environment_created",
            compat.callbacks_of(self),
            self.config.callbacks_on_environment_created,
            kwargs={"env_runner": self, "metrics_logger": self.metrics, "env": self.env, "env_context": context},
        )

    def _connect(self) -> Pool:
        config = self.config
        if self._pool is None and not config.in_evaluation and (started := take_started(self._settings)):
            started.resize(self.num_envs, config.num_envs_per_env_runner)
            self._pool = started
        if self._pool is None:
            claim = pb.Claim(
                client=uuid.uuid4().hex, wanted=config.num_envs_per_env_runner, priority=config.in_evaluation
            )
            known = stored_description(config, self._settings)
            self._pool = Pool(self._settings, self.num_envs, known, claim, wants_masks="fitting" in plan_of(config))
        return self._pool

    @functools.cached_property
    def has_episode_callbacks(self) -> bool:
        """Whether the user listens to single episodes."""
        return any(
            getattr(self.config, f"callbacks_{name}")
            or any(
                getattr(type(own), name, None) is not getattr(RLlibCallback, name) for own in compat.callbacks_of(self)
            )
            for name in _EPISODE_CALLBACKS
        )

    @functools.cached_property
    def has_own_connectors(self) -> bool:
        """Whether the pipelines do more than RLlib's default ones and flattening, however they came to."""
        is_plain = is_stock_pipeline(compat.env_to_module(self)) or only_flattens(compat.env_to_module(self))
        return not (is_plain and is_stock_pipeline(compat.module_to_env(self)))

    def make_recorder(self) -> Recorder:
        """The quickest recorder that serves this config."""
        kind: type[ColumnRecorder | LiveRecorder] = ColumnRecorder
        needs_episodes = self.has_episode_callbacks or self.has_own_connectors or not self.episodes_to_numpy
        if self.config.is_multi_agent:
            kind = MultiAgentRecorder
        elif needs_episodes or self.module.is_stateful():
            kind = LiveRecorder
        return kind(self, self.policy_spaces, obeys_masks=self.obeys_masks)

    @property
    def obeys_masks(self) -> bool:
        """Whether action masks apply. A module of the user's own must see to them itself."""
        is_default_model = "fitting" in plan_of(self.config)
        return is_default_model and self._settings.action_masks and has_choices(self.policy_spaces.real.action)

    @property
    def allows_infinity(self) -> bool:
        """Whether observations may hold infinities. A module of the user's own may take them, as an additive mask."""
        return "fitting" not in plan_of(self.config) and compat.module_spec(self.config) is not None

    def _start_sampler(self) -> Sampler:
        pool = self._connect()
        expected = self.policy_spaces.real
        if not has_same_shapes(pool.spaces, expected):
            raise ConfigError(
                f"the policy was made for {expected.observation} and {expected.action}, but "
                f"{self._settings.target_name} with this `init` has {pool.spaces.observation} and {pool.spaces.action}"
            )
        ThreadLimit(may_grow=False)
        self._writer = open_writer(self.config, pool.spaces)
        return Sampler(
            self, pool, self.run_state, self.make_recorder, self._writer, allows_infinity=self.allows_infinity
        )

    def brief(self, driver: DriverState) -> None:
        """Takes in what the driver sends with each call."""
        self._driver = driver
        state = self.run_state
        state.restart(driver.restarts)
        if repr(driver.reset_options) != self._drivers_options:  # Or it would undo a change made on this runner.
            self._drivers_options = repr(driver.reset_options)
            state.reset_options = driver.reset_options
        if not state.repeats_episodes:
            state.seeds.continue_from(driver.seed_floor, max_seeds_per_call(self.config))

    def take_report(self) -> tuple[int, list[Outcome]]:
        """The steps that rounds have delivered, and the episodes that were reported, since the last call."""
        if self._sampler is None:
            return 0, []
        report = self._sampler.steps_delivered, list(self._sampler.metrics.outcomes)
        self._sampler.steps_delivered = 0
        self._sampler.metrics.outcomes.clear()
        return report

    def take_fault_files(self) -> list[FaultFile]:
        """The fault files that the driver is to save, since the last call."""
        if self._sampler is None:
            return []
        files = self._sampler.loop.faults.files_for_driver
        self._sampler.loop.faults.files_for_driver = []
        return files

    @property
    def steps_taken(self) -> int:
        """The steps that this runner's simulators have taken. Another thread may read it."""
        return self._sampler.loop.steps if self._sampler else 0

    def sample(
        self,
        *,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        force_reset: bool = False,
        **kwargs: object,
    ) -> list[Chunk]:
        """As RLlib's. With neither count, it collects this runner's part of a round."""
        self._is_round = num_timesteps is None and num_episodes is None
        self._force_reset = force_reset
        try:
            return super().sample(num_timesteps=num_timesteps, num_episodes=num_episodes, **kwargs)
        except BaseException as error:
            self._recover(error)
            raise

    def sample_meanwhile(self) -> None:
        """Serves the instances that are ready, towards the next round. A learner calls it between its steps."""
        try:
            if self._sampler:
                self._sampler.sample_meanwhile()
        except BaseException as error:
            self._recover(error)
            raise

    def _recover(self, error: BaseException) -> None:
        if self._sampler:  # Steps may be half handed over, so no episode goes on.
            self._sampler.abandon()
        if self._pool and not isinstance(error, Exception):  # Ctrl-C may have left a reply half read.
            self._pool.start_over()

    def _sample(
        self,
        *,
        explore: bool,
        num_timesteps: int | None = None,
        num_episodes: int | None = None,
        random_actions: bool = False,
        **_: object,
    ) -> list[Chunk]:
        if self._is_round and num_episodes is not None:  # RLlib asks for an episode from each of its envs.
            num_episodes = self.config.num_envs_per_env_runner if self.config.in_evaluation else None
        request = Request(
            Mode(explore, random_actions),
            num_timesteps,
            num_episodes,
            self._is_round,
            self._force_reset,
            self._time_allowed_s(),
            self._driver,
        )
        self._driver = None
        self._sampler = self._sampler or self._start_sampler()
        chunks = self._sampler.sample(request)
        self.has_sampled = True
        return chunks

    def _time_allowed_s(self) -> float:
        """RLlib drops what arrives after its timeout, but asks again for what is missing."""
        config = self.config
        timeout_s = None
        if self.worker_index and config.in_evaluation:
            asks_again = config.evaluation_duration != "auto" and not config.custom_evaluation_function
            timeout_s = config.evaluation_sample_timeout_s if asks_again else None
        elif self.worker_index and self._is_round and style_of(config) is not Style.STREAM:
            timeout_s = config.sample_timeout_s
        return float(timeout_s * _SHARE_OF_TIMEOUT if timeout_s else math.inf)

    def get_state(self, *args: object, **kwargs: object) -> StateDict:
        """As RLlib's, with the seeds and the scenario."""
        return {**super().get_state(*args, **kwargs), RESULTS_KEY: self.run_state.save()}

    def set_state(self, state: StateDict) -> None:
        """As RLlib's, with the seeds and the scenario."""
        super().set_state(state)
        self.run_state.load(state.get(RESULTS_KEY))

    def stop(self) -> None:
        """Frees the instances, and writes the transitions that are left."""
        try:
            if self._writer:
                self._writer.close()
        finally:
            if self._pool:
                self._pool.close()


class RemoteSimEnvRunner(_Runner, SingleAgentEnvRunner):
    """Runs the policy on whichever instances are ready. `autoconfigure` installs it."""


class RemoteSimMultiAgentEnvRunner(_Runner, MultiAgentEnvRunner):
    """The same for multi-agent simulators."""
