"""What a client may ask of a simulator besides `reset` and `step`: its public methods and attributes."""

from __future__ import annotations

import contextlib
from typing import Callable

from sim_protocol.errors import InvalidValueError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import unpack_value

# Public methods that reach an attribute by a name in their first argument.
_BY_NAME = ("get_wrapper_attr", "set_wrapper_attr", "has_wrapper_attr", "get_attr", "set_attr", "call", "env_method")
_THE_SERVERS = ("reset", "step", "close")


def run_call(env: object, call: pb.Call) -> object:
    """Calls a method, or reads or sets an attribute."""
    name = call.name
    _require_public(name)
    if call.HasField("assign"):
        _assign(env, name, unpack_value(call.assign))
        return None
    arguments = unpack_value(call.arguments) or ((), {})
    if not (isinstance(arguments, tuple) and [type(part) for part in arguments] == [tuple, dict]):
        raise InvalidValueError("a call's arguments are a TUPLE of a TUPLE and a DICT")
    positional, named = arguments
    if name in _BY_NAME:
        for reached in [*positional[:1], *(value for key, value in named.items() if str(key).endswith("name"))]:
            _require_public(reached)
            if reached in _BY_NAME:
                raise InvalidValueError(f"{reached!r} cannot be reached through {name}")
    found = _attribute(env, name)
    value = found(*positional, **named) if callable(found) else found
    if hasattr(value, "reset") and hasattr(value, "step"):  # A dataclass would be sent with its private fields.
        raise InvalidValueError(f"{name!r} gives the simulator itself, which cannot be sent")
    return value


def mask_method(env: object) -> Callable[[], object] | None:
    """The simulator's `action_masks`, under however many wrappers."""
    with contextlib.suppress(AttributeError):
        found = _attribute(env, "action_masks")
        return found if callable(found) else None
    return None


def _require_public(name: object) -> None:
    if not (isinstance(name, str) and name.isidentifier()) or name.startswith("_") or name in _THE_SERVERS:
        raise InvalidValueError(f"{name!r} is not a public attribute that may be called remotely")


def _assign(env: object, name: str, value: object) -> None:
    if hasattr(env, "set_wrapper_attr"):
        env.set_wrapper_attr(name, value)
    else:
        setattr(getattr(env, "unwrapped", env), name, value)


def _attribute(env: object, name: str) -> object:
    return env.get_wrapper_attr(name) if hasattr(env, "get_wrapper_attr") else getattr(env, name)
