"""The files in which a run records its progress. One that cannot be written never stops training."""

from __future__ import annotations

import contextlib
import csv
import logging
import math
import time
from pathlib import Path
from typing import Iterator, Sequence

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from bridge.nested import Results
from bridge.rllib.runs.run_folder import CURVE, PROGRESS, PROGRESS_COLUMNS
from bridge.user_text import as_cell, one_line
from sim_cli.progress import Figures

log = logging.getLogger(__name__)


_EVALUATION = "evaluation_"


class Records:
    """`progress.csv`, the TensorBoard log and the plot.

    Args:
        folder: the run's.
        kpis: the names of its KPIs.
        is_evaluated: whether it has an evaluation.
    """

    def __init__(self, folder: Path, kpis: Sequence[str] = (), *, is_evaluated: bool = False) -> None:
        self._folder = folder
        self._measures = ["return", *kpis]
        evaluated = [_EVALUATION + name for name in self._measures] if is_evaluated else []
        self._wanted_columns = [as_cell(name) for name in (*PROGRESS_COLUMNS, *kpis, *evaluated)]
        self._columns: list[str] | None = None
        # The usual SummaryWriter writes on a thread, and blocks for ever once that has died of a full disk.
        self._board: EventsWriter | None = None
        self._failing: set[str] = set()

    def add(self, result: Results, figures: Figures) -> None:
        """Records an iteration."""
        with self._writing(PROGRESS):
            self._add_row(figures)
        event = Event(wall_time=time.time(), step=figures.steps)
        for name, value in _numbers(result):
            event.summary.value.add(tag=name, simple_value=value)
        with self._writing("tensorboard"):
            # After a failure the file ends in half a record, so the next iteration starts another.
            board = self._board
            self._board = None
            if board is None:
                (self._folder / "tensorboard").mkdir(exist_ok=True)
                board = EventsWriter(str(self._folder / "tensorboard" / "events"))
            board.write_event(event)
            board.flush()
            self._board = board

    def _add_row(self, figures: Figures) -> None:
        usual = (figures.iteration, figures.steps, figures.mean_return, figures.speed, figures.utilisation)
        cells = {**dict(zip(PROGRESS_COLUMNS, usual)), **figures.kpis}
        if figures.evaluation:
            evaluated = {"return": figures.evaluation.mean_return, **figures.evaluation.kpis}
            cells.update({_EVALUATION + name: value for name, value in evaluated.items()})
        by_column = {as_cell(name): value for name, value in cells.items()}
        self._columns = self._columns or self._fit_columns()
        with (self._folder / PROGRESS).open("a", newline="", encoding="utf-8") as file:
            writer = csv.writer(file)
            if not file.tell():
                writer.writerow(self._columns)
            elif PROGRESS in self._failing:  # The last row may be half written.
                writer.writerow(())
            writer.writerow(by_column.get(column) for column in self._columns)

    def _fit_columns(self) -> list[str]:
        """The file's columns. A resumed run may add some, which stay empty in the earlier rows."""
        header, *rows = self._read() or [[]]
        columns = list(dict.fromkeys([*header, *self._wanted_columns]))
        if header and columns != header:
            new = self._folder / f"{PROGRESS}.new"
            with new.open("w", newline="", encoding="utf-8") as file:
                csv.writer(file).writerows([columns, *(row + [""] * (len(columns) - len(header)) for row in rows)])
            new.replace(self._folder / PROGRESS)
        return columns

    def _read(self) -> list[list[str]]:
        if not (self._folder / PROGRESS).is_file():
            return []
        with (self._folder / PROGRESS).open(newline="", encoding="utf-8-sig", errors="replace") as file:
            return list(csv.reader(file))

    def plot(self) -> None:
        """Draws the return and each KPI from `progress.csv`, for training and for the evaluation."""
        if not (self._folder / PROGRESS).is_file():
            return
        from matplotlib.figure import Figure  # Loading it would hold up the first step.

        with self._writing(CURVE):
            rows = self.rows()
            figure = Figure(figsize=(7, 1.5 + 2.5 * len(self._measures)), layout="constrained")
            panels = figure.subplots(len(self._measures), sharex=True, squeeze=False)[:, 0]
            for axes, measure in zip(panels, self._measures):
                for label, column in (("training", as_cell(measure)), ("evaluation", _EVALUATION + measure)):
                    if points := [(row["steps"], row[column]) for row in rows if column in row]:
                        axes.plot(*zip(*points), marker=".", label=label)
                axes.set_ylabel(f"mean episode {one_line(measure)}", parse_math=False)
                axes.grid(alpha=0.3)
                if len(axes.lines) > 1:
                    axes.legend()
            panels[-1].set_xlabel("env steps")
            figure.savefig(self._folder / CURVE)

    def rows(self) -> list[dict[str, float]]:
        """The whole rows of `progress.csv`, without their empty cells, and without what a resume went back over."""
        header, *lines = self._read() or [[]]
        rows: list[dict[str, float]] = []
        for line in lines:
            with contextlib.suppress(ValueError, KeyError):
                row = {column: float(cell) for column, cell in zip(header, line) if cell}
                if len(line) == len(header):
                    while rows and rows[-1]["iteration"] >= row["iteration"]:
                        rows.pop()
                    rows.append(row)
        return rows

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if name not in self._failing:
                log.warning("%s cannot be written, and training goes on: %s", self._folder / name, error)
            self._failing.add(name)
        else:
            self._failing.discard(name)


def _numbers(result: Results, prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in result.items():
        if isinstance(value, dict) and key != "config":
            yield from _numbers(value, f"{prefix}{key}/")
        elif hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)
