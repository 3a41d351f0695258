"""Notices when a simulator's source files change under a running server."""

from __future__ import annotations

import json
import logging

log = logging.getLogger(__name__)


class SourceWatch:
    """Compares what each new worker has imported with what the first did."""

    def __init__(self) -> None:
        self._first: dict[str, int] = {}
        self._logged: set[tuple[str, int]] = set()

    def notices(self, report: bytes) -> list[str]:
        """A warning for each file in a worker's report that has changed."""
        notices = []
        for file, checksum in json.loads(report).items():
            if self._first.setdefault(file, checksum) != checksum:
                name = file.encode(errors="backslashreplace").decode()
                notices.append(
                    f"{name} has changed since this server first loaded it. New instances run the new code, "
                    "and older ones the old. Restart the server to run only one"
                )
                if (file, checksum) not in self._logged:
                    self._logged.add((file, checksum))
                    log.warning("%s", notices[-1])
        return notices
