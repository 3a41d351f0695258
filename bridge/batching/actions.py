"""Turns a vector env's batch of actions into rows."""

from __future__ import annotations

from collections import defaultdict
from typing import Sequence

import numpy as np
from gymnasium import Space, spaces

from sim_protocol.errors import InvalidValueError
from sim_protocol.spaces.conform import ARRAY_SPACES
from sim_protocol.spaces.walk import inside
from sim_protocol.values.flatten import ARRAY, DICT, SCALAR, TUPLE, Buffer, Signature
from sim_protocol.values.layout import Layout, layout_of
from sim_protocol.values.rows import Rows


def action_rows(space: Space, actions: object, count: int) -> list[tuple[list[int], Rows]]:
    """The rows of each form in a batch, with their positions. Types are kept as iterating gives them."""
    columns: list[np.ndarray] = []
    signature = _columnar(space, actions, count, columns)
    if not (signature and columns):
        return value_rows(_split(space, actions, count, "actions"))
    table = columns[0]
    if len(columns) > 1:
        table = np.hstack([np.ascontiguousarray(column).reshape(count, -1).view(np.uint8) for column in columns])
    return [(list(range(count)), Rows(layout_of(signature), table.tobytes(), count))]


def value_rows(actions: Sequence[object]) -> list[tuple[list[int], Rows]]:
    """The same for a list of single actions."""
    by_layout: defaultdict[Layout, dict[int, Buffer]] = defaultdict(dict)
    for position, action in enumerate(actions):
        rows = Rows.of_action(action)
        by_layout[rows.layout][position] = rows.data
    return [(list(rows), Rows(layout, b"".join(rows.values()), len(rows))) for layout, rows in by_layout.items()]


def _columnar(space: Space, batch: object, count: int, columns: list[np.ndarray]) -> Signature | None:
    """The signature of one action, if every leaf of the batch is an array. Those are added to `columns`."""
    if isinstance(space, ARRAY_SPACES):
        if type(batch) is np.ndarray and batch.shape[:1] == (count,) and batch.dtype.kind in "biuf" and batch.size:
            columns.append(batch)
            return (SCALAR if batch.ndim == 1 else ARRAY, batch.dtype, batch.shape[1:])
    elif isinstance(space, spaces.Dict) and isinstance(batch, dict):
        items = tuple(_columnar(member, batch.get(key), count, columns) for key, member in space.spaces.items())
        return (DICT, items, tuple(space.spaces)) if all(items) else None
    elif isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space.spaces):
        items = tuple(_columnar(member, item, count, columns) for member, item in zip(space.spaces, batch))
        return (TUPLE, items, ()) if all(items) else None
    return None


def _split(space: Space, batch: object, count: int, path: str) -> list[object]:
    if isinstance(space, spaces.Dict):
        columns = {}
        for key, member in space.spaces.items():
            if not isinstance(batch, dict) or key not in batch:
                raise InvalidValueError(f"{inside(path, key)}: missing; a batch is a dict of batches")
            columns[key] = _split(member, batch[key], count, inside(path, key))
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    wanted = len(space.spaces) if isinstance(space, spaces.Tuple) else count
    if not np.iterable(batch):
        raise InvalidValueError(f"{path}: expected {wanted} items, got a lone {type(batch).__name__}")
    items = list(batch)
    if len(items) != wanted:
        raise InvalidValueError(f"{path}: expected {wanted} items, got {len(items)}")
    if isinstance(space, spaces.Tuple):
        members = [_split(member, items[at], count, inside(path, at)) for at, member in enumerate(space.spaces)]
        return [tuple(member[row] for member in members) for row in range(count)]
    return items
