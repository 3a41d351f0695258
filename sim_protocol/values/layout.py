"""A form, prepared for reading rows. Layouts are cached, so steps pay for bytes alone."""

from __future__ import annotations

import functools
import itertools
import math
import re
import struct
from typing import Any, Callable

import numpy as np
from google.protobuf.message import DecodeError
from gymnasium.spaces import GraphInstance

from sim_protocol.errors import InvalidValueError, ProtocolError
from sim_protocol.limits import MAX_DEPTH, MAX_PARTS_IN_VALUE, MAX_VALUE_BYTES
from sim_protocol.v1.simulator_pb2 import Form, Key
from sim_protocol.values.flatten import DTYPE_KINDS, Signature

_NUMBERS = {Form.BOOL: ("?", "|b1"), Form.INT: ("<q", "<i8"), Form.FLOAT: ("<d", "<f8")}
_SIZED: dict[int, Callable[[bytes], Any]] = {
    Form.STRING: lambda data: data.decode(errors="surrogatepass"),
    Form.BYTES: bytes,
    Form.BIG_INT: lambda data: int.from_bytes(data, "little", signed=True),
}
_CONTAINERS = (Form.LIST, Form.TUPLE, Form.DICT, Form.GRAPH)
_DTYPE = re.compile(rf"[<>|][{DTYPE_KINDS}]\d{{1,8}}(\[\w{{1,8}}\])?", re.ASCII)
# Bounds the caches' memory: larger forms are prepared anew each time.
_CACHED_FORM_BYTES = 16 << 10
_CACHED_FORMS = 256
_SHARED_BUFFER_BYTES = 4 << 10


class Part:
    """A leaf or container, at its offset in the row. `dtype` is set if it can be a column."""

    __slots__ = ("dtype", "items", "keys", "kind", "offset", "parts", "read", "shape", "size", "strides")
    read: Callable[[Any, int], Any]

    def __init__(self, signature: Signature, offset: int) -> None:
        self.kind = kind = signature[0]
        self.offset, self.size, self.parts = offset, 0, 1
        self.dtype: np.dtype[Any] | None = None
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] = ()
        self.items: list[Part] = []
        self.keys: tuple[Any, ...] = ()
        if kind in _CONTAINERS:
            self._hold(signature[1], signature[2])
        elif kind in (Form.ARRAY, Form.SCALAR):
            _, dtype, shape = signature
            self.dtype, self.shape, self.size = dtype, shape, dtype.itemsize * math.prod(shape)
            self.strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
            if kind == Form.ARRAY:
                self.read = lambda data, at: np.ndarray(shape, dtype, data, at + offset).copy()
            else:
                self.read = lambda data, at: np.ndarray((), dtype, data, at + offset)[()]
        elif kind in _NUMBERS:
            unpack = struct.Struct(_NUMBERS[kind][0]).unpack_from
            self.dtype = np.dtype(_NUMBERS[kind][1])
            self.size = self.dtype.itemsize
            self.read = lambda data, at: unpack(data, at + offset)[0]
        elif kind in _SIZED:
            self.size, convert = signature[1], _SIZED[kind]
            end = offset + self.size
            self.read = lambda data, at: convert(bytes(data[at + offset : at + end]))
        else:
            self.read = lambda data, at: None

    def _hold(self, signatures: tuple[Signature, ...], keys: tuple[Any, ...]) -> None:
        self.keys = keys
        for signature in signatures:
            item = Part(signature, self.offset + self.size)
            self.items.append(item)
            self.size += item.size
            self.parts += item.parts
            if self.parts > MAX_PARTS_IN_VALUE:
                raise InvalidValueError(f"it has over {MAX_PARTS_IN_VALUE:,} parts; use an array")
        read_items = _reader_of_all(self.items)
        if self.kind == Form.DICT:
            self.read = lambda data, at: dict(zip(keys, read_items(data, at)))
        else:
            build: Any = {Form.LIST: list, Form.TUPLE: tuple}.get(self.kind, GraphInstance._make)
            self.read = lambda data, at: build(read_items(data, at))

    def by_key(self) -> dict[Any, Part]:
        return dict(zip(self.keys, self.items))


def _reader_of_all(items: list[Part]) -> Callable[[Any, int], Any]:
    """Plain numbers are read in one call, and so are small arrays of one type, which then share a buffer."""
    if not items:
        return lambda data, at: ()
    start, dtype, size = items[0].offset, items[0].dtype, sum(item.size for item in items)
    if all(item.kind in _NUMBERS for item in items):
        unpack = struct.Struct("<" + "".join(_NUMBERS[item.kind][0][-1] for item in items)).unpack_from
        return lambda data, at: unpack(data, at + start)
    if dtype is not None and size < _SHARED_BUFFER_BYTES and all(_is_vector(item, dtype) for item in items):
        ends = list(itertools.accumulate(item.shape[0] for item in items))
        spans, count = [slice(*span) for span in zip([0, *ends], ends)], ends[-1]
        return lambda data, at: map(np.frombuffer(data, dtype, count, at + start).copy().__getitem__, spans)
    readers = [item.read for item in items]
    return lambda data, at: [read(data, at) for read in readers]


def _is_vector(part: Part, dtype: Any) -> bool:
    return len(part.shape) == 1 and part.size > 0 and part.dtype == dtype


class Layout:
    def __init__(self, signature: Signature, form: bytes) -> None:
        self.form = form
        self.root = Part(signature, 0)
        self.size = self.root.size
        # What users of this layout have worked out about it, such as that it fits a space.
        self.notes: dict[Any, Any] = {}
        if self.size > MAX_VALUE_BYTES:
            raise InvalidValueError(f"it takes {self.size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}")


_by_signature: dict[Signature, Layout] = {}


def layout_of(signature: Signature) -> Layout:
    """The layout of a value that is about to be sent."""
    layout = _by_signature.get(signature)
    if layout is None:
        form = Form()
        _write_form(signature, form)
        layout = Layout(signature, form.SerializeToString())
        if len(layout.form) <= _CACHED_FORM_BYTES:
            if len(_by_signature) >= _CACHED_FORMS:
                _by_signature.clear()
            _by_signature[signature] = layout
    return layout


def parse_layout(form: bytes) -> Layout:
    """The layout of a form that came from the other side."""
    return _parse_cached(form) if len(form) <= _CACHED_FORM_BYTES else _parse(form)


def _parse(form: bytes) -> Layout:
    if len(form) > 32 * MAX_PARTS_IN_VALUE:
        raise ProtocolError(f"a form of {len(form):,} bytes is too large")
    try:
        return Layout(_read_form(Form.FromString(form), 0, [MAX_PARTS_IN_VALUE]), form)
    except (DecodeError, InvalidValueError, UnicodeError) as error:
        raise ProtocolError(f"bad form: {error}") from None


_parse_cached = functools.lru_cache(_CACHED_FORMS)(_parse)


def _write_form(signature: Signature, form: Form) -> None:
    form.kind = kind = signature[0]
    if kind in _CONTAINERS:
        for item in signature[1]:
            _write_form(item, form.items.add())
        form.keys.extend(pack_key(key) for key in signature[2])
    elif kind in (Form.ARRAY, Form.SCALAR):
        form.dtype = signature[1].str
        form.shape.extend(signature[2])
    elif kind in _SIZED:
        form.length = signature[1]


def _read_form(form: Form, depth: int, parts_left: list[int]) -> Signature:
    kind = form.kind
    if kind in _CONTAINERS:
        parts_left[0] -= len(form.items)
        if depth >= MAX_DEPTH or parts_left[0] < 0:
            raise ProtocolError(f"a form nests over {MAX_DEPTH} deep, or has over {MAX_PARTS_IN_VALUE:,} parts")
        keys = tuple(unpack_key(key) for key in form.keys) if kind == Form.DICT else ()
        if kind == Form.DICT and not len(set(keys)) == len(keys) == len(form.items):
            raise ProtocolError("a DICT needs one distinct key for each item")
        if kind == Form.GRAPH and len(form.items) != 3:
            raise ProtocolError("a GRAPH needs three items")
        return (kind, tuple(_read_form(item, depth + 1, parts_left) for item in form.items), keys)
    if kind in (Form.ARRAY, Form.SCALAR):
        return (kind, parse_dtype(form.dtype), parse_shape(form.shape) if kind == Form.ARRAY else ())
    if kind in _SIZED:
        return (kind, form.length)
    if kind in _NUMBERS or kind == Form.NONE:
        return (kind,)
    raise ProtocolError(f"unknown kind of form: {kind}")


def parse_dtype(text: str) -> np.dtype[Any]:
    # The pattern keeps out object and record types, which would turn bytes into pointers.
    try:
        if _DTYPE.fullmatch(text) and np.dtype(text).itemsize:
            return np.dtype(text)
    except (TypeError, ValueError):
        pass
    raise ProtocolError(f'unknown dtype {text[:40]!r}; write it like "<f4"')


def parse_shape(sizes: Any) -> tuple[int, ...]:
    # NumPy allows 32 dimensions, and a batch adds one. An empty array's other sizes count too.
    if len(sizes) > 31 or math.prod(size or 1 for size in sizes) > MAX_VALUE_BYTES:
        raise ProtocolError(f"the shape {tuple(sizes[:32])} is too large")
    return tuple(sizes)


def pack_key(key: Any) -> Key:
    if isinstance(key, (int, np.integer)):
        return Key(number=int(key))
    if isinstance(key, str):
        return Key(name=key.encode(errors="backslashreplace").decode())
    raise InvalidValueError(f"the key {key!r} is neither a str nor an int")


def unpack_key(key: Key) -> str | int:
    return key.number if key.HasField("number") else key.name
