"""`autoconfigure`: looks at the target and the machine, and fills in a config."""

from __future__ import annotations

import contextlib
import logging
import math
from typing import Any

import ray
from ray.rllib.utils import force_list

from bridge import resources
from bridge.env import RemoteSimEnv
from bridge.fleet import Fleet
from bridge.rllib import adapting
from bridge.rllib.autoconfig import explicit_settings as given
from bridge.rllib.autoconfig import probe as probing
from bridge.rllib.autoconfig import replicas as scaling
from bridge.rllib.autoconfig import sizing
from bridge.rllib.autoconfig import validation as checks
from bridge.rllib.autoconfig.sizing import Choice
from bridge.rllib.driver import RemoteSimCallback
from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv
from bridge.rllib.plan import Style, plan_of, steps_in_round, store_description, style_of
from bridge.rllib.recording.spaces import PolicySpaces
from bridge.rllib.runner import RemoteSimEnvRunner, RemoteSimMultiAgentEnvRunner
from bridge.settings import Settings
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces
from sim_protocol.v1 import simulator_pb2 as pb

log = logging.getLogger("bridge.autoconfigure")
log.setLevel(logging.INFO)

# More would only put off learning, since a replay algorithm's update is the costly part.
_REPLAY_INSTANCES = 64
_ENVS, _RUNNERS, _FRAGMENT = "num_envs_per_env_runner", "num_env_runners", "rollout_fragment_length"


def autoconfigure(config: Any, *, probe: bool = True) -> Any:
    """Returns a copy of the config with the runner, env counts, fragment length and timeouts filled in.

    What the user set stays. Without `probe`, no episode is run and typical times are assumed.
    """
    config = config.copy(copy_frozen=False)
    checks.refuse_unsupported(config)
    config.env_config = checks.env_config_of(config)
    settings = Settings.parse(config.env_config)
    with contextlib.ExitStack() as on_error:
        ticket = scaling.begin(settings)
        config.remote_sim = {**plan_of(config), "scaling": ticket}
        on_error.callback(scaling.scale_back, ticket)
        # The claim asks for nothing; it makes servers say who else has one.
        with contextlib.closing(Fleet(settings, pb.Claim(client="autoconfigure"))) as fleet:
            _Configurer(config, settings, fleet).run(probe)
        on_error.pop_all()
    return config


class _Configurer:
    def __init__(self, config: Any, settings: Settings, fleet: Fleet) -> None:
        self._config, self._settings, self._fleet = config, settings, fleet
        self._defaults, self._style = type(config)(), style_of(config)
        self._table: dict[str, Choice] = {}
        self._chosen: dict[str, Any] = {}
        # Choices of an earlier call are made anew, unless the user has changed them since.
        earlier = dict(plan_of(config).get("chosen", {}))
        if earlier.pop("evaluation_envs", None) == self._evaluation_overrides().get(_ENVS, 0):
            del config.evaluation_config[_ENVS]
        for name, value in earlier.items():
            if getattr(config, name) == value:
                setattr(config, name, getattr(self._defaults, name))

    def run(self, probe: bool) -> None:
        config, description = self._config, self._fleet.describe()
        self._adapt(description)
        checks.check_modules(config)
        beats = [link.heartbeat for link in self._fleet.connect() if link.heartbeat]
        has_room = (
            any(beat.load.used < beat.load.capacity for beat in beats)
            or description.load.used < description.load.capacity
        )
        timing = probing.measure(config) if probe and has_room else sizing.ASSUMED
        facts = self._facts(description, beats, timing)
        sizes = sizing.size(facts)
        self._set(_RUNNERS, sizes.runners)
        self._set(_ENVS, sizes.envs)
        self._fit_fragment()
        self._set_evaluation(sizes.evaluation_envs)
        self._set_timeouts(timing)
        config.remote_sim = {**plan_of(config), "chosen": self._chosen}
        self._log_table(timing)
        if scaling.is_kubernetes(self._settings):
            replicas = math.ceil(sizes.total(facts) / max(description.load.capacity, 1))
            scaling.fit_replicas(plan_of(config)["scaling"], self._settings, replicas, len(beats))

    def _is_given(self, name: str) -> bool:
        return given.is_given(self._config, self._defaults, name)

    def _set(self, name: str, choice: Choice) -> None:
        if self._is_given(name) and name not in self._chosen:
            choice = Choice(getattr(self._config, name), "as you set it")
        else:
            setattr(self._config, name, choice.value)
            self._chosen[name] = choice.value
        self._table[name] = choice

    def _adapt(self, description: pb.Description) -> None:
        config, real = self._config, Spaces.unpack(description.spaces)
        stored = pb.Description.FromString(description.SerializeToString())
        stored.ClearField("load")
        store_description(config, self._settings, stored)
        if real.multi_agent:
            if not config.is_multi_agent:
                why = adapting.choose_policies(config, real)
                self._table["policies"] = Choice(len(config.policies), why)
            checks.check_policy_mapping(config, real.observation.spaces)
        elif config.is_multi_agent:
            raise ConfigError(f"the config is multi-agent, but {self._settings.target} is a single-agent simulator")
        config.env = RemoteSimMultiAgentEnv if real.multi_agent else RemoteSimEnv
        config.env_runner_cls = config.env_runner_cls or (
            RemoteSimMultiAgentEnvRunner if real.multi_agent else RemoteSimEnvRunner
        )
        callbacks = [kind for kind in force_list(config.callbacks_class) if kind is not RemoteSimCallback]
        config.callbacks_class = [RemoteSimCallback, *callbacks]

        specs = getattr(config._rl_module_spec, "rl_module_specs", None) or {"": config._rl_module_spec}
        default_class = config.get_default_rl_module_spec().module_class
        if all(
            spec is None or (spec.module_class in (None, default_class) and not spec.catalog_class)
            for spec in specs.values()
        ):
            checks.check_action_space(config, real)
            pipeline = config.build_env_to_module_connector(env=PolicySpaces(real).spaces_only_env(1))
            own = [piece for piece in pipeline.connectors if type(piece).__name__ != "AgentToModuleMapping"]
            # The last pieces before the mapping to modules are RLlib's own, and keep the space as it is.
            observed = own[-3].observation_space if real.multi_agent and len(own) > 2 else pipeline.observation_space
            if adapting.add_flattening(config, observed, real.multi_agent):
                self._table["connector"] = Choice("flatten", "the default model takes only vectors and images")

    def _facts(self, description: pb.Description, beats: list[pb.Heartbeat], timing: sizing.Timing) -> sizing.Facts:
        config, settings, target = self._config, self._settings, self._fleet.target
        cpus = ray.cluster_resources().get("CPU", 1) if ray.is_initialized() else resources.granted_cpus()
        others = max(config.num_learners, 1) + config.evaluation_num_env_runners
        runner_cpus = max(1, int((cpus - others) / (config.num_cpus_per_env_runner or 1)))
        is_evaluated = bool(config.evaluation_interval or config.evaluation_num_env_runners)
        by_episodes = config.evaluation_duration_unit == "episodes" and config.evaluation_duration != "auto"

        chosen_by_user = {
            key: getattr(config, name) for key, name in (("runners", _RUNNERS), ("envs", _ENVS)) if self._is_given(name)
        }
        if _ENVS in self._evaluation_overrides():
            chosen_by_user["evaluation_envs"] = self._evaluation_overrides()[_ENVS]
        steps: int | None = _REPLAY_INSTANCES * sizing.MIN_FRAGMENT
        if self._style is Style.REPLAY:
            runner_cpus = 0  # A round of a few steps is not worth a call to another process.
        else:
            steps = self._batch_size()
            if isinstance(config.rollout_fragment_length, int) and self._is_given(_FRAGMENT):
                steps = steps * sizing.MIN_FRAGMENT // config.rollout_fragment_length

        capacity = memory_room = None
        if target.is_owned:
            each = max(description.process_memory_bytes, 8 << 20) / max(description.per_process, 1)
            memory_room = int(resources.free_memory_bytes() / 2 / each)
        if not target.can_grow:
            capacity = sum(beat.load.capacity - beat.unclaimed for beat in beats)
            if target.is_owned:  # Each runner starts servers of its own.
                capacity *= max(chosen_by_user.get("runners", 1), 1) + config.evaluation_num_env_runners
        elif settings.max_replicas:
            capacity = description.load.capacity * max(settings.max_replicas, len(beats))
        return sizing.Facts(
            timing=timing,
            cpus=cpus,
            runner_cpus=runner_cpus,
            steps_per_update=steps,
            per_process=max(description.per_process, 1),
            capacity=capacity,
            max_instances=settings.max_instances,
            local_memory_room=memory_room,
            evaluation_runners=max(config.evaluation_num_env_runners, 1) if is_evaluated else 0,
            evaluation_episodes=config.evaluation_duration
            if by_episodes
            else 4 * max(config.evaluation_num_env_runners, 1),
            extra_holders=int(bool(config.create_env_on_local_worker)),
            given=chosen_by_user,
        )

    def _batch_size(self) -> int:
        size = self._config._train_batch_size_per_learner or self._config.train_batch_size
        if not isinstance(size, int):
            raise ConfigError(
                "the train batch size holds a Tune search space; call `autoconfigure` on each variant instead"
            )
        return int(self._config.total_train_batch_size)

    def _fit_fragment(self) -> None:
        config, runners = self._config, max(self._config.num_env_runners, 1)
        instances, fragment = runners * config.num_envs_per_env_runner, config.rollout_fragment_length
        if self._style is Style.REPLAY:
            self._set(_FRAGMENT, Choice(fragment, "the algorithm's own"))
            self._keep_update_ratio()
        elif self._style is Style.STREAM:
            # The length is also the v-trace horizon, and `minibatch_size` must be a multiple of it.
            room = max(self._batch_size() // config.num_envs_per_env_runner, sizing.MIN_FRAGMENT)
            fitting = fragment if fragment == "auto" or config.minibatch_size else min(fragment, room)
            self._set(_FRAGMENT, Choice(fitting, "the v-trace horizon; one call fills at most one train batch"))
        elif fragment == "auto":
            self._set(
                _FRAGMENT, Choice("auto", f"about {self._batch_size() // instances} steps; fast instances give more")
            )
        else:
            batch = self._batch_size()
            counts = (
                range(config.num_envs_per_env_runner, 0, -1)
                if _ENVS in self._chosen
                else [config.num_envs_per_env_runner]
            )
            envs = next((n for n in counts if sizing.fits_batch(batch, runners * n * fragment)), None)
            if envs is None:
                nearest = " or ".join([*map(str, sizing.nearest_fragments(batch, instances, fragment)), "'auto'"])
                rounds = max(round(batch / (instances * fragment)), 1)
                raise ConfigError(
                    f"{instances} instances with `{_FRAGMENT}` {fragment} cannot fill a train batch of {batch}. "
                    f"Set `{_FRAGMENT}` to {nearest}, or the batch to {rounds * instances * fragment}"
                )
            if envs < config.num_envs_per_env_runner:
                self._set(_ENVS, Choice(envs, "the most that fit your fragment length and the train batch"))
            self._set(_FRAGMENT, Choice(fragment, ""))

    def _keep_update_ratio(self) -> None:
        """RLlib updates once a round however large it is, so each added instance needs an update too."""
        config = self._config
        if config.num_envs_per_env_runner > 1 and isinstance(
            config._train_batch_size_per_learner or config.train_batch_size, int
        ):
            steps = config.get_rollout_fragment_length() * (config.num_env_runners + 1)
            self._set(
                "training_intensity",
                Choice(config.total_train_batch_size / steps, "as many updates a step as with one env"),
            )

    def _evaluation_overrides(self) -> dict[str, Any]:
        overrides = self._config.evaluation_config
        if overrides is None or isinstance(overrides, dict):
            return overrides or {}
        is_own = given.is_given(overrides, self._defaults, _ENVS)
        return {_ENVS: overrides.num_envs_per_env_runner} if is_own else {}

    def _set_evaluation(self, envs: Choice | None) -> None:
        if envs is None:
            return
        config = self._config
        if config.evaluation_config is None or isinstance(config.evaluation_config, dict):
            if _ENVS not in self._evaluation_overrides():
                self._chosen["evaluation_envs"] = envs.value
            config.evaluation_config = {**self._evaluation_overrides(), _ENVS: envs.value}
        else:
            for name in ("env_runner_cls", "remote_sim", "_env_to_module_connector"):
                setattr(config.evaluation_config, name, getattr(config, name))
            config.evaluation_config.num_envs_per_env_runner = envs.value
        self._table["evaluation envs for each runner"] = envs

    def _set_timeouts(self, timing: sizing.Timing) -> None:
        config = self._config
        steps_each = steps_in_round(config) / config.num_envs_per_env_runner / max(config.num_env_runners, 1)
        timeout = Choice(sizing.sample_timeout_s(timing, steps_each), "runners return before it, so nothing is dropped")
        self._set(
            "sample_timeout_s",
            Choice(None, "lockstep must not depend on the clock") if self._settings.lockstep else timeout,
        )
        if config.evaluation_num_env_runners:
            self._set(
                "evaluation_sample_timeout_s", Choice(max(sizing.sample_timeout_s(timing, 1000), 120.0), timeout.why)
            )
        # An iteration then waits for a restarted runner, instead of returning with nothing learned.
        config.min_sample_timesteps_per_iteration = config.min_sample_timesteps_per_iteration or 1
        if not self._is_given("delay_between_env_runner_restarts_s"):
            config.delay_between_env_runner_restarts_s = 1.0

    def _log_table(self, timing: sizing.Timing) -> None:
        width = max(map(len, self._table))
        rows = [f"  {name:<{width}}  {_show(value):>7}  {why}" for name, (value, why) in self._table.items()]
        seen = f"a step takes {timing.wait_s * 1000:.3g} ms" if timing.is_measured else "not probed"
        if not log.hasHandlers():  # Python would otherwise show only warnings.
            log.addHandler(logging.StreamHandler())
        log.info("remote-sim settings for %s (%s):\n%s", self._settings.target, seen, "\n".join(rows))


def _show(value: Any) -> str:
    return f"{value:g}" if isinstance(value, float) and math.isfinite(value) else str(value)
