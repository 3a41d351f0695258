"""Reads the files that users name."""

from __future__ import annotations

from pathlib import Path

from sim_protocol.errors import ConfigError


def read_file(path: str, what: str) -> bytes:
    """The file's bytes, or a ConfigError that says what it was for."""
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None
