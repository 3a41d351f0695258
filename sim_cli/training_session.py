"""The part of `remote-sim train` that needs RLlib: it builds the algorithm, and runs its iterations."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING

import click

from bridge.rllib.autoconfig.configure import configure
from bridge.rllib.autoconfig.defaults import blank_config
from bridge.rllib.checkpoints import resumed_config
from bridge.rllib.runs.ray_session import ray_for, ray_running
from bridge.rllib.runs.run_folder import BEST, RunFolder
from bridge.rllib.runs.saving import Saver
from bridge.rllib.runs.settings_file import apply_settings
from bridge.rllib.sampling.returns import ENOUGH_EPISODES
from sim_cli.progress import Monitor
from sim_cli.records import Records
from sim_cli.stopping import Stop, TimeIsUp
from sim_protocol.errors import DivergenceError

if TYPE_CHECKING:
    from ray.rllib.algorithms.algorithm import Algorithm
    from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

__all__ = ["apply_settings", "blank_config", "configure", "join_cluster", "resumed_config", "run"]

for _name in ("ray.rllib", "ray.tune"):
    logging.getLogger(_name).setLevel(logging.ERROR)


def join_cluster(cleanup: contextlib.ExitStack) -> None:
    """Joins the cluster in RAY_ADDRESS, if there is one. Sizing goes by its CPUs."""
    if os.environ.get("RAY_ADDRESS"):
        cleanup.enter_context(ray_running())


def run(config: AlgorithmConfig, checkpoint: Path | None, folder: RunFolder, stop: Stop, save_every_s: float) -> None:
    """Trains until a stop condition, Ctrl-C or a fatal error, and saves in each case."""
    with ray_for(config):
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray puts in a handler of its own.
        algorithm = config.build_algo()
        try:
            if checkpoint:
                algorithm.restore_from_path(str(checkpoint))
            steps = int(algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0))
            if stop.is_behind(steps, algorithm.iteration):
                click.echo(f"nothing to do: the run is already at iteration {algorithm.iteration}, and {steps:,} steps")
            else:
                _train(algorithm, folder, stop, Saver(algorithm, folder, save_every_s))
        finally:
            algorithm.stop()


def _train(algorithm: Algorithm, folder: RunFolder, stop: Stop, saver: Saver) -> None:
    enough = min(ENOUGH_EPISODES, algorithm.config.metrics_num_episodes_for_smoothing)
    records = Records(folder.path)
    steps_taken = algorithm.env_runner_group.remote_sim.steps_taken
    monitor = Monitor(stop, algorithm.iteration, steps_taken, algorithm.config, enough)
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
    except Exception as error:
        has_diverged = isinstance(error, DivergenceError)
        saver.check_weights()  # Weights that have diverged make all sorts of errors.
        raise
    finally:
        try:
            if not has_diverged:
                saver.finish(is_inside_iteration=is_inside_iteration)
        finally:
            records.plot()
            if saver.checkpoint:
                monitor.say(f"checkpoint: {saver.checkpoint}")
            if (folder.path / BEST).is_file():
                monitor.say(f"best, with a return of {folder.best_score:.4g}: {folder.path / BEST}")
