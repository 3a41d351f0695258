"""Where the output of a server that was started for you goes."""

from __future__ import annotations

import contextlib
import sys
from pathlib import Path

from sim_protocol.text import printable


def write_output(line: str, path: str | None) -> None:
    """Appends a line to the file `simulator_log`, or else to this process's standard error."""
    line = printable(line)
    with contextlib.suppress(OSError, ValueError):  # A full disk costs only lines.
        if path is None:
            print(line, file=sys.stderr, flush=True)
            return
        file = Path(path).expanduser()
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("a", encoding="utf-8") as log:
            print(line, file=log)
