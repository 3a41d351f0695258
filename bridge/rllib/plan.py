"""What `autoconfigure` leaves in a config for the runners, and so in checkpoints.

It is plain data with a format number. Holding the simulator's description lets a runner be built,
and a policy be loaded, while no simulator runs.
"""

from __future__ import annotations

import base64
import enum
from typing import Any

from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig

from bridge.settings import Settings
from sim_protocol.errors import ConfigError
from sim_protocol.v1 import simulator_pb2 as pb

FORMAT = 1


class Style(enum.Enum):
    BATCH = "rounds that fill one train batch (PPO)"
    STREAM = "calls of a fixed size, without waiting for other runners (APPO, IMPALA)"
    REPLAY = "short rounds that feed a replay buffer (DQN, SAC)"


def style_of(config: Any) -> Style:
    if isinstance(config, IMPALAConfig):
        return Style.STREAM
    return Style.REPLAY if isinstance(config, (DQNConfig, SACConfig)) else Style.BATCH


def steps_in_round(config: Any) -> int:
    """What all runners together collect in one round."""
    if config.rollout_fragment_length == "auto" and style_of(config) is Style.BATCH:
        return int(config.total_train_batch_size)
    return int(config.get_rollout_fragment_length() * config.num_envs_per_env_runner * (config.num_env_runners or 1))


def max_seeds_per_call(config: Any) -> int:
    """What a runner can draw in one call, and so take to its grave."""
    return steps_in_round(config) + 2 * int(config.num_envs_per_env_runner)


def plan_of(config: Any) -> dict[str, Any]:
    plan: dict[str, Any] = getattr(config, "remote_sim", None) or {}
    if plan.get("format", FORMAT) > FORMAT:
        raise ConfigError("this config or checkpoint was made by a newer remote-sim; upgrade to open it")
    return plan


def store_description(config: Any, settings: Settings, description: pb.Description) -> None:
    text = base64.b64encode(description.SerializeToString()).decode()
    config.remote_sim = {**plan_of(config), "format": FORMAT, "description": text, "init": repr(settings.init)}


def stored_description(config: Any, settings: Settings | None = None) -> pb.Description | None:
    """None if `settings` has another `init`, since spaces may depend on it."""
    plan = plan_of(config)
    if not plan or (settings and plan["init"] != repr(settings.init)):
        return None
    return pb.Description.FromString(base64.b64decode(plan["description"]))
