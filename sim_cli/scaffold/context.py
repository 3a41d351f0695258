"""The build context: the folder from which Docker takes the files of an image."""

from __future__ import annotations

import os
import re
from pathlib import Path

from sim_protocol.errors import ConfigError

# A Dockerfile or a Compose file would read these as variables, wildcards or quotes.
_UNSAFE = re.compile(r"""[$*?\[\]\\"']""")


class Context:
    """The current folder if `out` is inside it, so that a build sees later edits. Otherwise `out`, with copies."""

    def __init__(self, out: Path) -> None:
        self._here = Path.cwd()
        self._out = out.resolve()
        self.folder = self._here if _is_inside(self._out, self._here) else self._out
        # The user's files that must be copied into `out`, by their paths there.
        self.copies: dict[str, Path] = {}

    def seen_from_out(self) -> str:
        """The context's path, relative to `out`."""
        return Path(os.path.relpath(self.folder, self._out)).as_posix()

    def written(self, name: str) -> str:
        """The path in the context of a file that is written to `out`."""
        return _plain((self._out / name).relative_to(self.folder))

    def add_source(self, source: Path) -> str:
        """The path in the context of a file or folder of the simulator. It has the same path in the image."""
        path = Path(os.path.abspath(source))
        if path == self._here or not _is_inside(path.resolve(), self._here) or not _is_inside(path, self._here):
            raise ConfigError(f"{source} is not inside the current folder; run init from a folder above it")
        if self.folder != self._here:
            for file in path.rglob("*") if path.is_dir() else [path]:
                if file.is_file() and file.parent.name != "__pycache__":
                    self.copies[file.relative_to(self._here).as_posix()] = file
        return _plain(path.relative_to(self._here))

    def add_requirements(self, file: Path) -> str:
        """The path in the context of a requirements file, which may be anywhere."""
        if _is_inside(file.resolve(), self.folder):
            return _plain(file.resolve().relative_to(self.folder))
        self.copies["requirements.txt"] = file
        return self.written("requirements.txt")


def _is_inside(path: Path, folder: Path) -> bool:
    return folder in (path, *path.parents)


def _plain(path: Path) -> str:
    text = path.as_posix()
    if _UNSAFE.search(text) or not text.isprintable():
        raise ConfigError(f"a Dockerfile cannot name {text!r}; use a name without quotes, brackets, $, *, ? or \\")
    return text
