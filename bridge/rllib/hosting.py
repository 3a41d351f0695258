"""Builds an ordinary RLlib env in a worker. Targets name these classes, so checkpoints do too. It imports no Ray."""

from __future__ import annotations

import copy
import inspect
from typing import Callable, Mapping

import gymnasium

from bridge.nested import Nested
from sim_protocol.env_context import EnvContext

_CONFIG_WORDS = ("config", "cfg", "ctx", "context")


class EnvBuilder:
    """Takes no arguments, and builds an env from its class or its creator, and its `env_config`."""

    def __init__(self, creator: Callable[..., gymnasium.Env], env_config: Mapping[str, Nested]) -> None:
        self._creator = creator
        self._env_config = dict(env_config)

    def __call__(self) -> gymnasium.Env:
        env_config = copy.deepcopy(self._env_config)  # An env may change it, and a worker may hold several.
        if takes_keywords(self._creator, env_config):
            return self._creator(**env_config)
        return self._creator(EnvContext(env_config))


def takes_keywords(creator: Callable[..., object], env_config: Mapping[str, object]) -> bool:
    """Whether a creator is written as for Gymnasium, with an argument for each key. RLlib's take the whole config."""
    try:
        signature = inspect.signature(creator)
    except ValueError:  # A compiled class has none.
        return False
    first = next(iter(signature.parameters.values()), None)
    if first is None or first.kind in (first.KEYWORD_ONLY, first.VAR_KEYWORD):
        return True
    if first.kind is first.VAR_POSITIONAL or any(word in first.name.lower() for word in _CONFIG_WORDS):
        return False
    if env_config:
        return set(env_config) <= set(signature.parameters)
    return first.name == "render_mode" or not (first.default in (first.empty, None) or isinstance(first.default, dict))
