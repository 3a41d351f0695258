"""What one test of `remote-sim check` comes to."""

from __future__ import annotations

from typing import NamedTuple


class Finding(NamedTuple):
    """One line of the report."""

    name: str
    outcome: str  # "ok", "FAIL" or "skip"
    detail: str


class FailedError(Exception):
    """The test failed. The message says what to change."""


class SkippedError(Exception):
    """The test cannot be run. The message says why."""
