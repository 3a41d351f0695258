"""`run.json`: what a run was started with, and how long it has trained. It imports neither Ray nor torch.

`train --auto-resume` reads it to tell the same run from another.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import logging
import os
import threading
import time
from pathlib import Path
from typing import Iterator, Mapping

from sim_protocol.errors import ConfigError

log = logging.getLogger(__name__)

RECORD = "run.json"
_FORMAT_KEY = "remote_sim_run"
_FORMAT = 1
# A trainer that is killed forgets at most this much of its time.
_WRITE_PERIOD_S = 2.0


@dataclasses.dataclass
class RunRecord:
    """The contents of a run's `run.json`.

    Attributes:
        folder: the run's folder.
        settings: what `comparable` made of the command's settings.
        seconds: how long the run has trained, over all of its starts.
        finished: the stop conditions that it last ran to, or None if it has not reached any.
    """

    folder: Path
    settings: dict[str, str]
    seconds: float = 0.0
    finished: dict[str, float] | None = None

    @classmethod
    def read(cls, folder: Path) -> RunRecord | None:
        """The record in a folder, or None if there is none.

        Raises:
            ConfigError: if a file of that name holds something else.
        """
        file = folder / RECORD
        if not file.exists():
            return None
        try:
            saved = json.loads(file.read_bytes())
            is_newer = saved[_FORMAT_KEY] > _FORMAT
            record = cls(folder, dict(saved["settings"]), float(saved["seconds"]), saved["finished"])
        except (ValueError, KeyError, TypeError, IsADirectoryError):
            raise ConfigError(f"{file} was not written by this run; move it, or choose another --out") from None
        if is_newer:
            raise ConfigError(f"{folder} was made by a newer remote-sim; upgrade to go on with it")
        return record

    def differences(self, settings: Mapping[str, str]) -> list[str]:
        """A phrase for each setting that is not as recorded."""
        phrases = []
        for name in sorted({*self.settings, *settings}):
            before = self.settings.get(name, "not set")
            now = settings.get(name, "not set")
            if before == now:
                continue
            phrases.append(f"{name} has changed" if _is_secret(name) else f"{name} was {before}, and is now {now}")
        return phrases

    def write(self) -> None:
        """Replaces the file in one step."""
        saved = {_FORMAT_KEY: _FORMAT, "settings": self.settings, "seconds": self.seconds, "finished": self.finished}
        mode = 0o600 if any(map(_is_secret, self.settings)) else 0o666
        new = self.folder / f"{RECORD}.new"
        with open(new, "w", opener=lambda path, flags: os.open(path, flags, mode)) as file:
            json.dump(saved, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        new.replace(self.folder / RECORD)

    @contextlib.contextmanager
    def counting_seconds(self) -> Iterator[None]:
        """Adds the block's time to `seconds`, and keeps the file up to date. A full disk does not stop the run."""
        zero = time.monotonic() - self.seconds
        is_over = threading.Event()

        def update() -> None:
            self.seconds = time.monotonic() - zero
            with contextlib.suppress(OSError):
                self.write()

        def keep_updating() -> None:
            while not is_over.wait(_WRITE_PERIOD_S):
                update()

        update()
        thread = threading.Thread(target=keep_updating, daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            update()

    def finish(self, stop_conditions: dict[str, float]) -> None:
        """Notes that the run has reached one of those conditions, and has saved its last checkpoint."""
        self.finished = stop_conditions
        try:
            self.write()
        except OSError as error:
            log.warning("%s cannot be written, so the run does not count as finished: %s", self.folder / RECORD, error)


def comparable(settings: Mapping[str, object], prefix: str = "") -> dict[str, str]:
    """Nested settings as a text for each dotted name, so that neither order nor the spelling of numbers matters.

    Constructor arguments may be secret, so only their digests are given.
    """
    texts = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        if isinstance(value, Mapping):
            texts.update(comparable(value, f"{name}."))
        elif value is not None:
            text = _as_text(value)
            texts[name] = hashlib.sha256(text.encode()).hexdigest() if _is_secret(name) else text
    return texts


def _as_text(value: object) -> str:
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_as_text, value))}]"
    if isinstance(value, Mapping):
        return _as_text(sorted(f"{key}: {_as_text(item)}" for key, item in value.items()))
    if isinstance(value, set):
        return _as_text(sorted(map(_as_text, value)))
    return repr(value)


def _is_secret(name: str) -> bool:
    return "init" in name.split(".")
