"""`remote-sim train`. It starts the simulator first, and loads RLlib while that is being probed."""

from __future__ import annotations

import contextlib
import gc
import os
import re
import signal
import sys
import time
from pathlib import Path
from typing import Any, Iterator

import click

import sim_cli.quiet_ray  # noqa: F401
from bridge.extras import import_with_extra
from bridge.head_start import HeadStart
from bridge.rllib.autoconfig.fleet_size import expected_instances
from bridge.rllib.runs.run_folder import LATEST, SIMULATOR_LOG, RunFolder, find_checkpoint
from bridge.settings import Settings, changed
from sim_cli.options import Count, read_settings, takes_target
from sim_cli.stopping import Stop
from sim_protocol.errors import ConfigError

_ALGORITHMS = click.Choice(["PPO", "APPO", "IMPALA", "DQN", "SAC"], case_sensitive=False)


@click.command()
@takes_target
@click.option("--algo", type=_ALGORITHMS, help="[default: PPO]")
@click.option("--config", "config_file", help="A YAML or JSON file of RLlib settings.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1))
@click.option("--stop-return", type=float, help="Stop when the mean return of at least 20 episodes reaches this.")
@click.option("--stop-steps", type=Count(), help="Stop at so many steps, those before a resume included.")
@click.option("--stop-iterations", type=Count(), help="Stop at so many iterations, likewise.")
@click.option("--stop-seconds", type=click.FloatRange(0), help="Stop after training for so long.")
@click.option("--out", type=click.Path(file_okay=False), help="[default: runs/TARGET-TIME]")
@click.option(
    "--resume", type=click.Path(exists=True, path_type=Path), help="Go on from a run's folder or a checkpoint."
)
@click.option("--save-every", default=60.0, type=click.FloatRange(0), help="Seconds between checkpoints.")
@click.option("--probe/--no-probe", default=True, help="Time a few steps first.")
def train(env_config: dict[str, Any], resume: Path | None, out: str | None, probe: bool, **given: Any) -> None:
    """Train on TARGET until a stop condition or Ctrl-C, and save a checkpoint."""
    Settings.parse(env_config)
    if resume and any(given[name] is not None for name in ("algo", "config_file", "seed")):
        raise click.UsageError("a resumed run keeps its own settings, so leave out --algo, --config and --seed")
    sys.path.append(os.getcwd())  # Where a callback that the settings or the checkpoint name is likely to be.
    checkpoint = find_checkpoint(resume) if resume else None
    settings = read_settings(given["config_file"]) if given["config_file"] else {}
    stop = Stop(*(given[f"stop_{name}"] for name in ("return", "steps", "iterations", "seconds")))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # An evicted trainer saves too.
    try:
        with contextlib.ExitStack() as cleanup:
            folder = cleanup.enter_context(contextlib.closing(_run_folder(env_config["target"], out, checkpoint)))
            env_config = {"simulator_log": str(folder.path.resolve() / SIMULATOR_LOG), **env_config}
            head_start = None
            # A checkpoint or the settings may say more about the target, which is then known only later.
            if not (checkpoint or "env_config" in _names(settings) or env_config.get("max_replicas")):
                head_start = _head_start(Settings.parse(env_config), settings, probe)
                cleanup.callback(head_start.close)
            with _loading_quickly():
                session = import_with_extra("sim_cli.training_session", "rllib")
            session.join_cluster(cleanup)
            if checkpoint:
                config = session.resumed_config(checkpoint, env_config, probe=probe)
            else:
                config = session.blank_config(given["algo"] or "PPO", {})
                session.apply_settings(config, settings, given["config_file"])
                config.env_config = changed(config.env_config, env_config)
                config.seed = config.seed if given["seed"] is None else given["seed"]
                survey = head_start.survey() if head_start else None
                config = session.configure(config, probe=probe, recommends=True, survey=survey)
            if head_start and config.num_env_runners:  # They start instances of their own.
                head_start.close()
            session.run(config, checkpoint, folder, stop, given["save_every"])
    except KeyboardInterrupt:
        click.echo("interrupted", err=True)
        raise SystemExit(130) from None


def _run_folder(target: str, out: str | None, checkpoint: Path | None) -> RunFolder:
    if out and re.match(r"[a-zA-Z][\w+.-]+://", out):
        raise ConfigError(
            f"--out must be a folder on this machine, not {out}; mount that storage, or copy the run there"
        )
    own = checkpoint.parent if checkpoint and (checkpoint.parent / LATEST).exists() else None
    name = re.sub(r"\W+", "-", target.rpartition("://")[2].partition("?")[0])[:40]
    path = Path(out).expanduser() if out else own or Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    if not (out or own):
        try:
            return RunFolder(path, is_resumed=False)
        except ConfigError:  # Another trainer started in the same second.
            path = path.with_name(f"{path.name}-{os.getpid()}")
    return RunFolder(path, is_resumed=path.resolve() == own)


def _names(settings: object) -> set[str]:
    """The keys of a settings file, at its top and under the names of config methods."""
    if not isinstance(settings, dict):
        return set()
    return {str(name) for section in (settings, *settings.values()) if isinstance(section, dict) for name in section}


def _head_start(target: Settings, settings: object, probe: bool) -> HeadStart:
    sets_counts = any(name.startswith(("num_env", "evaluation")) for name in _names(settings))
    return HeadStart(
        target, probe=probe, expected=lambda survey: 0 if sets_counts else expected_instances(target, survey)
    )


@contextlib.contextmanager
def _loading_quickly() -> Iterator[None]:
    """Imports make objects that last, and a fifth of their time would go on looking among those for garbage."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
