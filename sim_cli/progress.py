"""What a training run shows: a line for each iteration, and the steps so far during a long one."""

from __future__ import annotations

import contextlib
import datetime
import math
import threading
import time
from typing import TYPE_CHECKING, Callable, Mapping, NamedTuple

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn

from bridge.nested import Results
from bridge.user_text import one_line
from sim_cli.stopping import Stop

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

ADVICE = {
    "learner": "use fewer epochs, larger minibatches or a GPU learner",
    "evaluation": "evaluate less often, on fewer episodes, or with `evaluation_parallel_to_training`",
    "policy": "add env runners and CPUs, or use a smaller model",
    "simulators": "add instances. The table of settings above says what caps them",
    "round trips": (
        "add instances. A simulator that takes microseconds and keeps no global state can also share a process: "
        "see `--per-process`, and run `remote-sim check` on that first"
    ),
}
_STARTING = "start-up"
# Where output is no terminal, a long iteration shows its steps this often.
_LINE_PERIOD_S = 10.0


class Evaluation(NamedTuple):
    """What an evaluation during training found."""

    mean_return: float
    kpis: Mapping[str, float]


class Figures(NamedTuple):
    """The main figures of an iteration."""

    iteration: int
    steps: int
    mean_return: float
    speed: float
    utilisation: float
    # What `best` and --stop-return go by, if this iteration has it. That is the evaluation's return in a run that
    # has one, and otherwise the mean return, once it covers enough episodes and some new ones.
    score: float | None
    is_last: bool
    kpis: Mapping[str, float]
    evaluation: Evaluation | None


def limiting_part(
    own: Mapping[str, float], iteration_s: float, runners: int, *, has_learner_thread: bool = False
) -> str:
    """What took most of an iteration's time, given its `remote_sim` results."""
    if own["simulator_starting_s"] > 0.4 * own["simulator_held_s"]:
        return _STARTING
    if own["utilisation"] > 0.7:
        return "simulators"
    sampling_s = own["sample_s"] / runners
    if sampling_s < 0.5 * iteration_s:
        learning_s = iteration_s - sampling_s - own["evaluation_s"]
        return "evaluation" if own["evaluation_s"] > learning_s else "learner"
    if own["wait_s"] < 0.5 * own["sample_s"]:
        return "learner" if has_learner_thread else "policy"  # Its thread takes its time from the runner's.
    return "simulators" if own["utilisation"] * iteration_s / sampling_s > 0.5 else "round trips"


def show_return(value: float) -> str:
    """A return with at least four significant digits."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:#.4g}"


def _evaluation_in(result: Results) -> Evaluation | None:
    """RLlib repeats the last evaluation's figures in later results, so this goes by the count of new episodes."""
    sampled = result.get("evaluation", {}).get("env_runners", {})
    own = sampled.get("remote_sim", {})
    if not own.get("episodes_new_in_mean"):
        return None
    return Evaluation(float(sampled["episode_return_mean"]), own.get("kpis", {}))


def _show_kpis(kpis: Mapping[str, float]) -> str:
    return "".join(f"  {one_line(name)} {show_return(value)}" for name, value in kpis.items())


class Monitor:
    """Shows a run's progress, and says when it is over."""

    def __init__(
        self,
        stop: Stop,
        iteration: int,
        steps_taken: Callable[[], int],
        config: AlgorithmConfig,
        enough_episodes: int,
        seconds_before: float,
    ) -> None:
        self._stop = stop
        self._iteration = iteration
        self._steps_taken = steps_taken
        self._runners = config.num_env_runners or 1
        self._has_learner_thread = hasattr(config, "vtrace") and not (config.num_learners or config.num_env_runners)
        self._enough_episodes = enough_episodes
        self._is_evaluated = bool(config.evaluation_interval)
        self._said_at = time.monotonic()
        self._began = self._said_at - seconds_before
        self._steps_before = 0
        self._time_left = ""
        self._advised = {_STARTING}
        self._console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = SpinnerColumn(), BarColumn(), TextColumn("{task.description}")
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal, auto_refresh=False
        )
        self._task = self._bar.add_task("starting the simulators", total=None)
        self._is_over = threading.Event()

    def __enter__(self) -> Monitor:
        self._bar.start()
        threading.Thread(target=self._follow_steps, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_over.set()
        self._bar.stop()

    @property
    def elapsed_s(self) -> float:
        """The time since training began."""
        return time.monotonic() - self._began

    def say(self, line: str) -> None:
        """Prints a line, unless the output is on a full disk."""
        self._said_at = time.monotonic()
        with contextlib.suppress(OSError):
            self._console.print(line)

    def _follow_steps(self) -> None:
        while not self._is_over.wait(0.5):
            try:
                steps = max(self._steps_taken() - self._steps_before, 0)
            except Exception:  # Ray is going down, and the main thread will say why.
                return
            text = f"iteration {self._iteration + 1}: {steps:,} steps so far"
            self._bar.update(self._task, description=text + self._time_left, refresh=True)
            if self._bar.disable and time.monotonic() - self._said_at > _LINE_PERIOD_S:
                self.say(f"  {text}")

    def report(self, result: Results) -> Figures:
        """Shows an iteration."""
        sampled = result["env_runners"]
        iteration_s = result["time_this_iter_s"]
        own = sampled["remote_sim"]
        steps = int(sampled["num_env_steps_sampled_lifetime"])
        self._iteration = result["training_iteration"]
        self._steps_before += int(sampled["num_env_steps_sampled"])
        mean_return = float(sampled.get("episode_return_mean", math.nan))
        has_enough = own["episodes_in_mean"] >= self._enough_episodes
        score = mean_return if has_enough and own["episodes_new_in_mean"] else None
        evaluation = _evaluation_in(result)
        if self._is_evaluated:
            score = evaluation.mean_return if evaluation else None
        speed = sampled["num_env_steps_sampled"] / iteration_s
        left_s = self._stop.seconds_left(steps, self._iteration, self.elapsed_s, iteration_s, speed)
        has_reached = score is not None and self._stop.mean_return is not None and score >= self._stop.mean_return
        self._show_time_left(0 if has_reached else left_s)

        limit = limiting_part(own, iteration_s, self._runners, has_learner_thread=self._has_learner_thread)
        gained = f"return {show_return(mean_return)}" if own["episodes_in_mean"] else "no return yet"
        if own["episodes_in_mean"] and not has_enough:
            gained += f" (of {own['episodes_in_mean']})"
        kpis = own.get("kpis", {})
        gained += _show_kpis(kpis)
        if evaluation:
            gained += f"  (evaluation: return {show_return(evaluation.mean_return)}{_show_kpis(evaluation.kpis)})"
        faults = f"  faults {own['faults']:.0f} ({own['lost_share']:.0%} of episodes lost)" if own["faults"] else ""
        self.say(
            f"iteration {self._iteration}  {gained}  steps {steps:,}  {speed:,.0f} steps/s  "
            f"{own['instances']:.0f} simulators {own['utilisation']:.0%} busy  limit: {limit}{faults}{self._time_left}"
        )
        if limit not in self._advised:
            self._advised.add(limit)
            self.say(f"  The limit is the {limit}. To go faster, {ADVICE[limit]}.")
        is_last = has_reached or left_s <= 0
        return Figures(self._iteration, steps, mean_return, speed, own["utilisation"], score, is_last, kpis, evaluation)

    def _show_time_left(self, left_s: float) -> None:
        self._time_left = ""
        if 0 < left_s < 1e9:
            self._bar.update(self._task, total=self.elapsed_s + left_s, completed=self.elapsed_s)
            bound = "" if self._stop.mean_return is None else "at most "
            self._time_left = f"  {bound}{datetime.timedelta(seconds=round(left_s))} left"
