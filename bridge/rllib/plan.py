"""What `autoconfigure` leaves in a config for the runners, and so in checkpoints.

It is plain data with a format number. Holding the simulator's description lets a runner be built,
and a policy be loaded, while no simulator runs.
"""

from __future__ import annotations

import base64
import enum
import math
from typing import TypedDict

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.sac import SACConfig

from bridge.kpis import Kpi, parse_kpis
from bridge.rllib.recording.spaces import Fitting
from bridge.settings import Settings
from sim_protocol.errors import ConfigError
from sim_protocol.v1 import simulator_pb2 as pb

FORMAT = 2
ENVS = "num_envs_per_env_runner"


class Plan(TypedDict, total=False):
    """Format 1 has only the keys up to `chosen`. Earlier plans also have `scaling`, which is ignored."""

    format: int
    description: str  # a serialized Description, in base64
    init: str  # the `repr` of the constructor arguments that it was described with
    chosen: dict[str, object]  # the settings that `autoconfigure` made, and makes anew when it is called again
    target: str  # that was described
    fitting: Fitting  # set for the default model
    mask_source: str  # where the simulator gives action masks, if that is known
    step_s: float | None  # as probed
    kpis: list[str]  # as `--kpi` takes them
    most_envs: int  # how far a runner may raise its count of instances


class Style(enum.Enum):
    """How an algorithm asks for samples."""

    BATCH = "rounds that fill one train batch (PPO)"
    STREAM = "calls of a fixed size, without waiting for other runners (APPO, IMPALA)"
    REPLAY = "short rounds that feed a replay buffer (DQN, SAC)"


def style_of(config: AlgorithmConfig) -> Style:
    """The style of a config's algorithm."""
    if isinstance(config, IMPALAConfig):
        return Style.STREAM
    return Style.REPLAY if isinstance(config, (DQNConfig, SACConfig)) else Style.BATCH


def steps_in_round(config: AlgorithmConfig) -> int:
    """What all runners together collect in one round."""
    style = style_of(config)
    if config.rollout_fragment_length == "auto" and style is Style.BATCH:
        return int(config.total_train_batch_size)
    each = config.get_rollout_fragment_length() * config.num_envs_per_env_runner
    if style is Style.STREAM and is_chosen(config, "rollout_fragment_length"):
        # RLlib joins whole calls until they reach the batch, so each brings an equal share of it.
        batch = config.total_train_batch_size
        if config.num_aggregator_actors_per_learner:
            batch = config.train_batch_size_per_learner
        each = math.ceil(batch / math.ceil(batch / each))
    return int(each * (config.num_env_runners or 1))


def is_chosen(config: AlgorithmConfig, name: str) -> bool:
    """Whether a setting still has the value that `autoconfigure` gave it."""
    chosen = plan_of(config).get("chosen", {})
    return name in chosen and chosen[name] == getattr(config, name)


def most_envs(config: AlgorithmConfig) -> int:
    """The most instances that one runner may come to hold."""
    may_grow = is_chosen(config, ENVS) and not config.in_evaluation
    return int(max(config.num_envs_per_env_runner, plan_of(config).get("most_envs", 0) if may_grow else 0))


def max_seeds_per_call(config: AlgorithmConfig) -> int:
    """The most episode seeds that one runner can use in one `sample()`.

    If a runner dies before it reports, the driver skips this many, so that no seed repeats.
    """
    return steps_in_round(config) + 2 * most_envs(config)


def plan_of(config: AlgorithmConfig) -> Plan:
    """A config's plan, which is empty before `autoconfigure`."""
    plan: Plan = getattr(config, "remote_sim", None) or Plan()
    if plan.get("format", FORMAT) > FORMAT:
        raise ConfigError("this config or checkpoint was made by a newer remote-sim; upgrade to open it")
    return plan


def kpis_of(config: AlgorithmConfig) -> list[Kpi]:
    """The figures that a config's runners take from the infos."""
    return parse_kpis(plan_of(config).get("kpis", ()))


def update_plan(config: AlgorithmConfig, changes: Plan) -> None:
    """Gives a config a new plan with those changes."""
    config.remote_sim = {**plan_of(config), **changes, "format": FORMAT}


def store_description(config: AlgorithmConfig, settings: Settings, description: pb.Description) -> None:
    """Keeps a description in the plan, without the load, which is only true for a moment."""
    lasting = pb.Description.FromString(description.SerializeToString())
    lasting.ClearField("load")
    text = base64.b64encode(lasting.SerializeToString()).decode()
    update_plan(config, {"description": text, "init": repr(settings.init), "target": settings.target})


def stored_description(config: AlgorithmConfig, settings: Settings | None = None) -> pb.Description | None:
    """The plan's description. None if `settings` has another target or `init`, since spaces depend on them."""
    plan = plan_of(config)
    if "description" not in plan:
        return None
    if settings and (plan["init"] != repr(settings.init) or plan.get("target", settings.target) != settings.target):
        return None
    return pb.Description.FromString(base64.b64decode(plan["description"]))
