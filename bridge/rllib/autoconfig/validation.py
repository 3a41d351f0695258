"""Mistakes in a config that RLlib would report late, or as something else."""

from __future__ import annotations

import dataclasses
from typing import Any

import gymnasium
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.env_context import EnvContext
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.tune.registry import ENV_CREATOR, _global_registry
from ray.tune.search.variant_generator import _has_unresolved_values

from bridge.env import OneInstance, RemoteSimEnv
from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv
from bridge.rllib.recording.live import check_module_id
from bridge.settings import Settings
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

_ENV_CLASSES = (RemoteSimEnv, RemoteSimMultiAgentEnv)
_SIZED_FROM = ("env_config", "num_env_runners", "num_envs_per_env_runner", "rollout_fragment_length")


def refuse_unsupported(config: Any) -> None:
    if not (config.enable_env_runner_and_connector_v2 and config.enable_rl_module_and_learner):
        raise ConfigError("remote-sim needs RLlib's new API stack; remove the call to `config.api_stack`")
    if config.output:
        raise ConfigError("`config.output` needs RLlib's own recording runner; leave out `autoconfigure` to record")
    if config.env_runner_cls and not hasattr(config.env_runner_cls, "brief"):
        raise ConfigError(f"`env_runner_cls` is {config.env_runner_cls.__name__}; it must extend RemoteSimEnvRunner")
    for name in _SIZED_FROM:
        if _has_unresolved_values({name: getattr(config, name)}):
            raise ConfigError(f"`{name}` holds a Tune search space; call `autoconfigure` on each variant instead")


def env_config_of(config: Any) -> dict[str, Any]:
    """The runner talks to the servers itself, so it must not bypass code that the user put around the env."""
    if config.env in (*_ENV_CLASSES, "RemoteSim-v0", "bridge:RemoteSim-v0"):
        return dict(config.env_config)
    creator = config.env
    if isinstance(creator, str) and _global_registry.contains(ENV_CREATOR, creator):
        creator = _global_registry.get(ENV_CREATOR, creator)
    is_simulator = isinstance(creator, type) and not issubclass(creator, (OneInstance, gymnasium.Wrapper))
    if is_simulator or not callable(creator):
        name = f"{creator.__module__}:{creator.__name__}" if is_simulator else creator or "..."
        raise ConfigError(
            f"the env is {config.env!r}, which is not remote. "
            f"Use `config.environment(RemoteSimEnv, env_config={{'target': 'local://{name}'}})`"
        )
    env = creator(EnvContext(config.env_config, worker_index=0))
    env.close()
    methods = ("reset", "step")
    if not isinstance(env, OneInstance) or not any(
        all(getattr(type(env), name) is getattr(kind, name) for name in methods) for kind in _ENV_CLASSES
    ):
        what = "wrapped in" if isinstance(env, gymnasium.Wrapper) else "a"
        raise ConfigError(
            f"the env is {what} {type(env).__name__}, whose code this runner would skip. "
            "Move that code into the simulator's factory, or into a connector"
        )
    settings = env._exchange.settings
    own = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in own.items() if value != getattr(Settings, name)}


def check_modules(config: Any) -> None:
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


def check_action_space(config: Any, real: Spaces) -> None:
    """For RLlib's default modules, which fail on these with an error about a deprecation."""
    if not isinstance(config, (DQNConfig, SACConfig)):
        return
    name, kinds = ("SAC", (Box, Discrete)) if isinstance(config, SACConfig) else ("DQN", (Discrete,))
    for space in real.action.values() if real.multi_agent else [real.action]:
        if not isinstance(space, kinds):
            wanted = " or ".join(kind.__name__ for kind in kinds)
            raise ConfigError(f"{name} needs {wanted} actions, but the simulator takes {space}; try PPO")


def check_policy_mapping(config: Any, agents: Any) -> None:
    known = dict.fromkeys([*config.policies, *getattr(config.rl_module_spec, "rl_module_specs", ())])
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=config.policy_mapping_fn)
    for agent in agents:
        check_module_id(agent, episode.module_for(agent), known)
