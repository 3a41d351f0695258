"""Checks that a value has the structure of its space. Types and bounds are the simulator's affair."""

from __future__ import annotations

from functools import singledispatch
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from sim_protocol.errors import InvalidValueError
from sim_protocol.spaces import Spaces
from sim_protocol.values.layout import Layout
from sim_protocol.values.rows import Rows

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Conformance:
    """Checks actions and results against a simulator's spaces, once for each form."""

    def __init__(self, of: Spaces) -> None:
        self._spaces = of
        # Plain objects, so that a cached layout keeps no spaces alive.
        self._action_mark, self._result_mark = object(), object()

    def check_actions(self, rows: Rows) -> None:
        if rows.layout.notes.get("action") is not self._action_mark:
            self._check(self._spaces.action, rows.take([0]).values()[0], "action")
            rows.layout.notes["action"] = self._action_mark

    def has_passed(self, result: Layout) -> bool:
        return result.notes.get("result") is self._result_mark

    def check_results(self, rows: Rows) -> None:
        if self.has_passed(rows.layout):
            return
        result = rows.take([0]).values()[0]
        if not isinstance(result, tuple) or len(result) != 5:
            _refuse("result", "a tuple of observation, reward, terminated, truncated and info", result)
        self._check(self._spaces.observation, result[0], "observation")
        for name, part in zip(("reward", "terminated", "truncated"), result[1:4]):
            if not self._spaces.multi_agent:
                _as_numbers(part, name)
            elif not isinstance(part, dict):
                _refuse(name, "a dict keyed by agent", part)
        if result[4] is not None and not isinstance(result[4], dict):
            _refuse("info", "a dict", result[4])
        rows.layout.notes["result"] = self._result_mark

    def _check(self, space: Any, value: Any, path: str) -> None:
        if not self._spaces.multi_agent:
            return check(space, value, path)
        if not isinstance(value, dict):
            _refuse(path, "a dict keyed by agent", value)
        for agent, item in value.items():
            if agent not in space.spaces:
                raise InvalidValueError(f"{path}: unknown agent {agent!r}; the agents are {list(space.spaces)}")
            check(space[agent], item, inside(path, agent))


def inside(path: str, key: Any) -> str:
    return f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key}]"


def _refuse(path: str, expected: str, value: Any) -> NoReturn:
    length = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
    raise InvalidValueError(f"{path}: expected {expected}, got {type(value).__name__}{length}")


def _as_numbers(value: Any, path: str) -> Any:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidValueError(f"{path}: expected an array, got lists of uneven length") from None
    if array.dtype.kind not in "biuf":
        _refuse(path, "numbers", value)
    return array


@singledispatch
def check(space: Any, value: Any, path: str) -> None:
    """Graphs and a simulator's own kinds of space take any value."""
    if isinstance(space, ARRAY_SPACES):
        shape = _as_numbers(value, path).shape
        if shape != space.shape:
            raise InvalidValueError(f"{path}: expected shape {space.shape}, got {shape}")


@check.register(spaces.Dict)
def _check_dict(space: Any, value: Any, path: str) -> None:
    if not isinstance(value, dict):
        _refuse(path, "a dict", value)
    for key, member in space.spaces.items():
        if key not in value:
            raise InvalidValueError(f"{inside(path, key)}: missing; the keys given are {list(value)}")
        check(member, value[key], inside(path, key))


@check.register(spaces.Tuple)
def _check_tuple(space: Any, value: Any, path: str) -> None:
    is_sequence = isinstance(value, (tuple, list)) or (isinstance(value, np.ndarray) and value.ndim)
    if not is_sequence or len(value) != len(space.spaces):
        _refuse(path, f"a tuple of {len(space.spaces)}", value)
    for index, (member, item) in enumerate(zip(space.spaces, value)):
        check(member, item, inside(path, index))


@check.register(spaces.Text)
def _check_text(space: Any, value: Any, path: str) -> None:
    if not isinstance(value, str):
        _refuse(path, "a str", value)


@check.register(spaces.Sequence)
def _check_sequence(space: Any, value: Any, path: str) -> None:
    if not space.stack:
        if not isinstance(value, (tuple, list, np.ndarray)):
            _refuse(path, "a tuple", value)
        for index, item in enumerate(value):
            check(space.feature_space, item, inside(path, index))


def cast_array(array: Any, dtype: Any, path: str) -> Any:
    """Converts to a space's dtype. Floats may round; integers may not change."""
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise InvalidValueError(f"{path}: {array[cast != array].flat[0]} does not fit {cast.dtype}")
    return cast


def own_form(space: Any, value: Any, path: str) -> Any:
    """The checked value in exactly its space's types, for servers that take no other form."""
    if isinstance(space, ARRAY_SPACES):
        array = cast_array(np.asarray(value), space.dtype, path)
        return array[()] if isinstance(space, spaces.Discrete) else array
    if isinstance(space, spaces.Dict):
        return {k: own_form(s, value[k], inside(path, k)) for k, s in space.spaces.items() if k in value}
    if isinstance(space, spaces.Tuple):
        return tuple(own_form(s, value[i], inside(path, i)) for i, s in enumerate(space.spaces))
    return value
