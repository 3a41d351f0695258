"""Splits a value into its signature and its bytes, in one pass.

A signature is a Form as nested tuples, which are far cheaper to build and compare than messages:
`(kind,)`, `(kind, length)`, `(kind, dtype, shape)` or `(kind, items, keys)`.
"""

from __future__ import annotations

import struct
from typing import Callable, Iterable, List, Tuple, Union

import numpy as np
from gymnasium.spaces import GraphInstance

from sim_protocol.errors import InvalidValueError
from sim_protocol.limits import MAX_DEPTH, MAX_PARTS_IN_VALUE
from sim_protocol.v1.simulator_pb2 import Form
from sim_protocol.values.plain import is_plain_key, to_numbers, to_plain, with_plain_keys

# Its members depend on its kind, so they have no one type.
Signature = tuple
Buffer = Union[bytes, bytearray, memoryview]
Chunks = List[Buffer]
# The ids of the containers around a value, outermost first.
_Parents = Tuple[int, ...]
_Convert = Callable[[object], object]

# From this size on an array is lent, not copied: use the chunks before the simulator runs again.
LENT_BYTES = 1 << 16
DTYPE_KINDS = "biufcmMSU"

# Reading a protobuf enum costs as much as flattening a leaf.
SCALAR = Form.SCALAR
ARRAY = Form.ARRAY
LIST = Form.LIST
TUPLE = Form.TUPLE
DICT = Form.DICT
_NONE = (Form.NONE,)
_BOOL = (Form.BOOL,)
_INT = (Form.INT,)
_FLOAT = (Form.FLOAT,)
_EMPTY_DICT = (DICT, (), ())
_ndarray = np.ndarray
_pack_int = struct.Struct("<q").pack
_pack_float = struct.Struct("<d").pack
_NUMPY_NUMBERS = {
    np.dtype(code).type: (SCALAR, np.dtype(code), ()) for code in np.typecodes["All"] if code in "?bhilqBHILQefdgFDG"
}
_IN_RESULT = (0,)
_PRUNED_DEPTH = 8
_DROPPED = object()


def flatten(value: object, chunks: Chunks, convert: _Convert = to_plain) -> Signature:
    """Appends the value's row to `chunks`. `convert` is for whatever has no form of its own."""
    return _flatten_each((value,), chunks, (), convert)[0]


def flatten_result(result: tuple[object, ...], chunks: Chunks) -> Signature:
    """As `flatten`, for a step's five results. Only the info keeps labels, since the rest are numbers by definition."""
    signatures = _flatten_each(result[:4], chunks, _IN_RESULT, to_numbers)
    signatures.append(_flatten_other(result[4], chunks, _IN_RESULT, to_plain))
    return (TUPLE, tuple(signatures), ())


def _flatten_each(values: Iterable, chunks: Chunks, parents: _Parents, convert: _Convert) -> list[Signature]:
    """The usual leaves are handled in the loop, since a call costs as much as a leaf."""
    signatures: list[Signature] = []
    for value in values:
        kind = type(value)
        if kind is _ndarray and (dtype := value.dtype).kind in DTYPE_KINDS:
            if value.nbytes < LENT_BYTES:
                chunks.append(value.tobytes())
            else:
                chunks.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            signatures.append((ARRAY, dtype, value.shape))
        elif kind is bool:
            chunks.append(b"\1" if value else b"\0")
            signatures.append(_BOOL)
        elif kind is float:
            chunks.append(_pack_float(value))
            signatures.append(_FLOAT)
        elif kind is int and -(2**63) <= value < 2**63:
            chunks.append(_pack_int(value))
            signatures.append(_INT)
        elif kind in _NUMPY_NUMBERS:
            chunks.append(_pack_float(value) if kind is np.float64 else value.tobytes())
            signatures.append(_NUMPY_NUMBERS[kind])
        else:
            signatures.append(_flatten_other(value, chunks, parents, convert))
    return signatures


def _flatten_other(value: object, chunks: Chunks, parents: _Parents, convert: _Convert) -> Signature:
    if type(value) is dict:
        if not value and len(parents) < MAX_DEPTH:
            return _EMPTY_DICT
        inside = _enter(value, chunks, parents)
        for key in value:
            if type(key) is not str and not is_plain_key(key):
                value = with_plain_keys(value)
                break
        return (DICT, tuple(_flatten_each(value.values(), chunks, inside, convert)), tuple(value))
    if type(value) is str:
        return _sized(Form.STRING, value.encode(errors="surrogatepass"), chunks)
    if value is None:
        return _NONE
    if type(value) is bytes:
        return _sized(Form.BYTES, value, chunks)
    if type(value) is int:
        return _sized(Form.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True), chunks)

    inside = _enter(value, chunks, parents)
    if type(value) is tuple:
        return (TUPLE, tuple(_flatten_each(value, chunks, inside, convert)), ())
    if type(value) is list:
        return (LIST, tuple(_flatten_each(value, chunks, inside, convert)), ())
    if type(value) is GraphInstance:
        return (Form.GRAPH, tuple(_flatten_each(value, chunks, inside, convert)), ())
    if isinstance(value, np.generic) and value.dtype.kind in DTYPE_KINDS and value.dtype.itemsize:
        chunks.append(value.tobytes())
        return (SCALAR, value.dtype, ())
    return _flatten_each((convert(value),), chunks, inside, convert)[0]


def _enter(container: object, chunks: Chunks, parents: _Parents) -> _Parents:
    if id(container) in parents:
        raise InvalidValueError("it contains itself")
    if len(parents) >= MAX_DEPTH:
        raise InvalidValueError(f"it nests more than {MAX_DEPTH} deep")
    # Counts the container, so that a few which hold each other many times cannot take for ever.
    chunks.append(b"")
    if len(chunks) > MAX_PARTS_IN_VALUE:
        raise InvalidValueError(f"it has over {MAX_PARTS_IN_VALUE:,} parts; use an array")
    return (*parents, id(container))


def _sized(kind: int, data: bytes, chunks: Chunks) -> Signature:
    chunks.append(data)
    return (kind, len(data))


def prune(value: object, path: str, dropped: dict[str, str]) -> object:
    """Returns the value without the entries that cannot be sent, and notes in `dropped` why, by path."""
    kept = _prune(value, path, dropped, _IN_RESULT, {})
    return {} if kept is _DROPPED else kept


def _prune(value: object, path: str, dropped: dict[str, str], parents: _Parents, opened: dict[int, object]) -> object:
    """`opened` has what was already taken apart. Doing that only once keeps a web of cycles cheap."""
    try:
        _flatten_each((value,), [], parents, to_plain)
        return value
    except InvalidValueError as error:
        reason = str(error)
    if id(value) not in opened and len(parents) <= _PRUNED_DEPTH:
        opened[id(value)] = value
        try:
            mapping = value if type(value) is dict else to_plain(value)
        except InvalidValueError:
            mapping = None
        if type(mapping) is dict:
            inside = (*parents, id(value))
            try:
                entries = with_plain_keys(mapping).items()
            except InvalidValueError as error:
                reason = str(error)
            else:
                kept = {key: _prune(item, f"{path}[{key!r}]", dropped, inside, opened) for key, item in entries}
                return {key: item for key, item in kept.items() if item is not _DROPPED}
    dropped[path] = reason
    return _DROPPED
