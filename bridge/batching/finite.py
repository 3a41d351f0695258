"""Finds NaNs and infinities in results, before they reach a learner."""

from __future__ import annotations

import weakref
from typing import Iterator

import numpy as np

from bridge.batching.batch import OBSERVATION, REWARD, Batch
from sim_protocol.spaces.walk import inside
from sim_protocol.values.layout import Layout, Part

# Learners work in float32, where anything larger is infinite.
_LARGEST = float(np.finfo(np.float32).max)
# For each layout, the path and part of each float in its rewards and its observations.
_floats: weakref.WeakKeyDictionary[Layout, dict[int, list[tuple[str, Part]]]] = weakref.WeakKeyDictionary()


def find_non_finite(batch: Batch, *, allow_infinite_observations: bool) -> dict[int, str]:
    """For each bad position in the batch, the leaf and its value."""
    found = {}
    for field, name in ((REWARD, "reward"), (OBSERVATION, "observation")):
        for rows, root, where in batch.pieces(field):
            known = _floats.setdefault(rows.layout, {})
            if field not in known:
                known[field] = list(_float_leaves(root, name))
            for path, part in known[field]:
                column = rows.column(part)
                good = np.isfinite(column) if column.itemsize <= 4 else np.abs(column) <= _LARGEST
                if good.all():
                    continue
                if field == OBSERVATION and allow_infinite_observations:
                    good |= np.isinf(column)
                positions = np.arange(batch.size)[where]
                for row in np.flatnonzero(~good.reshape(rows.count, -1).all(axis=1)):
                    index = tuple(np.argwhere(~good[row])[0].tolist()) if part.shape else ()
                    found[int(positions[row])] = f"{path}{list(index) or ''} is {column[row][index]}"
    return found


def _float_leaves(part: Part, path: str) -> Iterator[tuple[str, Part]]:
    if part.dtype is not None and part.dtype.kind == "f":
        yield path, part
    for key, item in zip(part.keys or range(len(part.items)), part.items):
        yield from _float_leaves(item, inside(path, key))
