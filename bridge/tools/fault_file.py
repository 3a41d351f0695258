"""What an episode was given, so that a fault can be replayed."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any, Iterator

from google.protobuf.message import DecodeError

from sim_protocol.errors import ConfigError, ProtocolError
from sim_protocol.files import read_file
from sim_protocol.v1.simulator_pb2 import Value
from sim_protocol.values.layout import Layout
from sim_protocol.values.rows import Rows, pack_value, unpack_value

FORMAT = 1
# An episode may never end, so its record must.
_MAX_BYTES = 16 << 20
_RUN_COST_BYTES = 256


class ActionLog:
    __slots__ = ("_room", "_runs", "options", "seed")

    def __init__(self, seed: int, options: Any) -> None:
        self.seed, self.options = seed, options
        self._runs: list[list[Any]] = []  # layout, count and rows of consecutive actions of one form
        self._room = _MAX_BYTES

    def add(self, layout: Layout, row: Any) -> None:
        self._room -= layout.size
        if self._room >= 0:
            if not self._runs or self._runs[-1][0] is not layout:
                self._runs.append([layout, 0, bytearray()])
                self._room -= _RUN_COST_BYTES
            run = self._runs[-1]
            run[1] += 1
            run[2] += row

    def save(self, folder: str, init: Any, error: Exception, allows_infinity: bool) -> Path:
        record = {
            "format": FORMAT,
            "seed": self.seed,
            "options": self.options,
            "init": init,
            "error": str(error),
            "actions": [(layout.form, count, bytes(rows)) for layout, count, rows in self._runs],
            "allows_infinity": allows_infinity,
            "is_whole": self._room >= 0,
        }
        path = Path(folder).expanduser() / f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}-seed{self.seed}.fault"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600, exist_ok=False)  # `init` may hold a secret.
        path.write_bytes(pack_value(record).SerializeToString())
        return path


def load_fault(path: str) -> dict[str, Any]:
    try:
        record = unpack_value(Value.FromString(read_file(path, "fault file")))
    except (DecodeError, ProtocolError):
        record = None
    if not isinstance(record, dict) or record.get("format") != FORMAT:
        raise ConfigError(f"{path} is not a fault file of this version of remote-sim")
    return record


def recorded_actions(record: dict[str, Any]) -> Iterator[Any]:
    for form, count, rows in record["actions"]:
        yield from Rows.parse(form, rows, count).values()
