"""`remote-sim train`."""

from __future__ import annotations

import contextlib
import re
import signal
import time
from pathlib import Path
from typing import Any

import click
import yaml

import sim_cli.quiet_ray  # noqa: F401

# isort: split
from bridge.rllib.autoconfig.configure import autoconfigure
from bridge.rllib.checkpoints import LATEST_FILE, find_checkpoint, restore
from bridge.rllib.runs import ray_session as training
from bridge.rllib.runs.settings_file import apply_settings
from bridge.settings import Settings
from sim_cli.options import Count, parse_json, parse_yaml, takes_target
from sim_cli.progress import Monitor, Stop, plot_curve
from sim_protocol.errors import ConfigError
from sim_protocol.transport import read_file

_ALGORITHMS = click.Choice(["PPO", "APPO", "IMPALA", "DQN", "SAC"], case_sensitive=False)
_MAX_FILE_BYTES = 1 << 20


@click.command()
@takes_target
@click.option("--algo", type=_ALGORITHMS, help="[default: PPO]")
@click.option("--config", "config_file", help="A YAML or JSON file of RLlib settings.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1))
@click.option("--stop-return", type=float, help="Stop when the mean return reaches this.")
@click.option("--stop-steps", type=Count(), help="Stop at so many steps, those before a resume included.")
@click.option("--stop-iterations", type=Count(), help="Stop at so many iterations, likewise.")
@click.option("--stop-seconds", type=click.FloatRange(0), help="Stop after training for so long.")
@click.option("--out", type=click.Path(file_okay=False, path_type=Path), help="[default: runs/TARGET-TIME]")
@click.option(
    "--resume", type=click.Path(exists=True, path_type=Path), help="Go on from a run's folder or a checkpoint."
)
@click.option("--save-every", default=60.0, type=click.FloatRange(0), help="Seconds between checkpoints.")
@click.option("--probe/--no-probe", default=True, help="Time a few steps first.")
def train(env_config: dict[str, Any], resume: Path | None, out: Path | None, probe: bool, **given: Any) -> None:
    """Train on TARGET until a stop condition or Ctrl-C, and save a checkpoint."""
    Settings.parse(env_config)
    run = _run_folder(env_config["target"], out, resume)
    config = None if resume else _config(env_config, given["algo"], given["config_file"], given["seed"])
    if resume and any(given[name] is not None for name in ("algo", "config_file", "seed")):
        raise click.UsageError("a resumed run keeps its own settings, so leave out --algo, --config and --seed")
    stop = Stop(*(given[f"stop_{name}"] for name in ("return", "steps", "iterations", "seconds")))
    try:
        with training.ray_running():
            signal.signal(signal.SIGTERM, signal.default_int_handler)  # An evicted trainer saves too.
            algorithm = (
                restore(resume, probe=probe, **env_config)
                if resume
                else autoconfigure(config, probe=probe).build_algo()
            )
            try:
                run.mkdir(parents=True, exist_ok=True)
                _train(algorithm, run, stop, given["save_every"])
            finally:
                algorithm.stop()
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        raise SystemExit(130) from None


def _run_folder(target: str, out: Path | None, resume: Path | None) -> Path:
    own = find_checkpoint(resume).parent if resume else None
    if out is None and own and (own / LATEST_FILE).exists():
        return own
    name = re.sub(r"\W+", "-", target.rpartition("://")[2].partition("?")[0])[:40]
    run = out or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if (run / LATEST_FILE).exists() and run.resolve() != own:
        raise ConfigError(f"{run} holds another run. Go on with it by --resume {run}, or choose another --out")
    return run


def _config(env_config: dict[str, Any], algorithm: str | None, file: str | None, seed: int | None) -> Any:
    config = training.default_config(algorithm or "PPO", {})
    if file:
        text = read_file(file, "settings file")
        if len(text) > _MAX_FILE_BYTES:
            raise ConfigError(f"{file} is larger than 1 MiB, so it is no settings file")
        try:
            settings = parse_json(text) if file.lower().endswith(".json") else parse_yaml(text)
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise ConfigError(f"{file} is unreadable: {error}") from None
        if settings is None:
            raise ConfigError(f"{file} holds no settings")
        apply_settings(config, settings, file)
    config.environment(env_config=env_config)
    if seed is not None:
        config.debugging(seed=seed)
    return config


def _train(algorithm: Any, run: Path, stop: Stop, save_every_s: float) -> None:
    saved_at, saved_iteration, checkpoint = time.monotonic(), algorithm.iteration, None

    def save() -> None:
        nonlocal saved_at, saved_iteration, checkpoint
        checkpoint = training.save_checkpoint(algorithm, run)
        saved_at, saved_iteration = time.monotonic(), algorithm.iteration
        with contextlib.suppress(FileNotFoundError):
            plot_curve(run)

    steps = algorithm.metrics.peek(("env_runners", "num_env_steps_sampled_lifetime"), default=0)
    if stop.is_behind(steps, algorithm.iteration):
        return click.echo(
            f"nothing to do: the run is already at iteration {algorithm.iteration}, and {steps:,.0f} steps"
        )
    try:
        with Monitor(run, stop) as monitor:
            while not monitor.report(algorithm.train()):
                if time.monotonic() - saved_at >= save_every_s:
                    save()
    finally:  # Also after Ctrl-C or a fatal fault.
        if algorithm.iteration > saved_iteration:
            save()
        if checkpoint:
            click.echo(f"checkpoint: {checkpoint}")
