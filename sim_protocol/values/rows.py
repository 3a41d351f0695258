"""Batches of values of one form, and single values."""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np

from sim_protocol.errors import InvalidValueError, ProtocolError
from sim_protocol.limits import MAX_PARTS_IN_BATCH
from sim_protocol.v1.simulator_pb2 import Value
from sim_protocol.values.flatten import Buffer, Chunks, flatten, prune
from sim_protocol.values.layout import Layout, Part, layout_of, parse_layout
from sim_protocol.values.plain import to_numbers, to_plain


class Rows:
    """`count` values of one layout in `data`. They lie end to end, unless a wider `stride` is given."""

    __slots__ = ("count", "data", "layout", "stride")

    def __init__(self, layout: Layout, data: Buffer, count: int, stride: int = 0) -> None:
        self.stride = stride or layout.size
        self.layout = layout
        self.data = data
        self.count = count

    @classmethod
    def of(cls, value: object, name: str = "value", convert: Callable[[object], object] = to_plain) -> Rows:
        """One value as a row. An InvalidValueError names, from `name` on, the part that cannot be sent."""
        chunks: Chunks = []
        try:
            return cls(layout_of(flatten(value, chunks, convert)), b"".join(chunks), 1)
        except InvalidValueError as error:
            culprits: dict[str, str] = {}
            prune(value, name, culprits)
            path, reason = next(iter(culprits.items()), (name, str(error)))
            raise InvalidValueError(f"{path} cannot be sent: {reason}") from None

    @classmethod
    def of_action(cls, action: object) -> Rows:
        """One action as a row."""
        return cls.of(action, "action", to_numbers)

    @classmethod
    def parse(cls, form: bytes, data: Buffer, count: int) -> Rows:
        """Rows that came from the other side. Raises a ProtocolError if they do not fit their form."""
        layout = parse_layout(form)
        if len(data) != layout.size * count:
            raise ProtocolError(f"{count} rows of this form take {layout.size * count} bytes, but {len(data)} came")
        if layout.root.parts * count > MAX_PARTS_IN_BATCH:
            raise ProtocolError(f"a batch has over {MAX_PARTS_IN_BATCH:,} parts")
        return cls(layout, data, count)

    def values(self, part: Part | None = None) -> list:
        """Each row's value, or that part of it, with the types that were sent."""
        read = (part or self.layout.root).read
        data = self.data
        stride = self.stride
        try:
            if self.count == 1:
                return [read(data, 0)]
            if part is None and self.layout.root.shape and stride:
                return list(self.column(self.layout.root).copy())
            return [read(data, row * stride) for row in range(self.count)]
        except (ValueError, SystemError) as error:  # NumPy gives the latter for bad code points.
            raise ProtocolError(f"a value is unreadable: {error}") from None

    def column(self, part: Part) -> np.ndarray:
        """A view of one numeric leaf across all rows, which must not be written to."""
        assert part.dtype is not None
        if not part.size:
            return np.empty((self.count, *part.shape), part.dtype)
        strides = (self.stride, *part.strides)
        return np.ndarray((self.count, *part.shape), part.dtype, self.data, part.offset, strides)

    def take(self, rows: Sequence[int]) -> Rows:
        """A copy of those rows."""
        size = self.layout.size
        data = self.data
        stride = self.stride
        return Rows(self.layout, b"".join([data[row * stride : row * stride + size] for row in rows]), len(rows))


def pack_value(value: object, name: str = "value") -> Value:
    """One value as a message."""
    rows = Rows.of(value, name)
    return Value(form=rows.layout.form, row=bytes(rows.data))


def unpack_value(value: Value) -> object:
    """The value in a message."""
    return Rows.parse(value.form, value.row, 1).values()[0]


def unpack_dict(value: Value, name: str) -> dict:
    """The dict in a message, which is empty if the message is."""
    found = unpack_value(value)
    if not isinstance(found, (dict, type(None))):
        raise InvalidValueError(f"{name}: expected a dict, got {type(found).__name__}")
    return found or {}
