"""Mistakes in a config that RLlib would report late, or as something else."""

from __future__ import annotations

from typing import Hashable, Iterable

import gymnasium
from gymnasium.spaces import Box, Discrete
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from bridge.rllib import compat
from bridge.rllib.autoconfig.ignored_settings import ignored_settings
from bridge.rllib.autoconfig.table import log
from bridge.rllib.recording.multi_agent import check_module_id
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

_SIZED_FROM = ("env_config", "num_env_runners", "num_envs_per_env_runner", "rollout_fragment_length")


def refuse_unsupported(config: AlgorithmConfig) -> None:
    """Refuses what this package's runners cannot do."""
    if not (config.enable_env_runner_and_connector_v2 and config.enable_rl_module_and_learner):
        raise ConfigError("remote-sim needs RLlib's new API stack; remove the call to `config.api_stack`")
    if config.env_runner_cls and not hasattr(config.env_runner_cls, "brief"):
        raise ConfigError(f"`env_runner_cls` is {config.env_runner_cls.__name__}; it must extend RemoteSimEnvRunner")
    for name in _SIZED_FROM:
        if compat.is_search_space(getattr(config, name)):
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
            taken = real.action if key is None else real.agents[key].action
            raise ConfigError(f"{needs} actions, but the simulator takes {taken}; try PPO")


def check_policy_mapping(config: AlgorithmConfig, agents: Iterable[Hashable]) -> None:
    """Refuses a `policy_mapping_fn` that names a policy which does not exist."""
    known = dict.fromkeys([*config.policies, *getattr(config.rl_module_spec, "rl_module_specs", ())])
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=config.policy_mapping_fn)
    for agent in agents:
        check_module_id(agent, episode.module_for(agent), known)
