"""Changes the scenario while training runs."""

from __future__ import annotations

import copy
from typing import Any

from sim_protocol.errors import ConfigError
from sim_protocol.values.rows import pack_value


def set_reset_options(algorithm: Any, options: dict[str, Any] | None, *, evaluation: bool = False) -> None:
    """Replaces `reset_options` for the episodes that start from now on, in every training runner.

    It also holds for runners that restart later, and is saved in checkpoints. With `evaluation`,
    it sets the evaluation runners' options instead.
    """
    group = algorithm.eval_env_runner_group if evaluation else algorithm.env_runner_group
    if not hasattr(group, "remote_sim"):
        raise ConfigError("this needs an algorithm built from `autoconfigure(config)`, with runners of that kind")
    pack_value(options, "options")  # So that a bad value fails here, not in a runner.
    group.remote_sim.state.reset_options = copy.deepcopy(options)
