"""Checks that a value has the structure of its space. Types and bounds are the simulator's affair."""

from __future__ import annotations

from functools import singledispatch
from typing import NoReturn
from weakref import WeakSet

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from sim_protocol.errors import InvalidValueError
from sim_protocol.spaces.codec import Spaces
from sim_protocol.spaces.walk import inside, map_value
from sim_protocol.values.layout import Layout
from sim_protocol.values.rows import Rows

ARRAY_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)


class Conformance:
    """Checks actions and results against a simulator's spaces, once for each form."""

    def __init__(self, of: Spaces) -> None:
        self._spaces = of
        self._passed_actions: WeakSet[Layout] = WeakSet()
        self._passed_results: WeakSet[Layout] = WeakSet()
        # The usual case, which is quicker to look up.
        self.latest_action: Layout | None = None
        self.latest_result: Layout | None = None

    def check_actions(self, rows: Rows) -> None:
        """Raises an InvalidValueError if the actions do not fit the action space."""
        if rows.layout is not self.latest_action and rows.layout not in self._passed_actions:
            self._check(self._spaces.action, rows.take([0]).values()[0], "action")
            self._passed_actions.add(rows.layout)
        self.latest_action = rows.layout

    def has_passed(self, result: Layout) -> bool:
        """Whether results of this layout are known to fit."""
        return result is self.latest_result or result in self._passed_results

    def check_results(self, rows: Rows) -> None:
        """Raises an InvalidValueError if the rows are not results with observations of the space."""
        if not self.has_passed(rows.layout):
            self._check_result(rows.take([0]).values()[0])
            self._passed_results.add(rows.layout)
        self.latest_result = rows.layout

    def _check_result(self, result: object) -> None:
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

    def _check(self, space: Space, value: object, path: str) -> None:
        if not (self._spaces.multi_agent and isinstance(space, spaces.Dict)):
            return check(space, value, path)
        if not isinstance(value, dict):
            _refuse(path, "a dict keyed by agent", value)
        for agent, item in value.items():
            if agent not in space.spaces:
                raise InvalidValueError(f"{path}: unknown agent {agent!r}; the agents are {list(space.spaces)}")
            check(space[agent], item, inside(path, agent))


def _refuse(path: str, expected: str, value: object) -> NoReturn:
    length = f" of {len(value)}" if isinstance(value, (tuple, list)) else ""
    raise InvalidValueError(f"{path}: expected {expected}, got {type(value).__name__}{length}")


def _as_numbers(value: object, path: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError:
        raise InvalidValueError(f"{path}: expected an array, got lists of uneven length") from None
    if array.dtype.kind not in "biuf":
        _refuse(path, "numbers", value)
    return array


@singledispatch
def check(space: Space, value: object, path: str) -> None:
    """Raises an InvalidValueError, with the path to the leaf, if a value lacks the structure of its space.

    Graphs and a simulator's own kinds of space take any value.
    """
    if isinstance(space, ARRAY_SPACES):
        shape = _as_numbers(value, path).shape
        if shape != space.shape:
            raise InvalidValueError(f"{path}: expected shape {space.shape}, got {shape}")


@check.register(spaces.Dict)
def _check_dict(space: spaces.Dict, value: object, path: str) -> None:
    if not isinstance(value, dict):
        _refuse(path, "a dict", value)
    for key, member in space.spaces.items():
        if key not in value:
            raise InvalidValueError(f"{inside(path, key)}: missing; the keys given are {list(value)}")
        check(member, value[key], inside(path, key))


@check.register(spaces.Tuple)
def _check_tuple(space: spaces.Tuple, value: object, path: str) -> None:
    if not isinstance(value, (tuple, list, np.ndarray)) or getattr(value, "ndim", 1) == 0 or len(value) != len(space):
        _refuse(path, f"a tuple of {len(space.spaces)}", value)
    for index, (member, item) in enumerate(zip(space.spaces, value)):
        check(member, item, inside(path, index))


@check.register(spaces.Text)
def _check_text(space: spaces.Text, value: object, path: str) -> None:
    if not isinstance(value, str):
        _refuse(path, "a str", value)


@check.register(spaces.Sequence)
def _check_sequence(space: spaces.Sequence, value: object, path: str) -> None:
    if not space.stack:
        if not isinstance(value, (tuple, list, np.ndarray)):
            _refuse(path, "a tuple", value)
        for index, item in enumerate(value):
            check(space.feature_space, item, inside(path, index))


def cast_array(array: np.ndarray, dtype: DTypeLike | None, path: str) -> np.ndarray:
    """Converts to a space's dtype. Floats may round; integers may not change."""
    if array.dtype == dtype:
        return array
    with np.errstate(invalid="ignore", over="ignore"):
        cast = array.astype(dtype)
    if cast.dtype.kind != "f" and not np.array_equal(cast, array):
        raise InvalidValueError(f"{path}: {array[cast != array].flat[0]} does not fit {cast.dtype}")
    return cast


def own_form(space: Space, value: object, path: str) -> object:
    """The checked value in exactly its space's types, for servers that take no other form."""
    return map_value(_own_leaf, space, value, path)


def _own_leaf(space: Space, value: object, path: str) -> object:
    if not isinstance(space, ARRAY_SPACES):
        return value
    array = cast_array(np.asarray(value), space.dtype, path)
    return array[()] if isinstance(space, spaces.Discrete) else array
