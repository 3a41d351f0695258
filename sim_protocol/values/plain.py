"""Plain forms for the other things that simulators put in an info."""

from __future__ import annotations

import contextlib
import dataclasses
import datetime
import decimal
import enum
import numbers
import os
import types
import uuid
from collections import deque
from collections.abc import Mapping, Set
from typing import Callable, Iterator

import numpy as np

from sim_protocol.errors import InvalidValueError

_CONVERSIONS: list[tuple[type | tuple[type, ...], Callable]] = [
    (enum.Enum, lambda member: member.value if _is_simple(member.value) else member.name),
    (str, lambda text: "".join(text)),
    ((bytes, bytearray, memoryview), bytes),
    (numbers.Integral, int),
    ((numbers.Real, decimal.Decimal), float),
    (complex, np.complex128),
    (Mapping, dict),
    (tuple, tuple),
    ((list, deque, range), list),
    (Set, lambda items: sorted(items, key=repr)),
    (os.PathLike, os.fspath),
    ((datetime.date, datetime.time), lambda moment: moment.isoformat()),
    (datetime.timedelta, datetime.timedelta.total_seconds),
    (uuid.UUID, str),
    (types.SimpleNamespace, vars),
    (np.random.Generator, lambda generator: generator.bit_generator.state),
]


def _is_simple(value: object) -> bool:
    return isinstance(value, (str, int, float, bytes, tuple))


def to_plain(value: object) -> object:
    """Converts the outermost level of a value that has no form of its own. Labels and masks are kept."""
    if isinstance(value, np.ma.MaskedArray):
        return {"data": np.asarray(value.data), "mask": np.ma.getmaskarray(value)}
    if hasattr(type(value), "__array__") and hasattr(type(value), "to_dict"):
        return _by_label(value)
    return to_numbers(value)


def to_numbers(value: object) -> object:
    """As `to_plain`, for where a space says what each number means, so that labels say nothing more."""
    if np.ma.is_masked(value):
        raise InvalidValueError("it has masked elements; give them a value with `filled()`")
    if isinstance(value, (np.ndarray, np.void)):
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        return value.tolist() if value.dtype.kind in "OVT" else np.asarray(value)
    for kinds, convert in _CONVERSIONS:
        if isinstance(value, kinds):
            return convert(value)
    if not isinstance(value, type):
        with _reading(value):
            if dataclasses.is_dataclass(value):
                return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
            if hasattr(value, "__array__"):
                return np.asarray(value)
    raise InvalidValueError(f"{type(value).__name__} has no plain form")


def _by_label(table: object) -> object:
    """A pandas Series or DataFrame, or the like, as a dict by label."""
    for axis in ("index", "columns"):
        if not getattr(getattr(table, axis, None), "is_unique", True):
            raise InvalidValueError(f"the labels of its {axis} are not distinct")
    with _reading(table):
        return table.to_dict()  # type: ignore[attr-defined]


@contextlib.contextmanager
def _reading(value: object) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The object's own code ran, and may raise anything.
        raise InvalidValueError(f"{type(value).__name__} is unreadable: {error}") from error


def is_plain_key(key: object) -> bool:
    """Whether a dict's key can be sent as it is."""
    return type(key) is str or (type(key) is int and -(2**63) <= key < 2**63)


def with_plain_keys(mapping: dict[object, object]) -> dict[object, object]:
    """The same entries, under keys that can be sent."""
    converted = {_plain_key(key): item for key, item in mapping.items()}
    if len(converted) < len(mapping):
        raise InvalidValueError(f"the keys {list(mapping)} are not distinct once made plain")
    return converted


def _plain_key(key: object) -> object:
    if isinstance(key, (enum.Enum, numbers.Integral)):
        key = to_plain(key)
    return key if is_plain_key(key) else str(key)
