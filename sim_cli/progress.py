"""What a training run shows and records: a line for each iteration, TensorBoard logs, and a plot."""

from __future__ import annotations

import csv
import datetime
import math
import time
from pathlib import Path
from typing import Any, Iterator, NamedTuple

from matplotlib.figure import Figure
from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn
from tensorboardX import SummaryWriter

ADVICE = {
    "learner": "use fewer epochs or larger minibatches, a GPU learner, or APPO, which learns while it samples",
    "policy": "add env runners and CPUs, or use a smaller model",
    "simulators": "add instances. The table of settings above says what caps them",
    "network": "add instances, or pack cheap ones: `serve --per-process=16`, or `local://...?per_process=16`",
}


class Stop(NamedTuple):
    mean_return: float | None
    steps: int | None
    iterations: int | None
    seconds: float | None

    def is_behind(self, steps: int, iteration: int) -> bool:
        return steps >= (self.steps or math.inf) or iteration >= (self.iterations or math.inf)


def limiting_part(own: dict[str, float]) -> str:
    sampling_share = own["sample_s"] / max(own["runner_s"], 1e-9)
    if sampling_share < 0.5:
        return "learner"
    if own["wait_s"] < 0.5 * own["sample_s"]:
        return "policy"
    return "simulators" if own["utilisation"] / sampling_share > 0.5 else "network"


class Monitor:
    def __init__(self, run: Path, stop: Stop) -> None:
        self._run, self._stop, self._began = run, stop, time.monotonic()
        self._board = SummaryWriter(str(run / "tensorboard"))
        self._console = Console(markup=False, highlight=False, soft_wrap=True)
        columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(*columns, console=self._console, transient=True, disable=not self._console.is_terminal)
        self._task = self._bar.add_task("sampling the first batch", total=None)
        self._advised: set[str] = set()

    def __enter__(self) -> Monitor:
        self._bar.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._bar.stop()
        self._board.close()

    def report(self, result: dict[str, Any]) -> bool:
        """Returns whether the run has reached a stop condition."""
        sampled = result["env_runners"]
        own, steps = sampled["remote_sim"], int(sampled["num_env_steps_sampled_lifetime"])
        mean_return, iteration = float(sampled.get("episode_return_mean", math.nan)), result["training_iteration"]
        speed, limit = sampled["num_env_steps_sampled"] / result["time_this_iter_s"], limiting_part(own)
        is_done, left = self._time_left(steps, iteration, result["time_this_iter_s"], speed)
        is_done = is_done or (self._stop.mean_return is not None and mean_return >= self._stop.mean_return)

        faults = f"  faults {own['faults']:.0f} ({own['lost_share']:.0%} of episodes lost)" if own["faults"] else ""
        self._console.print(
            f"iteration {iteration}  return {mean_return:.1f}  steps {steps:,}  {speed:,.0f} steps/s  "
            f"{own['instances']:.0f} simulators {own['utilisation']:.0%} busy  limit: {limit}{faults}{left}"
        )
        if limit not in self._advised:
            self._advised.add(limit)
            self._console.print(f"  The limit is the {limit}. To go faster, {ADVICE[limit]}.")
        self._bar.update(self._task, description=f"iteration {iteration + 1}{left}")

        for name, value in _numbers(result):
            self._board.add_scalar(name, value, steps)
        with (self._run / "progress.csv").open("a", newline="") as file:
            header = [] if file.tell() else [("iteration", "steps", "return", "steps_per_second", "utilisation")]
            csv.writer(file).writerows([*header, (iteration, steps, mean_return, speed, own["utilisation"])])
        return is_done

    def _time_left(self, steps: int, iteration: int, iteration_s: float, speed: float) -> tuple[bool, str]:
        stop, elapsed_s = self._stop, time.monotonic() - self._began
        estimates = [
            math.inf if stop.steps is None else (stop.steps - steps) / max(speed, 1e-9),
            math.inf if stop.iterations is None else (stop.iterations - iteration) * iteration_s,
            math.inf if stop.seconds is None else stop.seconds - elapsed_s,
        ]
        left_s = min(estimates)
        if left_s <= 0 or left_s > 1e9:
            return left_s <= 0, ""
        self._bar.update(self._task, total=elapsed_s + left_s, completed=elapsed_s)
        return (
            False,
            f"  {'' if stop.mean_return is None else 'at most '}{datetime.timedelta(seconds=round(left_s))} left",
        )


def plot_curve(run: Path) -> None:
    with (run / "progress.csv").open(newline="") as file:
        # After a resume, the later row for an iteration is the one that counts.
        rows = {row["iteration"]: row for row in csv.DictReader(file) if row["utilisation"]}.values()
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot([float(row["steps"]) for row in rows], [float(row["return"]) for row in rows], marker=".")
    axes.set(xlabel="env steps", ylabel="mean episode return")
    axes.grid(alpha=0.3)
    figure.savefig(run / "learning_curve.png")


def _numbers(result: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in result.items():
        if isinstance(value, dict) and key != "config":
            yield from _numbers(value, f"{prefix}{key}/")
        elif hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value):
            yield f"{prefix}{key}", float(value)
