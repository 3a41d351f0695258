"""Which settings the user chose. A config cannot tell `num_env_runners=2` from PPO's default of 2.

So importing `bridge` makes RLlib's config methods note the names of their arguments, as soon as RLlib
is loaded. This module imports nothing of RLlib, since it runs in the middle of that.
"""

from __future__ import annotations

import functools
from types import ModuleType
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

_NOTED = "_remote_sim_given"
_IS_WATCHED = "_remote_sim_watched"
_NOTING_METHODS = ("env_runners", "evaluation", "fault_tolerance")


def install(module: ModuleType) -> None:
    """Wraps the methods of `AlgorithmConfig`, given its module. They do all that they did before."""
    kind = module.AlgorithmConfig
    for name in _NOTING_METHODS:
        _after(kind, name, lambda config, arguments: note(config, *arguments))
    _after(kind, "__init__", lambda config, _: object.__setattr__(config, _IS_WATCHED, True))
    _after(kind, "callbacks", lambda config, _: keep_own_callback(config) if hasattr(config, "remote_sim") else None)


def _after(kind: type, name: str, then: Callable[[AlgorithmConfig, dict[str, object]], None]) -> None:
    original = getattr(kind, name)

    @functools.wraps(original)
    def wrapped(config: AlgorithmConfig, *args: object, **kwargs: object) -> object:
        outcome = original(config, *args, **kwargs)
        then(config, kwargs)
        return outcome

    setattr(kind, name, wrapped)


def keep_own_callback(config: AlgorithmConfig) -> None:
    """Puts the callback that the runners need before the user's."""
    from ray.rllib.utils import force_list

    from bridge.rllib.driver import RemoteSimCallback

    others = [kind for kind in force_list(config.callbacks_class) if kind is not RemoteSimCallback]
    config.callbacks_class = [RemoteSimCallback, *others]


def note(config: AlgorithmConfig, *names: str) -> None:
    """Marks settings as the user's."""
    vars(config)[_NOTED] = sorted({*noted(config), *names})


def noted(config: AlgorithmConfig) -> list[str]:
    """The settings that were marked as the user's."""
    return list(getattr(config, _NOTED, ()))


def is_watched(config: AlgorithmConfig) -> bool:
    """False for a config that was made before `bridge` was imported."""
    return hasattr(config, _IS_WATCHED)


def is_given(config: AlgorithmConfig, defaults: AlgorithmConfig, name: str) -> bool:
    """Whether the user set a setting."""
    return name in noted(config) or getattr(config, name) != getattr(defaults, name)
