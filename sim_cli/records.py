"""The files in which a run records its progress. One that cannot be written never stops training."""

from __future__ import annotations

import contextlib
import csv
import logging
import math
import time
from pathlib import Path
from typing import Any, Iterator

from tensorboardX.event_file_writer import EventsWriter
from tensorboardX.proto.event_pb2 import Event

from bridge.rllib.runs.run_folder import CURVE, PROGRESS, PROGRESS_COLUMNS
from sim_cli.progress import Figures

log = logging.getLogger(__name__)


class Records:
    """`progress.csv`, the TensorBoard log and the plot."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        # The usual SummaryWriter writes on a thread, and blocks for ever once that has died of a full disk.
        self._board: EventsWriter | None = None
        self._failing: set[str] = set()

    def add(self, result: dict[str, Any], figures: Figures) -> None:
        """Records an iteration."""
        with self._writing(PROGRESS), (self._folder / PROGRESS).open("a", newline="") as file:
            writer = csv.writer(file)
            if not file.tell():
                writer.writerow(PROGRESS_COLUMNS)
            elif PROGRESS in self._failing:  # The last row may be half written.
                writer.writerow(())
            writer.writerow((figures.iteration, figures.steps, figures.mean_return, figures.speed, figures.utilisation))
        event = Event(wall_time=time.time(), step=figures.steps)
        for name, value in _numbers(result):
            event.summary.value.add(tag=name, simple_value=value)
        with self._writing("tensorboard"):
            # After a failure the file ends in half a record, so the next iteration starts another.
            board, self._board = self._board, None
            if board is None:
                (self._folder / "tensorboard").mkdir(exist_ok=True)
                board = EventsWriter(str(self._folder / "tensorboard" / "events"))
            board.write_event(event)
            board.flush()
            self._board = board

    def plot(self) -> None:
        """Draws the learning curve from `progress.csv`."""
        if not (self._folder / PROGRESS).is_file():
            return
        from matplotlib.figure import Figure  # Loading it would hold up the first step.

        with self._writing(CURVE):
            points = self._points()
            figure = Figure(figsize=(7, 4), layout="constrained")
            axes = figure.subplots()
            axes.plot([steps for _, steps, _ in points], [mean for _, _, mean in points], marker=".")
            axes.set(xlabel="env steps", ylabel="mean episode return")
            axes.grid(alpha=0.3)
            figure.savefig(self._folder / CURVE)

    def _points(self) -> list[tuple[float, ...]]:
        points: list[tuple[float, ...]] = []
        with (self._folder / PROGRESS).open(newline="", errors="replace") as file:
            for row in csv.reader(file):
                with contextlib.suppress(ValueError):
                    iteration, steps, mean_return, _, _ = map(float, row)
                    while points and points[-1][0] >= iteration:  # The run was resumed from before these.
                        points.pop()
                    points.append((iteration, steps, mean_return))
        return points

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


def _numbers(result: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in result.items():
        if isinstance(value, dict) and key != "config":
            yield from _numbers(value, f"{prefix}{key}/")
        elif hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)
