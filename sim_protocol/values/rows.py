"""Batches of values of one form, and single values."""

from __future__ import annotations

from typing import Any, Sequence

import numpy as np

from sim_protocol.errors import InvalidValueError, ProtocolError
from sim_protocol.limits import MAX_PARTS_IN_BATCH
from sim_protocol.v1.simulator_pb2 import Value
from sim_protocol.values.flatten import flatten, prune
from sim_protocol.values.layout import Layout, Part, layout_of, parse_layout


class Rows:
    __slots__ = ("count", "data", "layout")

    def __init__(self, layout: Layout, data: Any, count: int) -> None:
        self.layout, self.data, self.count = layout, data, count

    @classmethod
    def of(cls, value: Any, name: str = "value") -> Rows:
        chunks: list[Any] = []
        try:
            return cls(layout_of(flatten(value, chunks)), b"".join(chunks), 1)
        except InvalidValueError as error:
            culprits: dict[str, str] = {}
            prune(value, name, culprits)
            path, reason = next(iter(culprits.items()), (name, str(error)))
            raise InvalidValueError(f"{path} cannot be sent: {reason}") from None

    @classmethod
    def parse(cls, form: bytes, data: Any, count: int) -> Rows:
        layout = parse_layout(form)
        if len(data) != layout.size * count:
            raise ProtocolError(f"{count} rows of this form take {layout.size * count} bytes, but {len(data)} came")
        if layout.root.parts * count > MAX_PARTS_IN_BATCH:
            raise ProtocolError(f"a batch has over {MAX_PARTS_IN_BATCH:,} parts")
        return cls(layout, data, count)

    def values(self, part: Part | None = None) -> list[Any]:
        """Each row's value, or that part of it, with the types that were sent."""
        read, data, size = (part or self.layout.root).read, self.data, self.layout.size
        try:
            return [read(data, row * size) for row in range(self.count)]
        except (ValueError, SystemError) as error:  # NumPy gives the latter for bad code points.
            raise ProtocolError(f"a value is unreadable: {error}") from None

    def column(self, part: Part) -> np.ndarray[Any, Any]:
        """A read-only view of one numeric leaf across all rows."""
        assert part.dtype is not None
        if not part.size:
            return np.empty((self.count, *part.shape), part.dtype)
        strides = (self.layout.size, *part.strides)
        return np.ndarray((self.count, *part.shape), part.dtype, self.data, part.offset, strides)

    def take(self, rows: Sequence[int]) -> Rows:
        size, data = self.layout.size, self.data
        return Rows(self.layout, b"".join([data[r * size : (r + 1) * size] for r in rows]), len(rows))


def pack_value(value: Any, name: str = "value") -> Value:
    rows = Rows.of(value, name)
    return Value(form=rows.layout.form, row=rows.data)


def unpack_value(value: Value) -> Any:
    return Rows.parse(value.form, value.row, 1).values()[0]
