"""The CSV file of an evaluation, with a row for each episode."""

from __future__ import annotations

import csv
import itertools
from pathlib import Path
from typing import Iterable, Sequence

from bridge.rllib.judging.episodes import Outcome
from bridge.rllib.judging.summary import RETURN, figures_of
from bridge.user_text import as_cell, one_line
from sim_protocol.errors import ConfigError


def set_aside(files: Sequence[Path]) -> list[Path]:
    """Renames those of some files that exist, as from `results.csv` to `results.1.csv`, and returns their new paths."""
    for number in itertools.count(1):
        targets = {file: file.with_suffix(f".{number}{file.suffix}") for file in files}
        if not any(target.exists() for target in targets.values()):
            break
    return [file.rename(target) for file, target in targets.items() if file.is_file()]


class ResultsFile:
    """Gets each episode as it ends, so that an interrupted evaluation keeps what it has.

    Args:
        path: of the file, which is replaced.
        measures: the return, each agent's return and the KPIs.
        is_recorded: whether the episodes have ids in a recording.

    Raises:
        ConfigError: if the file cannot be written, here or later.
    """

    def __init__(self, path: Path, measures: Iterable[str], *, is_recorded: bool) -> None:
        self._path = path
        self._others = [measure for measure in measures if measure != RETURN]
        self._header = ["checkpoint", "scenario", "seed", RETURN, "length", *self._others, "status", "error"]
        if is_recorded:
            self._header.append("eps_id")
        self._write(path, "w", [self._header])

    def add(self, outcome: Outcome) -> None:
        """Appends an episode."""
        self._write(self._path, "a", [self._row(outcome)])

    def rewrite(self, outcomes: Iterable[Outcome]) -> None:
        """Replaces the file, in one step, by one with the episodes in this order."""
        new = self._path.with_name(f".{self._path.name}.new")
        self._write(new, "w", [self._header, *map(self._row, outcomes)])
        new.replace(self._path)

    def _row(self, outcome: Outcome) -> Sequence[object]:
        figures = figures_of(outcome)
        others = [figures.get(measure) for measure in self._others]
        row = [
            *outcome.job,
            figures.get(RETURN),
            outcome.length,
            *others,
            outcome.status.value,
            _in_short(outcome.error),
        ]
        return [*row, outcome.episode_id][: len(self._header)]

    def _write(self, path: Path, mode: str, rows: Iterable[Sequence[object]]) -> None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open(mode, newline="", encoding="utf-8") as file:
                writer = csv.writer(file)
                writer.writerows([as_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
        except OSError as error:
            raise ConfigError(f"cannot write {self._path}: {error.strerror}") from None


def _in_short(error: str) -> str:
    """An error's first two lines, which say what happened, and the line of a traceback that names its exception."""
    before, _, traceback = error.strip().partition("Traceback (most recent call last):")
    kept = before.splitlines()[:2] + traceback.splitlines()[-1:]
    return " ".join(one_line(line.strip()) for line in kept)
