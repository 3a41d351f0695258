"""Splits a value into its signature and its bytes, in one pass.

A signature is a Form as nested tuples, which are far cheaper to build and compare than messages:
`(kind,)`, `(kind, length)`, `(kind, dtype, shape)` or `(kind, items, keys)`.
"""

from __future__ import annotations

import struct
from typing import Any, Tuple

import numpy as np
from gymnasium.spaces import GraphInstance

from sim_protocol.errors import InvalidValueError
from sim_protocol.limits import MAX_DEPTH
from sim_protocol.v1.simulator_pb2 import Form
from sim_protocol.values.plain import is_plain_key, to_plain, with_plain_keys

Signature = Tuple[Any, ...]

# From this size on an array is lent, not copied: use the chunks before the simulator runs again.
LENT_BYTES = 1 << 16
DTYPE_KINDS = "biufcmMSU"

# Reading a protobuf enum costs as much as flattening a leaf.
SCALAR, ARRAY, LIST, TUPLE, DICT = Form.SCALAR, Form.ARRAY, Form.LIST, Form.TUPLE, Form.DICT
_NONE, _BOOL, _INT, _FLOAT = (Form.NONE,), (Form.BOOL,), (Form.INT,), (Form.FLOAT,)
_EMPTY_DICT = (DICT, (), ())
_ndarray = np.ndarray
_pack_int, _pack_float = struct.Struct("<q").pack, struct.Struct("<d").pack
_NUMPY_NUMBERS = {
    np.dtype(code).type: (SCALAR, np.dtype(code), ()) for code in np.typecodes["All"] if code in "?bhilqBHILQefdgFDG"
}


def flatten(value: Any, chunks: list[Any], depth: int = 0) -> Signature:
    """Appends the value's row to `chunks`."""
    return _flatten_each((value,), chunks, depth)[0]


def _flatten_each(values: Any, chunks: list[Any], depth: int) -> tuple[Signature, ...]:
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
            signatures.append(_flatten_other(value, kind, chunks, depth))
    return tuple(signatures)


def _flatten_other(value: Any, kind: type, chunks: list[Any], depth: int) -> Signature:
    if kind is int:
        return _sized(Form.BIG_INT, value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True), chunks)
    elif kind is str:
        return _sized(Form.STRING, value.encode(errors="surrogatepass"), chunks)
    elif value is None:
        return _NONE
    elif kind is bytes:
        return _sized(Form.BYTES, value, chunks)

    if depth >= MAX_DEPTH:
        raise InvalidValueError(f"it nests more than {MAX_DEPTH} deep, or contains itself")
    depth += 1
    if kind is dict:
        if not value:
            return _EMPTY_DICT
        for key in value:
            if type(key) is not str and not is_plain_key(key):
                value = with_plain_keys(value)
                break
        return (DICT, _flatten_each(value.values(), chunks, depth), tuple(value))
    if kind is tuple or kind is list or kind is GraphInstance:
        container = TUPLE if kind is tuple else LIST if kind is list else Form.GRAPH
        return (container, _flatten_each(value, chunks, depth), ())
    if isinstance(value, np.generic) and value.dtype.kind in DTYPE_KINDS and value.dtype.itemsize:
        chunks.append(value.tobytes())
        return (SCALAR, value.dtype, ())
    return flatten(to_plain(value), chunks, depth)


def _sized(kind: int, data: bytes, chunks: list[Any]) -> Signature:
    chunks.append(data)
    return (kind, len(data))


def prune(value: Any, path: str, dropped: dict[str, str], parents: tuple[int, ...] = ()) -> Any:
    """Returns the value without the entries that cannot be sent, and notes why by path."""
    try:
        flatten(value, [], len(parents) + 1)
        return value
    except InvalidValueError as error:
        reason = str(error)
    if id(value) not in parents and len(parents) < 8:
        try:
            mapping = value if type(value) is dict else to_plain(value)
        except InvalidValueError:
            mapping = None
        if type(mapping) is dict:
            inside = (*parents, id(value))
            try:
                entries = with_plain_keys(mapping).items()
                kept = {key: prune(item, f"{path}[{key!r}]", dropped, inside) for key, item in entries}
                return {key: item for key, item in kept.items() if item is not _DROPPED}
            except InvalidValueError as error:
                reason = str(error)
    dropped[path] = reason
    return _DROPPED if parents else {}


_DROPPED = object()
