"""What an episode was given, so that a fault can be replayed."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Iterator, NamedTuple, TypedDict, cast

from google.protobuf.message import DecodeError

from sim_protocol.errors import ConfigError, ProtocolError
from sim_protocol.files import read_file
from sim_protocol.v1.simulator_pb2 import Value
from sim_protocol.values.flatten import Buffer
from sim_protocol.values.layout import Layout
from sim_protocol.values.rows import Rows, pack_value, unpack_value

FORMAT = 1
# An episode may never end, so its record must.
_MAX_BYTES = 16 << 20
_RUN_COST_BYTES = 256


class FaultRecord(TypedDict):
    """What a fault file holds, as one serialized Value."""

    format: int
    seed: int
    options: object
    init: dict | None
    error: str
    actions: list[tuple[bytes, int, bytes]]  # the form, count and rows of consecutive actions of one form
    allows_infinity: bool
    is_whole: bool


class FaultFile(NamedTuple):
    """A fault file that is yet to be written."""

    name: str
    data: bytes

    def path_in(self, folder: str) -> Path:
        return Path(folder).expanduser() / self.name

    def save(self, folder: str) -> None:
        path = self.path_in(folder)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600, exist_ok=False)  # `init` may hold a secret.
        path.write_bytes(self.data)


class _Run:
    __slots__ = ("count", "layout", "rows")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.count = 0
        self.rows = bytearray()


class ActionLog:
    """One episode's seed, options and actions."""

    __slots__ = ("_room", "_runs", "options", "seed")

    def __init__(self, seed: int, options: object) -> None:
        self.seed = seed
        self.options = options
        self._runs: list[_Run] = []
        self._room = _MAX_BYTES

    def add(self, layout: Layout, row: Buffer) -> None:
        self._room -= layout.size
        if self._room >= 0:
            if not self._runs or self._runs[-1].layout is not layout:
                self._runs.append(_Run(layout))
                self._room -= _RUN_COST_BYTES
            run = self._runs[-1]
            run.count += 1
            run.rows += row

    def as_file(self, init: dict | None, error: Exception, allows_infinity: bool) -> FaultFile:
        """The fault file for an episode that ended in that error."""
        record = FaultRecord(
            format=FORMAT,
            seed=self.seed,
            options=self.options,
            init=init,
            error=str(error),
            actions=[(run.layout.form, run.count, bytes(run.rows)) for run in self._runs],
            allows_infinity=allows_infinity,
            is_whole=self._room >= 0,
        )
        name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-seed{self.seed}.fault"
        return FaultFile(name, pack_value(record).SerializeToString())


def load_fault(path: str) -> FaultRecord:
    """Reads a fault file, or raises a ConfigError."""
    try:
        record = unpack_value(Value.FromString(read_file(path, "fault file")))
    except (DecodeError, ProtocolError):
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ConfigError(f"{path} is not a fault file of this version of remote-sim")
    return cast(FaultRecord, record)


def recorded_actions(record: FaultRecord) -> Iterator[object]:
    """The record's actions, in order."""
    for form, count, rows in record["actions"]:
        yield from Rows.parse(form, rows, count).values()
