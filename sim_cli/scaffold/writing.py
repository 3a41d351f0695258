"""Writes a set of files, either all or none, and over nothing."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Mapping

from sim_protocol.errors import ConfigError


def write_new_files(folder: Path, files: Mapping[str, bytes | Path]) -> None:
    """Writes each file under `folder`, from its bytes or as a copy of another. Scripts become executable.

    Raises:
        ConfigError: if one of them exists or cannot be written. Then nothing has changed.
    """
    if taken := [name for name in files if os.path.lexists(folder / name)]:
        others = f", and so do {len(taken) - 1} more of its files" if len(taken) > 1 else ""
        raise ConfigError(f"{folder / taken[0]} exists{others}. Nothing was written; choose another --out")
    try:
        with contextlib.ExitStack() as undo:
            for name, content in files.items():
                _write(folder / name, content, undo)
            undo.pop_all()
    except OSError as error:
        raise ConfigError(f"nothing was written, because of {error.filename or folder}: {error.strerror}") from None


def _write(path: Path, content: bytes | Path, undo: contextlib.ExitStack) -> None:
    for parent in reversed(path.parents):
        if not parent.is_dir():
            parent.mkdir()
            undo.callback(parent.rmdir)
    if isinstance(content, Path):
        mode = content.stat().st_mode & 0o777
        content = content.read_bytes()
    else:
        mode = 0o777 if content.startswith(b"#!") else 0o666
    with open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
        undo.callback(path.unlink)
        file.write(content)
