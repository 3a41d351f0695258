"""Infos in the layout of Gymnasium's vector envs: an array and a `_mask` for each key.

Gymnasium stores a key in the first env's type, whatever that loses. Here the type is widened.
"""

from __future__ import annotations

import warnings
from collections import defaultdict

import numpy as np

from bridge.batching.batch import INFO, Batch, Pieces, Where
from sim_protocol.values.flatten import DICT, SCALAR
from sim_protocol.values.layout import Part


def vector_info(batch: Batch, pieces: Pieces | None = None) -> dict:
    """The infos of a batch, or those of a dict inside them."""
    by_key: defaultdict[str | int, Pieces] = defaultdict(list)
    for rows, part, where in batch.pieces(INFO) if pieces is None else pieces:
        for key, item in zip(part.keys, part.items):
            by_key[key].append((rows, item, where))
    info: dict = {}
    everyone = np.ones(batch.size if by_key else 0, np.bool_)
    for key, found in by_key.items():
        rows, part, _ = found[0]
        if rows.count == batch.size and key != "final_obs" and _is_number(part):
            info[key] = rows.column(part).copy()
            info[f"_{key}"] = everyone.copy()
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


def _objects(values: list[object]) -> np.ndarray:
    return np.fromiter(values, dtype=object, count=len(values))


def _is_number(part: Part) -> bool:
    """Or an array. Gymnasium keeps NumPy's other scalars as objects."""
    return part.dtype is not None and (part.kind != SCALAR or part.dtype.kind in "iufc")


def _numbers(size: int, pieces: Pieces) -> np.ndarray | None:
    first = pieces[0][1]
    if not _is_number(first):
        return None
    dtypes = [part.dtype for _, part, _ in pieces if part.dtype is not None]
    if any(part.dtype is None or part.shape != first.shape for _, part, _ in pieces):
        return None
    is_mixed = any(dtype != first.dtype for dtype in dtypes)
    if is_mixed and any(dtype.kind not in "biuf" for dtype in dtypes):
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


def _store_exactly(array: np.ndarray, where: Where, column: np.ndarray) -> bool:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)
        array[where] = column
    # As Python numbers, which compare integers with floats without rounding either.
    stored = array[where].astype(object)
    given = column.astype(object)
    return bool(np.all((stored == given) | ((stored != stored) & (given != given))))
