"""Builds a simulator from its name: a Gymnasium id, or `module:factory`."""

from __future__ import annotations

import importlib
import inspect
import os
import sys
from typing import Any

import gymnasium

from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces
from sim_server.worker.multi_agent import adapt_multi_agent


class _Config(dict):
    """A `config` with the attributes that envs written for RLlib read from it."""

    vector_index = num_workers = 0
    remote = recreated_worker = False

    @property
    def worker_index(self) -> int:
        return int(os.environ.get("REMOTE_SIM_INSTANCE", 0))


def build(name: str, init: dict[str, Any], render_mode: str | None) -> tuple[Any, Spaces]:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    arguments = {**init, "render_mode": render_mode} if render_mode else init
    factory = _find_factory(name)
    if factory is None:
        env = gymnasium.make(name.rpartition(":")[2], **{"disable_env_checker": True, **arguments})
    elif _takes_config(factory, arguments):
        env = factory(_Config(arguments))
    elif render_mode and not _takes_render_mode(factory):
        raise ConfigError(f"to be rendered, as for a video, {name} must take `render_mode` and define render()")
    else:
        env = factory(**arguments)
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError(f"{name} gave a {type(env).__name__}, which has no reset() and step()")
    return adapt_multi_agent(env) or (env, Spaces(env.observation_space, env.action_space))


def _find_factory(name: str) -> Any:
    module_name, colon, attribute = name.rpartition(":")
    if "://" in name:
        raise ConfigError(f"{name} is a target, for clients. A server takes just {name.partition('://')[2]}")
    if not colon and name.endswith(".py"):
        raise ConfigError(f"name the class or function in that file too, as in {name}:MySimulator")
    if not colon:
        return None
    # People type the file's name as readily as the module's.
    if module_name.endswith(".py") and os.path.isfile(module_name):
        folder, file = os.path.split(os.path.abspath(module_name))
        sys.path.insert(0, folder)
        module_name = file[: -len(".py")]
    found: Any = importlib.import_module(module_name)
    if not all(word.isidentifier() for word in attribute.split(".")) or attribute in gymnasium.registry:
        return None
    for word in attribute.split("."):
        found = getattr(found, word)
    return found


def _takes_render_mode(factory: Any) -> bool:
    try:
        inspect.signature(factory).bind_partial(render_mode=None)
    except TypeError:
        return False
    except ValueError:  # A compiled class has no signature to tell from.
        return True
    return True


def _takes_config(factory: Any, arguments: dict[str, Any]) -> bool:
    try:
        first, *others = inspect.signature(factory).parameters.values()
    except ValueError:  # No parameters, or a compiled class without a signature.
        return False
    named_like_config = first.name.lstrip("_") in ("config", "env_config", "cfg", "env_context", "ctx", "")
    is_positional = first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    by_keyword = any(parameter.name in arguments for parameter in (first, *others))
    return named_like_config and is_positional and not by_keyword
