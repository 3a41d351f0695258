"""Turns many results into the arrays of a vector env, and a batch of actions into rows."""

from __future__ import annotations

import weakref
from collections import defaultdict
from typing import Any, Callable, List, Sequence, Tuple

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import concatenate, create_empty_array

from bridge.pool.events import Result
from sim_protocol.errors import InvalidValueError
from sim_protocol.spaces.conform import ARRAY_SPACES, cast_array, inside
from sim_protocol.values.flatten import ARRAY, DICT, LIST, SCALAR, TUPLE, Signature
from sim_protocol.values.layout import Layout, Part, layout_of
from sim_protocol.values.rows import Rows

OBSERVATION, REWARD, TERMINATED, TRUNCATED, INFO = range(5)
# Past this size, joining rows costs more than handling them one by one.
_JOINED_ROW_BYTES = 16 << 10

# A part of some rows, and the positions of those rows in the batch.
Piece = Tuple[Rows, Part, Any]
Pieces = List[Piece]
_UNKNOWN = (lambda: None, None)


class Batch:
    def __init__(self, results: Sequence[Result]) -> None:
        self.size = len(results)
        by_layout: defaultdict[Layout, list[int]] = defaultdict(list)
        for position, result in enumerate(results):
            by_layout[result.layout].append(position)
        self._groups: list[tuple[Rows, Any]] = []
        for layout, positions in by_layout.items():
            if layout.size > _JOINED_ROW_BYTES:
                self._groups += [(Rows(layout, results[p].row, 1), slice(p, p + 1)) for p in positions]
            else:
                rows = Rows(layout, b"".join([results[p].row for p in positions]), len(positions))
                self._groups.append((rows, slice(0, self.size) if len(by_layout) == 1 else np.array(positions)))

    def pieces(self, field: int) -> Pieces:
        return [(rows, rows.layout.root.items[field], where) for rows, where in self._groups]

    def observations(self, space: Any) -> Any:
        pieces = self.pieces(OBSERVATION)
        if len(pieces) == 1:
            rows, part, _ = pieces[0]
            known_space, copy = rows.layout.notes.get("copier", _UNKNOWN)
            if known_space() is not space:
                copy = _copier(space, part)
                rows.layout.notes["copier"] = weakref.ref(space), copy
            if copy:
                return copy(rows)
        return self._stack(space, pieces, "observation")

    def outcomes(self) -> tuple[Any, Any, Any]:
        return (
            self._numbers(self.pieces(REWARD), (), np.float64, "reward"),
            self._numbers(self.pieces(TERMINATED), (), np.bool_, "terminated"),
            self._numbers(self.pieces(TRUNCATED), (), np.bool_, "truncated"),
        )

    def values(self, pieces: Pieces) -> list[Any]:
        values: list[Any] = [None] * self.size
        for rows, part, where in pieces:
            if isinstance(where, slice):
                values[where] = rows.values(part)
            else:
                for position, value in zip(where.tolist(), rows.values(part)):
                    values[position] = value
        return values

    def _stack(self, space: Any, pieces: Pieces, path: str) -> Any:
        if isinstance(space, ARRAY_SPACES):
            return self._numbers(pieces, space.shape, space.dtype, path)
        if isinstance(space, spaces.Dict):
            found = [(rows, part.by_key(), where) for rows, part, where in pieces]
            return {
                key: self._stack(member, [(rows, parts[key], where) for rows, parts, where in found], inside(path, key))
                for key, member in space.spaces.items()
            }
        if isinstance(space, spaces.Tuple) and all(part.kind in (TUPLE, LIST) for _, part, _ in pieces):
            return tuple(
                self._stack(member, [(rows, part.items[i], where) for rows, part, where in pieces], inside(path, i))
                for i, member in enumerate(space.spaces)
            )
        return concatenate(space, self.values(pieces), create_empty_array(space, self.size))

    def _numbers(self, pieces: Pieces, shape: Any, dtype: Any, path: str) -> Any:
        if len(pieces) == 1 and _is_exactly(pieces[0][1], shape, dtype):
            return pieces[0][0].column(pieces[0][1]).copy()
        batch = np.empty((self.size, *shape), dtype)
        for rows, part, where in pieces:
            column = rows.column(part) if part.dtype is not None else np.array(rows.values(part))
            if column.shape[1:] != shape:
                if column.size != rows.count:  # A reward or flag often comes as an array of one.
                    raise InvalidValueError(f"{path}: expected shape {shape}, got {column.shape[1:]}")
                column = column.reshape(rows.count)
            batch[where] = column if column.dtype == dtype else cast_array(column, dtype, path)
        return batch


def _is_exactly(part: Part, shape: Any, dtype: Any) -> bool:
    return part.dtype is not None and (part.shape, part.dtype) == (shape, dtype)


def _copier(space: Any, part: Part) -> Callable[[Rows], Any] | None:
    """Where every leaf has exactly its space's form, stacking is a copy of each column."""
    if isinstance(space, ARRAY_SPACES) and _is_exactly(part, space.shape, space.dtype):
        return lambda rows: rows.column(part).copy()
    if isinstance(space, spaces.Dict):
        parts = part.by_key()
        copiers: list[Any] = [(key, _copier(member, parts[key])) for key, member in space.spaces.items()]
        if all(copy for _, copy in copiers):
            return lambda rows: {key: copy(rows) for key, copy in copiers}
    return None


def action_rows(space: Any, actions: Any, count: int) -> list[tuple[list[int], Rows]]:
    """The rows of each form in a batch, with their positions. Types are kept as iterating gives them."""
    columns: list[Any] = []
    signature = _columnar(space, actions, count, columns)
    if signature and columns:
        table = np.concatenate(columns, axis=1) if len(columns) > 1 else columns[0]
        return [(list(range(count)), Rows(layout_of(signature), table.tobytes(), count))]
    return value_rows(_split(space, actions, count, "actions"))


def value_rows(actions: Sequence[Any]) -> list[tuple[list[int], Rows]]:
    by_layout: defaultdict[Layout, dict[int, bytes]] = defaultdict(dict)
    for position, action in enumerate(actions):
        rows = Rows.of(action, "action")
        by_layout[rows.layout][position] = rows.data
    return [(list(rows), Rows(layout, b"".join(rows.values()), len(rows))) for layout, rows in by_layout.items()]


def _columnar(space: Any, batch: Any, count: int, columns: list[Any]) -> Signature | None:
    if isinstance(space, ARRAY_SPACES):
        if type(batch) is np.ndarray and batch.shape[:1] == (count,) and batch.dtype.kind in "biuf" and batch.size:
            columns.append(np.ascontiguousarray(batch).reshape(count, -1).view(np.uint8))
            return (SCALAR if batch.ndim == 1 else ARRAY, batch.dtype, batch.shape[1:])
    elif isinstance(space, spaces.Dict) and isinstance(batch, dict):
        items = tuple(_columnar(member, batch.get(key), count, columns) for key, member in space.spaces.items())
        return (DICT, items, tuple(space.spaces)) if all(items) else None
    elif isinstance(space, spaces.Tuple) and isinstance(batch, tuple) and len(batch) == len(space.spaces):
        items = tuple(_columnar(member, item, count, columns) for member, item in zip(space.spaces, batch))
        return (TUPLE, items, ()) if all(items) else None
    return None


def _split(space: Any, batch: Any, count: int, path: str) -> list[Any]:
    if isinstance(space, spaces.Dict):
        for key in space.spaces:
            if not isinstance(batch, dict) or key not in batch:
                raise InvalidValueError(f"{inside(path, key)}: missing; a batch is a dict of batches")
        columns = {key: _split(member, batch[key], count, inside(path, key)) for key, member in space.spaces.items()}
        return [{key: column[row] for key, column in columns.items()} for row in range(count)]
    wanted = len(space.spaces) if isinstance(space, spaces.Tuple) else count
    length = len(list(batch)) if np.iterable(batch) else f"a lone {type(batch).__name__}"
    if length != wanted:
        raise InvalidValueError(f"{path}: expected {wanted} items, got {length}")
    if isinstance(space, spaces.Tuple):
        members = [_split(member, batch[i], count, inside(path, i)) for i, member in enumerate(space.spaces)]
        return [tuple(member[row] for member in members) for row in range(count)]
    return list(batch)
