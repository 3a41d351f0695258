"""Mistakes in a config that RLlib would report late, or as something else."""

from __future__ import annotations

import dataclasses
from typing import Any, Hashable, Iterable

import gymnasium
from gymnasium.spaces import Box, Dict, Discrete
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.tune.registry import ENV_CREATOR, _global_registry
from ray.tune.search.variant_generator import _has_unresolved_values

from bridge.env import OneInstance, RemoteSimEnv
from bridge.rllib.autoconfig.ignored_settings import ignored_settings
from bridge.rllib.autoconfig.table import log
from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv
from bridge.rllib.recording.multi_agent import check_module_id
from bridge.settings import Settings
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

_ENV_CLASSES = (RemoteSimEnv, RemoteSimMultiAgentEnv)
_SIZED_FROM = ("env_config", "num_env_runners", "num_envs_per_env_runner", "rollout_fragment_length")


def refuse_unsupported(config: AlgorithmConfig) -> None:
    """Refuses what this package's runners cannot do."""
    if not (config.enable_env_runner_and_connector_v2 and config.enable_rl_module_and_learner):
        raise ConfigError("remote-sim needs RLlib's new API stack; remove the call to `config.api_stack`")
    if config.output:
        raise ConfigError("`config.output` needs RLlib's own recording runner; leave out `autoconfigure` to record")
    if config.env_runner_cls and not hasattr(config.env_runner_cls, "brief"):
        raise ConfigError(f"`env_runner_cls` is {config.env_runner_cls.__name__}; it must extend RemoteSimEnvRunner")
    for name in _SIZED_FROM:
        if _has_unresolved_values({name: getattr(config, name)}):
            raise ConfigError(f"`{name}` holds a Tune search space; call `autoconfigure` on each variant instead")


def warn_of_ignored(config: AlgorithmConfig) -> None:
    """Names the settings that were changed in Python, and that will have no effect."""
    defaults = type(config)()
    for name, advice in ignored_settings(config).items():
        if getattr(config, name, None) != getattr(defaults, name, None):
            log.warning("`%s` has no effect in this RLlib; %s", name, advice)


def check_whole(config: AlgorithmConfig) -> None:
    """Raises what RLlib would when it builds the algorithm, as one line."""
    try:
        config.copy(copy_frozen=False).validate()
    except ValueError as error:
        raise ConfigError(str(error).partition("\nTo suppress")[0]) from None


class _WatchedContext(EnvContext):
    """Notes whether an env creator asks which runner or env it is for."""

    asked: str | None = None

    def __getattribute__(self, name: str) -> object:
        if name in ("worker_index", "vector_index", "num_workers"):
            self.asked = name
        return super().__getattribute__(name)


def _creator_of(env: object) -> object:
    is_registered = isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env)
    return _global_registry.get(ENV_CREATOR, env) if is_registered else env


def is_remote(env: object) -> bool:
    """Whether a config's env is one of this package's own, so that its `env_config` holds a target."""
    return env in (*_ENV_CLASSES, "RemoteSim-v0", "bridge:RemoteSim-v0")


def local_name(env: object) -> str | None:
    """The name under which `local://` would find an ordinary env. None if it is remote, or made by a function."""
    creator = _creator_of(env)
    if isinstance(creator, str) and not is_remote(creator):
        return creator
    if isinstance(creator, type) and not issubclass(creator, (OneInstance, gymnasium.Wrapper)):
        if creator.__module__ == "__main__" or "<locals>" in creator.__qualname__:
            raise ConfigError(f"a server cannot import the env {creator.__name__}; move it into a module of its own")
        return f"{creator.__module__}:{creator.__qualname__}"
    return None


def env_config_of(config: AlgorithmConfig) -> dict[str, Any]:
    """The env config of a config's remote env.

    The runner talks to the servers itself, so this refuses code around the env that it would skip.
    """
    if is_remote(config.env):
        return dict(config.env_config)
    creator = _creator_of(config.env)
    if (name := local_name(config.env)) or not callable(creator):
        raise ConfigError(
            f"the env is {config.env!r}, which is not remote. "
            f"Use `config.environment(RemoteSimEnv, env_config={{'target': 'local://{name or '...'}'}})`"
        )
    context = _WatchedContext(config.env_config, worker_index=0)
    env = creator(context)
    env.close()
    _refuse_skipped_code(env)
    if context.asked:
        raise ConfigError(
            f"the env's creator reads `{context.asked}`, but is called only once, since runners share all instances. "
            "Let the simulator read REMOTE_SIM_INSTANCE instead, or draw its variant in reset()"
        )
    settings = env._blocking.settings
    own = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in own.items() if value != getattr(Settings, name)}


def _refuse_skipped_code(env: gymnasium.Env) -> None:
    methods = ("reset", "step", "action_masks")
    advice = "Move that code into the simulator's factory, or into a connector"
    if not isinstance(env, OneInstance) or not any(
        all(getattr(type(env), name) is getattr(kind, name) for name in methods) for kind in _ENV_CLASSES
    ):
        what = "wrapped in" if isinstance(env, gymnasium.Wrapper) else "a"
        raise ConfigError(f"the env is {what} {type(env).__name__}, whose code this runner would skip. {advice}")
    real = env._blocking.pool.spaces
    for name, space in (("observation_space", real.observation), ("action_space", real.action)):
        own = Dict(list(getattr(env, f"{name}s").items())) if real.multi_agent else getattr(env, name)
        if own != space:
            raise ConfigError(f"the env changes its `{name}` to {own}, but this runner would use {space}. {advice}")


def check_modules(config: AlgorithmConfig) -> None:
    """Refuses a module that lacks what its learner calls."""
    spec = config.rl_module_spec
    specs = getattr(spec, "rl_module_specs", None) or dict.fromkeys(config.policies or [DEFAULT_MODULE_ID], spec)
    required = config.learner_class.rl_module_required_apis()
    trained = config.policies_to_train
    for module_id, own in specs.items():
        if trained is not None and not callable(trained) and module_id not in trained:
            continue
        missing = [api for api in required if own.module_class and not issubclass(own.module_class, api)]
        if missing and not callable(trained):
            methods = sorted(name for api in missing for name in api.__abstractmethods__)
            raise ConfigError(
                f"the module {module_id!r} ({own.module_class.__name__}) cannot be trained by this algorithm: it must "
                f"inherit {' and '.join(api.__name__ for api in missing)}, and define {', '.join(methods)}"
            )


def check_action_space(config: AlgorithmConfig, real: Spaces, fitted: gymnasium.Space) -> None:
    """Refuses actions that DQN's or SAC's default module cannot give. `fitted` is the policy's action space."""
    if not isinstance(config, (DQNConfig, SACConfig)):
        return
    is_sac = isinstance(config, SACConfig)
    for key, space in fitted.items() if real.multi_agent else [(None, fitted)]:  # type: ignore[attr-defined]
        if not (isinstance(space, Discrete) or (is_sac and isinstance(space, Box) and space.is_bounded())):
            needs = "SAC needs Discrete or bounded Box" if is_sac else "DQN needs Discrete"
            taken = real.action if key is None else real.action[key]
            raise ConfigError(f"{needs} actions, but the simulator takes {taken}; try PPO")


def check_policy_mapping(config: AlgorithmConfig, agents: Iterable[Hashable]) -> None:
    """Refuses a `policy_mapping_fn` that names a policy which does not exist."""
    known = dict.fromkeys([*config.policies, *getattr(config.rl_module_spec, "rl_module_specs", ())])
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=config.policy_mapping_fn)
    for agent in agents:
        check_module_id(agent, episode.module_for(agent), known)
