"""Turns many results into the arrays of a vector env."""

from __future__ import annotations

import ctypes
import mmap
import weakref
from collections import defaultdict
from typing import Callable, List, Sequence, Tuple, Union

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector.utils import concatenate, create_empty_array
from numpy.typing import DTypeLike

from bridge.pool.events import Result
from sim_protocol.errors import InvalidValueError
from sim_protocol.spaces.conform import ARRAY_SPACES, cast_array
from sim_protocol.spaces.walk import inside
from sim_protocol.values.flatten import LIST, TUPLE, Buffer
from sim_protocol.values.layout import Layout, Part
from sim_protocol.values.rows import Rows

OBSERVATION, REWARD, TERMINATED, TRUNCATED, INFO = range(5)
# Past this size, joining rows costs more than handling them one by one.
_JOINED_ROW_BYTES = 16 << 10

# Positions in the batch.
Where = Union[slice, np.ndarray]
# A part of some rows, and where those rows belong.
Piece = Tuple[Rows, Part, Where]
Pieces = List[Piece]
# Builds the batched observation, given a function that gives the column of a leaf.
_Stacker = Callable[[Callable[[Part], np.ndarray]], object]

_stackers: weakref.WeakKeyDictionary[Layout, tuple[weakref.ref[Space], _Stacker | None]] = weakref.WeakKeyDictionary()


class Batch:
    """Results in order, grouped by their layout."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.size = len(results)
        self._groups: list[tuple[Rows, Where]] = []
        layouts = [result.layout for result in results]
        self._is_shared = False
        if layouts and layouts.count(layouts[0]) == self.size:
            data = [result.row for result in results]
            if layouts[0].size <= _JOINED_ROW_BYTES:
                self._groups.append((Rows(layouts[0], b"".join(data), self.size), slice(0, self.size)))
                return
            if in_place := _in_shared_memory(layouts[0], data):
                self._groups.append((in_place, slice(0, self.size)))
                self._is_shared = True
                return
        by_layout: defaultdict[Layout, list[int]] = defaultdict(list)
        for position, layout in enumerate(layouts):
            by_layout[layout].append(position)
        for layout, positions in by_layout.items():
            if layout.size > _JOINED_ROW_BYTES:
                self._groups += [(Rows(layout, results[at].row, 1), slice(at, at + 1)) for at in positions]
            else:
                rows = Rows(layout, b"".join([results[at].row for at in positions]), len(positions))
                self._groups.append((rows, np.array(positions)))

    def pieces(self, field: int) -> Pieces:
        """One of the five fields of every result."""
        return [(rows, rows.layout.root.items[field], where) for rows, where in self._groups]

    def observations(self, space: Space, *, copy: bool = True) -> object:
        """Stacked as Gymnasium does. Without `copy`, they may be a view of shared memory, which later steps change."""
        if len(self._groups) == 1 and (stack := _stacker_for(space, (rows := self._groups[0][0]).layout)):
            return stack(rows.column if self._is_shared and not copy else lambda part: rows.column(part).copy())
        return self._stack(space, self.pieces(OBSERVATION), "observation")

    def outcomes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rewards, and the two flags."""
        return (
            self._numbers(self.pieces(REWARD), (), np.float64, "reward"),
            self._numbers(self.pieces(TERMINATED), (), np.bool_, "terminated"),
            self._numbers(self.pieces(TRUNCATED), (), np.bool_, "truncated"),
        )

    def values(self, pieces: Pieces) -> list:
        """Each result's own value of those pieces, or None where it has none."""
        values: list = [None] * self.size
        for rows, part, where in pieces:
            if isinstance(where, slice):
                values[where] = rows.values(part)
            else:
                for position, value in zip(where.tolist(), rows.values(part)):
                    values[position] = value
        return values

    def _stack(self, space: Space, pieces: Pieces, path: str) -> object:
        if isinstance(space, ARRAY_SPACES):
            return self._numbers(pieces, space.shape or (), space.dtype, path)
        if isinstance(space, spaces.Dict):
            found = [(rows, part.by_key(), where) for rows, part, where in pieces]
            return {
                key: self._stack(member, [(rows, parts[key], where) for rows, parts, where in found], inside(path, key))
                for key, member in space.spaces.items()
            }
        if isinstance(space, spaces.Tuple) and all(part.kind in (TUPLE, LIST) for _, part, _ in pieces):
            return tuple(
                self._stack(member, [(rows, part.items[at], where) for rows, part, where in pieces], inside(path, at))
                for at, member in enumerate(space.spaces)
            )
        return concatenate(space, self.values(pieces), create_empty_array(space, self.size))

    def _numbers(self, pieces: Pieces, shape: tuple[int, ...], dtype: DTypeLike | None, path: str) -> np.ndarray:
        if len(pieces) == 1 and _is_exactly(pieces[0][1], shape, dtype):
            return pieces[0][0].column(pieces[0][1]).copy()
        batch = np.empty((self.size, *shape), dtype)
        for rows, part, where in pieces:
            column = rows.column(part) if part.dtype is not None else np.array(rows.values(part))
            if column.shape[1:] != shape:
                if column.size != rows.count:  # A reward or flag often comes as an array of one.
                    raise InvalidValueError(f"{path}: expected shape {shape}, got {column.shape[1:]}")
                column = column.reshape(rows.count)
            batch[where] = cast_array(column, dtype, path)
        return batch


def _in_shared_memory(layout: Layout, data: list[Buffer]) -> Rows | None:
    """The rows where they are, if they lie evenly spaced in one block of shared memory."""
    memory = getattr(data[0], "obj", None)
    if not isinstance(memory, mmap.mmap) or any(getattr(row, "obj", None) is not memory for row in data):
        return None
    base, *starts = [ctypes.addressof(ctypes.c_char.from_buffer(buffer)) for buffer in (memory, *data)]
    stride = starts[1] - starts[0] if len(data) > 1 else layout.size
    if stride <= 0 or starts != list(range(starts[0], starts[0] + len(data) * stride, stride)):
        return None
    return Rows(layout, memoryview(memory)[starts[0] - base :], len(data), stride)


def _is_exactly(part: Part, shape: tuple[int, ...] | None, dtype: DTypeLike | None) -> bool:
    return part.dtype is not None and part.shape == shape and part.dtype == dtype


def _stacker_for(space: Space, layout: Layout) -> _Stacker | None:
    known = _stackers.get(layout)
    if known is None or known[0]() is not space:
        known = _stackers[layout] = weakref.ref(space), _stacker(space, layout.root.items[OBSERVATION])
    return known[1]


def _stacker(space: Space, part: Part) -> _Stacker | None:
    """Where every leaf has exactly its space's form, stacking is taking each column."""
    if isinstance(space, ARRAY_SPACES) and _is_exactly(part, space.shape, space.dtype):
        return lambda column: column(part)
    if isinstance(space, spaces.Dict):
        parts = part.by_key()
        stackers = [(key, found) for key, member in space.spaces.items() if (found := _stacker(member, parts[key]))]
        if len(stackers) == len(space.spaces):
            return lambda column: {key: stack(column) for key, stack in stackers}
    return None
