"""A folder of Parquet files that is readable at every moment, even if the writer is killed."""

from __future__ import annotations

import os
import time
import uuid
from pathlib import Path

import pyarrow as pa
from pyarrow import parquet

# A file is written again, with more rows, until it is this large. So slow simulators do not leave countless small ones.
_FULL_BYTES = 2 << 20


class ParquetFiles:
    """Appends rows. A file gets its name only once it is whole, and no other writer's file is ever replaced."""

    def __init__(self, folder: Path, max_rows: int | None) -> None:
        self._folder = folder
        self._max_rows = max_rows
        self._prefix = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:8]}"
        self._number = 0
        self._last: pa.Table | None = None  # the rows of the file that still has room

    def append(self, rows: pa.Table) -> None:
        """Writes rows.

        Raises:
            OSError: if they cannot be written. The earlier ones stay.
        """
        if self._last is not None:
            rows = pa.concat_tables([self._last, rows]).combine_chunks()
        while rows.num_rows:
            part = rows.slice(0, self._max_rows)
            rows = rows.slice(part.num_rows)
            self._write(part)
            self._last = part
            if part.num_rows == self._max_rows or part.nbytes >= _FULL_BYTES:
                self._number += 1
                self._last = None

    def _write(self, rows: pa.Table) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        unfinished = self._folder / f".{self._prefix}.tmp"  # Readers skip names that start with a dot.
        with unfinished.open("wb") as file:
            # Both would go through every image once more, and gain nothing.
            parquet.write_table(rows, file, use_dictionary=False, write_statistics=False)
            file.flush()
            os.fsync(file.fileno())
        unfinished.replace(self._folder / f"{self._prefix}-{self._number:06d}.parquet")
