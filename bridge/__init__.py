"""Gymnasium and RLlib envs for simulators that run somewhere else."""

from __future__ import annotations

from typing import TYPE_CHECKING

import gymnasium
import wrapt

from bridge.env import RemoteSimEnv
from bridge.extras import import_with_extra
from bridge.vector_env import RemoteSimVectorEnv
from sim_protocol.errors import (
    CapacityError,
    ConfigError,
    DivergenceError,
    InstanceLostError,
    InvalidValueError,
    NoServerError,
    ProtocolError,
    RemoteSimError,
    SimulatorCrashError,
    SimulatorError,
    SimulatorStartError,
    SimulatorTimeoutError,
)

if TYPE_CHECKING:
    from bridge.rllib.autoconfig.configure import autoconfigure as autoconfigure
    from bridge.rllib.autoconfig.configure import recommended_config as recommended_config
    from bridge.rllib.checkpoints import restore as restore
    from bridge.rllib.curriculum import set_reset_options as set_reset_options
    from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv as RemoteSimMultiAgentEnv
    from bridge.rllib.policy import load_policy as load_policy
    from bridge.rllib.runner import RemoteSimEnvRunner as RemoteSimEnvRunner

__all__ = [
    "CapacityError",
    "ConfigError",
    "DivergenceError",
    "InstanceLostError",
    "InvalidValueError",
    "NoServerError",
    "ProtocolError",
    "RemoteSimEnv",
    "RemoteSimError",
    "RemoteSimVectorEnv",
    "SimulatorCrashError",
    "SimulatorError",
    "SimulatorStartError",
    "SimulatorTimeoutError",
]

# These import Ray, so they load on first use.
_RLLIB_MODULES = {
    "RemoteSimEnvRunner": "runner",
    "RemoteSimMultiAgentEnv": "multi_agent_env",
    "autoconfigure": "autoconfig.configure",
    "load_policy": "policy",
    "recommended_config": "autoconfig.configure",
    "restore": "checkpoints",
    "set_reset_options": "curriculum",
}


def __getattr__(name: str) -> object:
    if name not in _RLLIB_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_with_extra(f"bridge.rllib.{_RLLIB_MODULES[name]}", "rllib"), name)


# Whether RLlib is loaded before or after this package, its configs then note what the user sets.
wrapt.register_post_import_hook(
    "bridge.rllib.autoconfig.explicit_settings:install", "ray.rllib.algorithms.algorithm_config"
)
gymnasium.register("RemoteSim-v0", "bridge:RemoteSimEnv", vector_entry_point="bridge:RemoteSimVectorEnv")
