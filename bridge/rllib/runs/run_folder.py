"""A run's folder: who may write to it, and which checkpoints it keeps. It imports neither Ray nor torch."""

from __future__ import annotations

import contextlib
import math
import os
import shutil
import uuid
from pathlib import Path
from typing import Callable

from filelock import FileLock, Timeout

from bridge.rllib.runs.run_record import RunRecord
from sim_protocol.errors import ConfigError, RemoteSimError

# Each of these files names a checkpoint on its first line. `best` has its score on the second.
LATEST = "latest"
BEST = "best"
PROGRESS = "progress.csv"
CURVE = "learning_curve.png"
SIMULATOR_LOG = "simulators.log"
FAULTS = "faults"
PROGRESS_COLUMNS = ("iteration", "steps", "return", "steps_per_second", "utilisation")
_LOCK = ".lock"
_CHECKPOINT_MARK = "class_and_ctor_args.pkl"


def find_checkpoint(path: str | os.PathLike[str]) -> Path:
    """The folder of a checkpoint, given itself, a Tune `Checkpoint`, a run's folder, or a run's `best` or `latest`."""
    found = Path(getattr(path, "path", path)).expanduser().resolve()
    if (found / LATEST).is_file():
        found /= LATEST
    if found.is_file() and found.name in (LATEST, BEST):
        found = found.parent / _read_pointer(found)[0]
    if not (found / _CHECKPOINT_MARK).is_file():
        raise ConfigError(f"{path} holds no RLlib checkpoint")
    return found


class FolderInUseError(RemoteSimError):
    """Another trainer is writing to a run's folder. Unlike a ConfigError, this may pass."""


class RunFolder:
    """Holds a folder for one trainer, until it is closed. It deletes only checkpoints that it wrote itself.

    Args:
        path: the folder, which is made if need be.
        is_resumed: whether the trainer goes on with the run that is in the folder.
        may_resume: whether it does so if the folder has a run's record.
        wait_s: how long to wait for another trainer to leave.

    Attributes:
        record: that of the run in the folder, if there is one.

    Raises:
        FolderInUseError: if another trainer has the folder.
        ConfigError: if the folder holds something else, or cannot be written to.
    """

    def __init__(self, path: Path, *, is_resumed: bool, may_resume: bool = False, wait_s: float = 0) -> None:
        self.path = path
        self._made = [folder for folder in (path, *path.parents) if not folder.exists()]
        self._lock = FileLock(path / _LOCK)
        try:
            path.mkdir(parents=True, exist_ok=True)
            self._lock.acquire(timeout=wait_s)
        except Timeout:
            raise FolderInUseError(f"another trainer is writing to {path}; stop it, or choose another --out") from None
        except OSError as error:
            raise ConfigError(f"cannot write to {path}: {error.strerror}") from None
        try:
            self.record = RunRecord.read(path)
            self._refuse_others_files(is_resumed or (may_resume and self.record is not None))
        except ConfigError:
            self.close()
            raise
        self._written: list[Path] = []
        self.best_score = -math.inf
        with contextlib.suppress(OSError, ValueError, IndexError):
            self.best_score = float(_read_pointer(path / BEST)[1])

    def _refuse_others_files(self, is_resumed: bool) -> None:
        path = self.path
        if (path / LATEST).is_file() and not is_resumed:
            raise ConfigError(f"{path} holds another run. Go on with it by --resume {path}, or choose another --out")
        is_a_run = is_resumed or self.record is not None
        foreign = [] if is_a_run else [name for name in (LATEST, BEST, CURVE) if (path / name).exists()]
        if (path / PROGRESS).is_file():
            with (path / PROGRESS).open("rb") as file:
                header = file.readline(1000).decode("utf-8-sig", "replace").strip()
            if header and tuple(header.split(",")[: len(PROGRESS_COLUMNS)]) != PROGRESS_COLUMNS:
                foreign.append(PROGRESS)
        if foreign:
            raise ConfigError(f"{path / foreign[0]} was not written by this run; move it, or choose another --out")

    def save(self, write: Callable[[str], object], iteration: int, score: float | None = None) -> Path:
        """Has `write` fill a new folder, and only then points `latest` at it, so a failed save damages nothing.

        If no earlier one had a higher `score`, `best` points at it too.
        """
        folder = self.path / f"checkpoint-{iteration:06d}-{uuid.uuid4().hex[:4]}"
        folder.mkdir()
        try:
            write(str(folder.resolve()))
            for file in filter(Path.is_file, folder.rglob("*")):
                _sync(file)
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise
        self._written.append(folder)
        self._point(LATEST, folder.name)
        if score is not None and score >= self.best_score:
            self._point(BEST, f"{folder.name}\n{score!r}")
            self.best_score = score
        self.prune(keep=2)
        return folder

    def prune(self, keep: int) -> None:
        """Deletes the checkpoints that this object wrote, except the newest `keep`, the latest and the best."""
        pointers = [self.path / name for name in (LATEST, BEST) if (self.path / name).is_file()]
        named = {_read_pointer(pointer)[0] for pointer in pointers}
        for old in self._written[:-keep]:
            if old.name not in named:
                shutil.rmtree(old, ignore_errors=True)
                self._written.remove(old)

    def _point(self, name: str, text: str) -> None:
        new = self.path / f"{name}.new"
        new.write_text(text)
        _sync(new)
        new.replace(self.path / name)

    def close(self) -> None:
        """Lets go of the folder, and removes it if it is new and nothing was written."""
        with contextlib.suppress(OSError):
            if self._made and {entry.name for entry in self.path.iterdir()} <= {_LOCK}:
                (self.path / _LOCK).unlink(missing_ok=True)
                for folder in self._made:
                    folder.rmdir()
        self._lock.release()


def _read_pointer(file: Path) -> list[str]:
    return [line.strip() for line in file.read_text("utf-8-sig", "replace").strip().splitlines()] or [""]


def _sync(file: Path) -> None:
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())
