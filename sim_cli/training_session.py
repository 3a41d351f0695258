"""The part of `remote-sim train` that needs RLlib: it builds the algorithm, and runs its iterations."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
from pathlib import Path
from typing import TYPE_CHECKING, Sequence

import click

from bridge.rllib.autoconfig.configure import configure
from bridge.rllib.autoconfig.defaults import blank_config
from bridge.rllib.checkpoints import load_config, resumed_config
from bridge.rllib.plan import kpis_of, update_plan
from bridge.rllib.runs.ray_session import ray_for, ray_running
from bridge.rllib.runs.run_folder import BEST, RunFolder
from bridge.rllib.runs.run_record import RunRecord
from bridge.rllib.runs.saving import Saver
from bridge.rllib.runs.settings_file import apply_settings
from bridge.rllib.sampling.returns import ENOUGH_EPISODES
from sim_cli.progress import Monitor
from sim_cli.records import Records
from sim_cli.stopping import Stop, Termination, TimeIsUp
from sim_protocol.errors import DivergenceError

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

__all__ = [
    "Session",
    "add_outputs",
    "apply_settings",
    "blank_config",
    "configure",
    "join_cluster",
    "load_config",
    "resumed_config",
    "run",
]

for _name in ("ray.rllib", "ray.tune"):
    logging.getLogger(_name).setLevel(logging.ERROR)


def join_cluster(cleanup: contextlib.ExitStack) -> None:
    """Joins the cluster in RAY_ADDRESS, if there is one. Sizing goes by its CPUs."""
    if os.environ.get("RAY_ADDRESS"):
        cleanup.enter_context(ray_running())


def add_outputs(config: AlgorithmConfig, kpis: Sequence[str], recording: Path | None) -> None:
    """Applies --kpi and --record. A resumed run keeps those that are not given again."""
    if kpis:
        update_plan(config, {"kpis": list(kpis)})
    if recording:
        config.offline_data(output=str(recording), output_write_episodes=False)


@dataclasses.dataclass
class Session:
    """One start of a trainer.

    Attributes:
        checkpoint: what it goes on from, if anything.
        seconds_before: the time of earlier starts that counts towards `--stop-seconds`.
    """

    folder: RunFolder
    record: RunRecord
    checkpoint: Path | None
    stop: Stop
    seconds_before: float
    save_every_s: float
    termination: Termination


def run(config: AlgorithmConfig, session: Session) -> None:
    """Trains until a stop condition, Ctrl-C, SIGTERM or a fatal error, and saves in each case."""
    with ray_for(config):
        session.termination.listen()
        algorithm = config.build_algo()
        try:
            if session.checkpoint:
                algorithm.restore_from_path(str(session.checkpoint))
            steps = int(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))
            if session.stop.is_behind(steps, algorithm.iteration):
                click.echo(f"nothing to do: the run is already at iteration {algorithm.iteration}, and {steps:,} steps")
                return
            saver = Saver(algorithm, session.folder, session.save_every_s)
            session.record.finished = None
            with session.record.counting_seconds():
                _train(algorithm, session, saver)
            if saver.is_in_folder:
                session.record.finish(session.stop.conditions())
        finally:
            algorithm.stop()


def _train(algorithm: Algorithm, session: Session, saver: Saver) -> None:
    folder = session.folder
    stop = session.stop
    enough = min(ENOUGH_EPISODES, algorithm.config.metrics_num_episodes_for_smoothing)
    is_evaluated = bool(algorithm.config.evaluation_interval)
    records = Records(folder.path, [kpi.name for kpi in kpis_of(algorithm.config)], is_evaluated=is_evaluated)
    steps_taken = algorithm.env_runner_group.remote_sim.steps_taken
    monitor = Monitor(stop, algorithm.iteration, steps_taken, algorithm.config, enough, session.seconds_before)
    is_inside_iteration = has_diverged = False
    try:
        with monitor:
            while True:
                with stop.interrupting(monitor.elapsed_s):
                    result = algorithm.train()
                figures = monitor.report(result)
                records.add(result, figures)
                if figures.is_last:
                    saver.after_iteration(figures.score)
                    break
                if saver.after_iteration(figures.score):
                    records.plot()
    except TimeIsUp:
        is_inside_iteration = True
        monitor.say(f"stopped inside iteration {algorithm.iteration + 1}: {stop.seconds:g} s are over")
    except KeyboardInterrupt:
        # An iteration may last hours, and DQN, SAC, APPO and IMPALA learn all through it.
        is_inside_iteration = session.termination.is_requested and saver.has_saved_iteration
        raise
    except Exception as error:
        has_diverged = isinstance(error, DivergenceError)
        saver.check_weights()  # Weights that have diverged make all sorts of errors.
        raise
    finally:
        session.termination.stop_interrupting()
        try:
            if not has_diverged:
                saver.finish(is_inside_iteration=is_inside_iteration)
        finally:
            records.plot()
            if saver.checkpoint:
                monitor.say(f"checkpoint: {saver.checkpoint}")
            if (folder.path / BEST).is_file():
                kind = "an evaluation's return" if is_evaluated else "a return"
                monitor.say(f"best, with {kind} of {folder.best_score:.4g}: {folder.path / BEST}")
