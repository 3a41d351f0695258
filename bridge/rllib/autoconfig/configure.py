"""`autoconfigure` and `recommended_config`: they look at the target and the machine, and fill in a config."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from typing import Mapping

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.env import RemoteSimEnv
from bridge.rllib.autoconfig import (
    defaults,
    envs,
    evaluation,
    explicit_settings,
    model,
    replicas,
    rounds,
    sizing,
    validation,
)
from bridge.rllib.autoconfig.fleet_size import memory_room
from bridge.rllib.autoconfig.probe import time_policy
from bridge.rllib.autoconfig.table import Table, log
from bridge.rllib.autoconfig.ticket import attach_ticket
from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv
from bridge.rllib.offline.output import check_output
from bridge.rllib.plan import ENVS, Style, plan_of, store_description, stored_description, style_of, update_plan
from bridge.rllib.runner import RemoteSimEnvRunner, RemoteSimMultiAgentEnvRunner
from bridge.rllib.sampling.instance_count import Timing
from bridge.settings import Settings
from bridge.survey import Survey, survey_target
from sim_protocol import resources
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

_RUNNERS = "num_env_runners"
_RUNNER_RESOURCES = ("num_cpus_per_env_runner", "num_gpus_per_env_runner", "custom_resources_per_env_runner")


def autoconfigure(config: AlgorithmConfig, *, probe: bool = True) -> AlgorithmConfig:
    """Returns a copy of the config with the runner, env counts, fragment length and timeouts filled in.

    What the user set stays, and so do all settings of learning.

    Args:
        config: a config for PPO, APPO, IMPALA, DQN or SAC, whose env is a `RemoteSimEnv`. An ordinary env
            class, creator or id is hosted in workers on this machine.
        probe: whether to time a few steps first. Without that, no episode is run.

    Returns:
        The copy, which can be built, or be a Tune `param_space`.

    Raises:
        RemoteSimError: if the config cannot work, or the simulator cannot be reached or started.
    """
    return configure(config, probe=probe, recommends=False)


def recommended_config(
    env_config: Mapping[str, object] | str, algo: str = "PPO", *, probe: bool = True
) -> AlgorithmConfig:
    """Returns the config that `remote-sim train` uses: sized as by `autoconfigure`, with settings that learn.

    Args:
        env_config: the env config, or just its target.
        algo: "PPO", "APPO", "IMPALA", "DQN" or "SAC".
        probe: whether to time a few steps first.

    Raises:
        RemoteSimError: as `autoconfigure` does.
    """
    given = {"target": env_config} if isinstance(env_config, str) else dict(env_config)
    return configure(defaults.blank_config(algo, given), probe=probe, recommends=True)


def configure(
    config: AlgorithmConfig, *, probe: bool, recommends: bool, survey: Survey | None = None
) -> AlgorithmConfig:
    """Does the work of both. A `survey` of the config's target may have been made beforehand."""
    if not explicit_settings.is_watched(config):
        log.warning(
            "this config was made before `bridge` was imported, so a count that equals RLlib's default, such as "
            "num_env_runners=2, cannot be told from one that was never set. To keep it, import `bridge` first"
        )
    config = config.copy(copy_frozen=False)
    validation.refuse_unsupported(config)
    check_output(config)
    env_config, is_hosted = envs.find_env_config(config.env, config.env_config)
    if is_hosted:
        evaluation.inherit_env(config)
    config.env = RemoteSimEnv  # At once, since RLlib builds an env that is named by its id, to see what it is.
    config.env_config = env_config
    validation.warn_of_ignored(config)
    settings = Settings.parse(config.env_config)
    with contextlib.ExitStack() as on_error:
        ticket = replicas.begin(settings)
        attach_ticket(config, ticket)
        on_error.callback(replicas.scale_back, ticket)
        _Configurer(config, settings, survey or survey_target(settings, probe=probe)).run(recommends, ticket)
        on_error.pop_all()
    return config


class _Configurer:
    """One pass over a config: it fits the model, and then chooses the counts and the timeouts."""

    def __init__(self, config: AlgorithmConfig, settings: Settings, survey: Survey) -> None:
        self._config = config
        self._settings = settings
        self._survey = survey
        self._real = Spaces.unpack(survey.description.spaces)
        self._table = Table(config)
        earlier = plan_of(config).get("chosen", {})
        self._table.undo(earlier)
        evaluation.undo(config, earlier)

    def run(self, recommends: bool, ticket: str) -> None:
        """Fills in the config. `ticket` is for scaling the target's Deployment."""
        config = self._config
        table = self._table
        survey = self._survey
        self._install(recommends)
        if recommends:
            defaults.choose_model(config, self._real, table)
        validation.check_modules(config)
        timing = self._timing()
        for_learner = []
        if recommends:
            most = defaults.most_instances(config, self._real, survey, timing, self._settings)
            instances = sizing.size(dataclasses.replace(self._facts(timing), most_for_learner=most)).training()
            defaults.choose_learning(config, self._real, instances, timing, table)
            if style_of(config) is Style.REPLAY:  # Its batch does not bound the count.
                for_learner.append(most)
        for_learner.append(rounds.most_instances(config, table))
        facts = dataclasses.replace(self._facts(timing), most_for_learner=min(for_learner))
        sizes = sizing.size(facts)
        table.choose(_RUNNERS, sizes.runners)
        table.choose(ENVS, sizes.envs)
        rounds.fit_fragment(config, table)
        rounds.fit_timeouts(config, table, timing, lockstep=self._settings.lockstep)
        evaluation.fit(config, sizes.evaluation_envs, table)
        update_plan(
            config,
            {
                "chosen": table.chosen,
                "step_s": timing.wait_s if timing else None,
                "most_envs": 0 if self._settings.lockstep else sizes.most_envs,
            },
        )
        if recommends:
            validation.check_whole(config)
        seen = f"a step takes {survey.times.wait_s * 1000:.3g} ms" if survey.times else "no step was timed"
        table.log(f"remote-sim settings for {self._settings.target_name} ({seen})")
        if replicas.is_kubernetes(self._settings):
            pods = math.ceil(sizes.total(facts) / max(survey.description.load.capacity, 1))
            replicas.fit_replicas(ticket, self._settings, pods, len(survey.heartbeats))

    def _install(self, recommends: bool) -> None:
        """Puts in the env, the runner, the callback, and what the model needs."""
        config = self._config
        real = self._real
        table = self._table
        earlier = stored_description(config)
        store_description(config, self._settings, self._survey.description)
        if real.multi_agent:
            model.choose_policies(config, real, table)
        elif config.is_multi_agent:
            raise ConfigError(
                f"the config is multi-agent, but {self._settings.target_name} is a single-agent simulator"
            )
        config.env = RemoteSimMultiAgentEnv if real.multi_agent else RemoteSimEnv
        config.env_runner_cls = config.env_runner_cls or (
            RemoteSimMultiAgentEnvRunner if real.multi_agent else RemoteSimEnvRunner
        )
        explicit_settings.keep_own_callback(config)
        if not model.has_default_model(config):
            config.remote_sim.pop("fitting", None)
        # A run of format 1 has weights for RLlib's own model, and keeps that.
        elif earlier is None or "fitting" in plan_of(config) or Spaces.unpack(earlier.spaces).pack() != real.pack():
            model.fit_model(config, real, table, is_recommended=recommends)
        model.note_masks(config, real, self._survey, self._settings, table)
        model.fit_lookback(config, real, table)

    def _timing(self) -> Timing | None:
        times = self._survey.times
        result = self._survey.first_result
        if result is None:
            return None
        pass_s, row_s = time_policy(self._config, result)
        # A run that is to repeat must not get its count of instances from a clock.
        if times is None or self._settings.lockstep:
            return None
        return Timing(times.wait_s, times.cpu_s, row_s + sizing.TRANSPORT_S, pass_s)

    def _facts(self, timing: Timing | None) -> sizing.Facts:
        config = self._config
        table = self._table
        description = self._survey.description
        cpus = ray.cluster_resources().get("CPU", 1) if ray.is_initialized() else resources.granted_cpus()
        given = {
            key: getattr(config, name) for key, name in (("runners", _RUNNERS), ("envs", ENVS)) if table.is_given(name)
        }
        if (evaluation_envs := evaluation.given_envs(config)) is not None:
            given["evaluation_envs"] = evaluation_envs
        is_evaluated = bool(config.evaluation_interval or config.evaluation_num_env_runners)
        # APPO and IMPALA exist to sample while the driver prepares batches.
        prefers_remote = style_of(config) is Style.STREAM and config.num_learners > 0
        return sizing.Facts(
            timing=timing,
            cpus=cpus,
            runner_room=_runner_room(config, cpus),
            prefers_remote=prefers_remote or any(map(table.is_given, _RUNNER_RESOURCES)),
            per_process=max(description.per_process, 1),
            capacity=self._capacity(given.get("runners", 1)),
            max_instances=self._settings.max_instances,
            local_memory_room=memory_room(self._survey) if self._survey.is_owned else None,
            evaluation_runners=max(config.evaluation_num_env_runners, 1) if is_evaluated else 0,
            evaluation_episodes=evaluation.episodes_at_once(config, self._settings, description),
            extra_holders=int(bool(config.create_env_on_local_worker)),
            given=given,
        )

    def _capacity(self, runners: int) -> int | None:
        survey = self._survey
        max_replicas = self._settings.max_replicas
        if survey.can_grow:
            pods = max(max_replicas, len(survey.heartbeats)) if max_replicas else None
            return pods and survey.description.load.capacity * pods
        capacity = sum(beat.load.capacity - beat.unclaimed for beat in survey.heartbeats)
        if survey.is_owned:  # Each runner starts servers of its own.
            capacity *= max(runners, 1) + self._config.evaluation_num_env_runners
        return capacity


def _runner_room(config: AlgorithmConfig, cpus: float) -> int:
    """How many remote runners fit beside everything else that the algorithm asks Ray, or Tune, for."""
    if style_of(config) is Style.REPLAY:
        return 0  # A round of a few steps is not worth a call to another process.
    each_learner = config.num_cpus_per_learner
    if each_learner == "auto":
        each_learner = 0 if config.num_gpus_per_learner else 1
    driver = max(config.num_cpus_for_main_process, 0 if config.num_learners else each_learner)
    aggregators = config.num_aggregator_actors_per_learner * max(config.num_learners, 1)
    evaluators = config.evaluation_num_env_runners * evaluation.cpus_per_runner(config)
    left = cpus - driver - config.num_learners * each_learner - aggregators - evaluators
    return max(int(left / (config.num_cpus_per_env_runner or 1)), int(config.num_cpus_per_env_runner == 0), 0)
