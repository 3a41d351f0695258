"""Changes the scenario while training runs."""

from __future__ import annotations

import copy

from ray.rllib.algorithms.algorithm import Algorithm

from sim_protocol.errors import ConfigError
from sim_protocol.values.rows import pack_value


def set_reset_options(algorithm: Algorithm, options: dict[str, object] | None, *, evaluation: bool = False) -> None:
    """Replaces `reset_options` for the episodes that start from now on, in every training runner.

    It also holds for runners that restart later, and is saved in checkpoints.

    Args:
        algorithm: built from a config that went through `autoconfigure` or came from `recommended_config`.
        options: what the simulator's `reset` is to be given.
        evaluation: whether to set the evaluation runners' options instead.

    Raises:
        ConfigError: if the algorithm has no such runners.
        InvalidValueError: if the options cannot be sent to a server.
    """
    group = algorithm.eval_env_runner_group if evaluation else algorithm.env_runner_group
    if not hasattr(group, "remote_sim"):
        raise ConfigError("this needs an algorithm built from `autoconfigure(config)`, with runners of that kind")
    pack_value(options, "options")  # So that a bad value fails here, not in a runner.
    group.remote_sim.state.reset_options = copy.deepcopy(options)
