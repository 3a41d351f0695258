"""Fits a config's evaluation: which simulator it runs, and on how many instances."""

from __future__ import annotations

import dataclasses
from collections import UserDict
from typing import Mapping

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils import merge_dicts

from bridge.nested import Nested
from bridge.rllib import compat
from bridge.rllib.autoconfig import explicit_settings
from bridge.rllib.autoconfig.envs import find_env_config, is_remote
from bridge.rllib.autoconfig.table import Choice, Table
from bridge.rllib.plan import ENVS
from bridge.settings import Settings
from sim_protocol.v1 import simulator_pb2 as pb

_CHOSEN = "evaluation_envs"
# What `autoconfigure` installs, which a whole config for evaluation lacks.
_INSTALLED = ("env_runner_cls", "remote_sim", *compat.MODEL_ATTRIBUTES)


def _overrides(config: AlgorithmConfig) -> dict[str, Nested]:
    given = config.evaluation_config
    if given is None or isinstance(given, dict):
        return given or {}
    own = {"num_cpus_per_env_runner": given.num_cpus_per_env_runner}
    if explicit_settings.is_given(given, type(given)(), ENVS):
        own[ENVS] = given.num_envs_per_env_runner
    return own


def undo(config: AlgorithmConfig, chosen: Mapping[str, object]) -> None:
    """Takes back the count that an earlier call chose."""
    if isinstance(config.evaluation_config, dict) and chosen.get(_CHOSEN, 0) == given_envs(config):
        del config.evaluation_config[ENVS]


def inherit_env(config: AlgorithmConfig) -> None:
    """Gives an evaluation with its own `env_config` the training's env by name, before that is replaced by a target."""
    given = config.evaluation_config
    if isinstance(given, AlgorithmConfig):
        if given.env is None and given.env_config:
            given.env = config.env
            given.env_config = merge_dicts(config.env_config, given.env_config)
    elif given and "env_config" in given and not given.get("env"):
        merged = merge_dicts(config.env_config, given["env_config"])
        config.evaluation_config = {**given, "env": config.env, "env_config": merged}


def given_envs(config: AlgorithmConfig) -> int | None:
    """The count of envs that the user gave each evaluation runner."""
    return _overrides(config).get(ENVS)


def cpus_per_runner(config: AlgorithmConfig) -> float:
    """What each evaluation runner asks Ray for."""
    return float(_overrides(config).get("num_cpus_per_env_runner", config.num_cpus_per_env_runner))


def episodes_at_once(config: AlgorithmConfig, settings: Settings, description: pb.Description) -> int:
    """How many episodes an evaluation can run side by side."""
    runners = max(config.evaluation_num_env_runners, 1)
    if config.evaluation_duration == "auto":
        return runners
    if config.evaluation_duration_unit == "episodes":
        return int(config.evaluation_duration)
    longest = settings.max_episode_steps or description.max_episode_steps
    return max(int(config.evaluation_duration // longest), 1) if longest else runners


def fit(config: AlgorithmConfig, envs: Choice | None, table: Table) -> None:
    """Gives the evaluation runners their count of envs, and their own simulator if the user named one."""
    given = config.evaluation_config
    if isinstance(given, AlgorithmConfig):
        if given.env is not None:
            given.env_config, _ = find_env_config(given.env, given.env_config)
        else:
            given.env_config = {**config.env_config, **given.env_config}
        given.env = config.env
        for name in _INSTALLED:
            setattr(given, name, getattr(config, name))
        given.num_envs_per_env_runner = envs.value if envs else given.num_envs_per_env_runner
    else:
        overrides = dict(given or {})
        if other := overrides.pop("env", None):
            own = overrides.get("env_config", {})
            own, _ = find_env_config(other, {**config.env_config, **own} if is_remote(other) else own)
            # RLlib lays these over the training's, so each key that is not meant must be unset.
            # It would merge nested dicts too, but leaves other mappings alone.
            own = {key: UserDict(value) if isinstance(value, dict) else value for key, value in own.items()}
            overrides["env_config"] = {**dict.fromkeys(field.name for field in dataclasses.fields(Settings)), **own}
        if "env_config" in overrides:
            Settings.parse({**config.env_config, **overrides["env_config"]})
        if envs and ENVS not in overrides:
            table.chosen[_CHOSEN] = overrides[ENVS] = envs.value
        config.evaluation_config = overrides or given
    if envs:
        table.rows["evaluation envs for each runner"] = envs
