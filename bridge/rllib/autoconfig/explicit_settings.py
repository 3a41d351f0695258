"""Which settings the user chose. A config cannot tell `num_env_runners=2` from PPO's default of 2."""

from __future__ import annotations

import functools
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_NOTED = "_remote_sim_given"


def note_arguments_of(method_name: str) -> None:
    """Makes a config method remember the names of its arguments. It changes nothing else."""
    original = getattr(AlgorithmConfig, method_name)

    @functools.wraps(original)
    def noting(config: Any, *args: Any, **kwargs: Any) -> Any:
        outcome = original(config, *args, **kwargs)
        note(config, *kwargs)
        return outcome

    setattr(AlgorithmConfig, method_name, noting)


def note(config: Any, *names: str) -> None:
    vars(config)[_NOTED] = sorted({*getattr(config, _NOTED, ()), *names})


def is_given(config: Any, defaults: Any, name: str) -> bool:
    return name in getattr(config, _NOTED, ()) or getattr(config, name) != getattr(defaults, name)


note_arguments_of("env_runners")
note_arguments_of("evaluation")
