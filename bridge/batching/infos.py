"""Infos in the layout of Gymnasium's vector envs: an array and a `_mask` for each key.

Gymnasium stores a key in the first env's type, whatever that loses. Here the type is widened.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from typing import Any

import numpy as np

from bridge.batching.batch import INFO, Batch, Pieces
from sim_protocol.values.flatten import DICT, SCALAR
from sim_protocol.values.layout import Part


def vector_info(batch: Batch, pieces: Pieces | None = None) -> dict[Any, Any]:
    by_key: defaultdict[Any, Pieces] = defaultdict(list)
    for rows, part, where in batch.pieces(INFO) if pieces is None else pieces:
        for key, item in zip(part.keys, part.items):
            by_key[key].append((rows, item, where))
    info: dict[Any, Any] = {}
    everyone = np.ones(batch.size if by_key else 0, np.bool_)
    for key, found in by_key.items():
        rows, part, _ = found[0]
        if rows.count == batch.size and key != "final_obs" and _is_number(part):
            info[key], info[f"_{key}"] = rows.column(part).copy(), everyone.copy()
            continue
        mask = np.zeros(batch.size, np.bool_)
        for _, _, where in found:
            mask[where] = True
        if key != "final_obs" and all(part.kind == DICT for _, part, _ in found):
            info[key] = vector_info(batch, found)
        else:
            numbers = None if key == "final_obs" else _numbers(batch.size, found)
            info[key] = _objects(batch.values(found)) if numbers is None else numbers
        info[f"_{key}"] = mask
    return info


def _objects(values: list[Any]) -> Any:
    return np.fromiter(values, dtype=object, count=len(values))


def _is_number(part: Part) -> bool:
    """Or an array. Gymnasium keeps NumPy's other scalars as objects."""
    return part.dtype is not None and (part.kind != SCALAR or part.dtype.kind in "iufc")


def _numbers(size: int, pieces: Pieces) -> Any:
    first = pieces[0][1]
    if not _is_number(first):
        return None
    dtypes = [part.dtype for _, part, _ in pieces]
    if any(part.dtype is None or part.shape != first.shape for _, part, _ in pieces):
        return None
    is_mixed = any(dtype != first.dtype for dtype in dtypes)
    if is_mixed and any(dtype is None or dtype.kind not in "biuf" for dtype in dtypes):
        return None
    for dtype in (first.dtype, np.result_type(*dtypes)) if is_mixed else (first.dtype,):
        array = np.zeros((size, *first.shape), dtype)
        if not is_mixed:
            for rows, part, where in pieces:
                array[where] = rows.column(part)
            return array
        if all(_store_exactly(array, where, rows.column(part)) for rows, part, where in pieces):
            return array
    return None


def _store_exactly(array: Any, where: Any, column: Any) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        array[where] = column
    # As Python numbers, which compare integers with floats without rounding either.
    stored, given = array[where].astype(object), column.astype(object)
    return bool(np.all((stored == given) | ((stored != stored) & (given != given))))
