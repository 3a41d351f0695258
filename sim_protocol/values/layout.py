"""A form, prepared for reading rows. Layouts are cached, so steps pay for bytes alone."""

from __future__ import annotations

import itertools
import math
import re
import struct
from typing import Callable, Hashable, Iterable, Sequence

import numpy as np
from google.protobuf.message import DecodeError
from gymnasium.spaces import GraphInstance

from sim_protocol.errors import InvalidValueError, ProtocolError
from sim_protocol.limits import MAX_DEPTH, MAX_FORM_BYTES, MAX_PARTS_IN_VALUE, MAX_VALUE_BYTES
from sim_protocol.v1.simulator_pb2 import Form, Key
from sim_protocol.values.flatten import DTYPE_KINDS, Buffer, Signature

# Each reads from a buffer, given where the row starts.
Reader = Callable[[Buffer, int], object]
_ItemsReader = Callable[[Buffer, int], Iterable[object]]

_NUMBERS = {Form.BOOL: ("?", "|b1"), Form.INT: ("<q", "<i8"), Form.FLOAT: ("<d", "<f8")}
_SIZED: dict[int, Callable[[bytes], object]] = {
    Form.STRING: lambda data: data.decode(errors="surrogatepass"),
    Form.BYTES: bytes,
    Form.BIG_INT: lambda data: int.from_bytes(data, "little", signed=True),
}
_CONTAINERS = (Form.LIST, Form.TUPLE, Form.DICT, Form.GRAPH)
_BUILDERS: dict[int, Callable[[Iterable[object]], object]] = {
    Form.LIST: list,
    Form.TUPLE: tuple,
    Form.GRAPH: GraphInstance._make,
}
_DTYPE = re.compile(rf"[<>|][{DTYPE_KINDS}]\d{{1,8}}(\[\w{{1,8}}\])?", re.ASCII)
# A layout takes up to 200 times the bytes of its form.
_CACHED_FORM_BYTES = 128 << 10
_SHARED_BUFFER_BYTES = 4 << 10
_LONG_LIST = 16


class Part:
    """A leaf or container, at its offset in the row. `dtype` is set if it can be a column."""

    __slots__ = ("_items", "_repeated", "dtype", "keys", "kind", "offset", "parts", "read", "shape", "size", "strides")
    read: Reader

    def __init__(self, signature: Signature, offset: int) -> None:
        self.kind = kind = signature[0]
        self.offset = offset
        self.size = 0
        self.parts = 1
        self.dtype: np.dtype | None = None
        self.shape: tuple[int, ...] = ()
        self.strides: tuple[int, ...] = ()
        self.keys: tuple[str | int, ...] = ()
        self._items: list[Part] = []
        self._repeated: tuple[Signature, int] | None = None
        if kind in _CONTAINERS:
            self._hold(signature[1], signature[2])
        elif kind in (Form.ARRAY, Form.SCALAR):
            self._hold_array(signature[1], signature[2])
        elif kind in _NUMBERS:
            unpack = struct.Struct(_NUMBERS[kind][0]).unpack_from
            self.dtype = np.dtype(_NUMBERS[kind][1])
            self.size = self.dtype.itemsize
            self.read = lambda data, at: unpack(data, at + offset)[0]
        elif kind in _SIZED:
            self.size = signature[1]
            convert = _SIZED[kind]
            end = offset + self.size
            self.read = lambda data, at: convert(bytes(data[at + offset : at + end]))
        else:
            self.read = lambda data, at: None

    @property
    def items(self) -> list[Part]:
        """A container's members. Those of a long list of one form are made only when asked for."""
        if self._repeated:
            signature, count = self._repeated
            self._items = [Part(signature, self.offset + index * (self.size // count)) for index in range(count)]
            self._repeated = None
        return self._items

    def by_key(self) -> dict[str | int, Part]:
        """A dict's members."""
        return dict(zip(self.keys, self.items))

    def _hold_array(self, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        offset = self.offset
        self.dtype = dtype
        self.shape = shape
        self.size = dtype.itemsize * math.prod(shape)
        self.strides = tuple(dtype.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        if self.kind == Form.ARRAY:
            self.read = lambda data, at: np.ndarray(shape, dtype, data, at + offset).copy()
        else:
            self.read = lambda data, at: np.ndarray((), dtype, data, at + offset)[()]

    def _hold(self, signatures: tuple[Signature, ...], keys: tuple[str | int, ...]) -> None:
        self.keys = keys
        if _is_repeated(signatures):
            first = Part(signatures[0], self.offset)
            self._repeated = signatures[0], len(signatures)
            self._add(first, len(signatures))
            read_items = _reader_of_repeats(first, len(signatures))
        else:
            for signature in signatures:
                self._items.append(Part(signature, self.offset + self.size))
                self._add(self._items[-1], 1)
            read_items = _reader_of_all(self._items)
        if self.kind == Form.DICT:
            self.read = (lambda data, at: dict(zip(keys, read_items(data, at)))) if keys else (lambda data, at: {})
        else:
            build = _BUILDERS[self.kind]
            self.read = lambda data, at: build(read_items(data, at))

    def _add(self, item: Part, times: int) -> None:
        self.size += item.size * times
        self.parts += item.parts * times
        if self.parts > MAX_PARTS_IN_VALUE:
            raise InvalidValueError(f"it has over {MAX_PARTS_IN_VALUE:,} parts; use an array")


def _is_repeated(signatures: tuple[Signature, ...]) -> bool:
    return len(signatures) > _LONG_LIST and signatures.count(signatures[0]) == len(signatures)


def _reader_of_repeats(first: Part, count: int) -> _ItemsReader:
    if first.kind in _NUMBERS:
        unpack = struct.Struct(f"<{count}{_NUMBERS[first.kind][0][-1]}").unpack_from
        return lambda data, at: unpack(data, at + first.offset)
    return lambda data, at: [first.read(data, at + index * first.size) for index in range(count)]


def _reader_of_all(items: list[Part]) -> _ItemsReader:
    """Plain numbers are read in one call, and so are small arrays of one type, which then share a buffer."""
    if not items:
        return lambda data, at: ()
    start = items[0].offset
    dtype = items[0].dtype
    size = sum(item.size for item in items)
    if all(item.kind in _NUMBERS for item in items):
        unpack = struct.Struct("<" + "".join(_NUMBERS[item.kind][0][-1] for item in items)).unpack_from
        return lambda data, at: unpack(data, at + start)
    if dtype is not None and size < _SHARED_BUFFER_BYTES and all(_is_vector(item, dtype) for item in items):
        ends = list(itertools.accumulate(item.shape[0] for item in items))
        spans = [slice(*span) for span in zip([0, *ends], ends)]
        count = ends[-1]
        return lambda data, at: map(np.frombuffer(data, dtype, count, at + start).copy().__getitem__, spans)
    readers = [item.read for item in items]
    return lambda data, at: [read(data, at) for read in readers]


def _is_vector(part: Part, dtype: np.dtype) -> bool:
    return len(part.shape) == 1 and part.size > 0 and part.dtype == dtype


class Layout:
    """A form's bytes, and its parts."""

    def __init__(self, signature: Signature, form: bytes) -> None:
        self.form = form
        self.root = Part(signature, 0)
        self.size = self.root.size
        if self.size > MAX_VALUE_BYTES:
            raise InvalidValueError(f"it takes {self.size:,} bytes, and the limit is {MAX_VALUE_BYTES:,}")


class _Cache:
    """Recent layouts. It is emptied once their forms together are too large, as with a list that grows."""

    def __init__(self) -> None:
        self.layouts: dict[Hashable, Layout] = {}
        self._form_bytes = 0

    def add(self, key: Hashable, layout: Layout) -> Layout:
        if self._form_bytes > _CACHED_FORM_BYTES:
            self.layouts.clear()
            self._form_bytes = 0
        self._form_bytes += len(layout.form) + 16
        self.layouts[key] = layout
        return layout


_by_signature = _Cache()
_by_form = _Cache()


def layout_of(signature: Signature) -> Layout:
    """The layout of a value that is about to be sent. It keeps every limit that the receiver will check."""
    return _by_signature.layouts.get(signature) or _by_signature.add(signature, _prepare(signature))


def parse_layout(form: bytes) -> Layout:
    """The layout of a form that came from the other side."""
    return _by_form.layouts.get(form) or _by_form.add(form, _parse(form))


def _prepare(signature: Signature) -> Layout:
    layout = Layout(signature, b"")  # First, since it limits the parts.
    form = Form()
    try:
        _write_form(signature, form)
    except ProtocolError as error:
        raise InvalidValueError(str(error)) from None
    layout.form = form.SerializeToString()
    if len(layout.form) > MAX_FORM_BYTES:
        raise InvalidValueError(f"its keys and shapes take over {MAX_FORM_BYTES:,} bytes")
    return layout


def _parse(form: bytes) -> Layout:
    if len(form) > MAX_FORM_BYTES:
        raise ProtocolError(f"a form of {len(form):,} bytes is too large")
    try:
        return Layout(_read_form(Form.FromString(form), 0, [MAX_PARTS_IN_VALUE]), form)
    except (DecodeError, InvalidValueError, UnicodeError) as error:
        raise ProtocolError(f"bad form: {error}") from None


def _write_form(signature: Signature, form: Form) -> None:
    form.kind = kind = signature[0]
    if kind in _CONTAINERS:
        if _is_repeated(signature[1]):
            one = Form()
            _write_form(signature[1][0], one.items.add())
            form.MergeFromString(one.SerializeToString() * len(signature[1]))
        else:
            for item in signature[1]:
                _write_form(item, form.items.add())
        form.keys.extend(pack_key(key) for key in signature[2])
        if len({unpack_key(key) for key in form.keys}) < len(form.keys):
            raise InvalidValueError("its keys are not distinct as UTF-8")
    elif kind in (Form.ARRAY, Form.SCALAR):
        form.dtype = parse_dtype(signature[1].str).str
        form.shape.extend(parse_shape(signature[2]))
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


def parse_dtype(text: str) -> np.dtype:
    """A dtype as the protocol writes it."""
    # The pattern keeps out object and record types, which would turn bytes into pointers.
    try:
        if _DTYPE.fullmatch(text) and np.dtype(text).itemsize:
            return np.dtype(text)
    except (TypeError, ValueError):
        pass
    raise ProtocolError(f'unknown dtype {text[:40]!r}; write it like "<f4"')


def parse_shape(sizes: Sequence[int]) -> tuple[int, ...]:
    """A shape that NumPy can hold."""
    # NumPy allows 32 dimensions, and a batch adds one. An empty array's other sizes count too.
    if len(sizes) > 31 or math.prod(size or 1 for size in sizes) > MAX_VALUE_BYTES:
        raise ProtocolError(f"the shape {tuple(sizes[:32])} is too large")
    return tuple(sizes)


def pack_key(key: object) -> Key:
    """A dict's key as a message."""
    if isinstance(key, (int, np.integer)):
        return Key(number=int(key))
    if isinstance(key, str):
        return Key(name=key.encode(errors="backslashreplace").decode())
    raise InvalidValueError(f"the key {key!r} is neither a str nor an int")


def unpack_key(key: Key) -> str | int:
    """A dict's key from its message."""
    return key.number if key.HasField("number") else key.name
