"""Plain forms for the other things that simulators put in an info."""

from __future__ import annotations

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
from typing import Any

import numpy as np

from sim_protocol.errors import InvalidValueError

_CONVERSIONS: list[tuple[Any, Any]] = [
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


def _is_simple(value: Any) -> bool:
    return isinstance(value, (str, int, float, bytes, tuple))


def to_plain(value: Any) -> Any:
    """Converts the outermost level of a value that has no form of its own."""
    if isinstance(value, (np.ndarray, np.void)):
        if value.dtype.names:
            return {name: value[name] for name in value.dtype.names}
        return value.tolist() if value.dtype.kind in "OVT" else np.asarray(value)
    for kinds, convert in _CONVERSIONS:
        if isinstance(value, kinds):
            return convert(value)
    if not isinstance(value, type):
        try:
            if dataclasses.is_dataclass(value):
                return {f.name: getattr(value, f.name) for f in dataclasses.fields(value)}
            if hasattr(value, "__array__"):
                return np.asarray(value)
        except Exception as error:  # The object's own code ran, and may raise anything.
            raise InvalidValueError(f"{type(value).__name__} is unreadable: {error}") from error
    raise InvalidValueError(f"{type(value).__name__} has no plain form")


def is_plain_key(key: Any) -> bool:
    return type(key) is str or (type(key) is int and -(2**63) <= key < 2**63)


def with_plain_keys(mapping: dict[Any, Any]) -> dict[Any, Any]:
    converted = {_plain_key(key): item for key, item in mapping.items()}
    if len(converted) < len(mapping):
        raise InvalidValueError(f"the keys {list(mapping)} are not distinct once made plain")
    return converted


def _plain_key(key: Any) -> Any:
    if isinstance(key, (enum.Enum, numbers.Integral)):
        key = to_plain(key)
    return key if is_plain_key(key) else str(key)
