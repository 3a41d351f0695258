"""`remote-sim train`. It starts the simulator first, and loads RLlib while that is being probed."""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import os
import re
import sys
import time
from pathlib import Path
from typing import Iterator, Mapping

import click

import sim_cli.quiet_ray  # noqa: F401
from bridge.extras import import_with_extra
from bridge.head_start import HeadStart
from bridge.kpis import parse_kpis
from bridge.nested import Nested
from bridge.rllib.autoconfig.fleet_size import expected_instances
from bridge.rllib.runs.run_folder import FAULTS, LATEST, SIMULATOR_LOG, FolderInUseError, RunFolder, find_checkpoint
from bridge.rllib.runs.run_record import RunRecord, comparable
from bridge.settings import Settings, changed
from sim_cli.options import Count, read_settings, takes_target
from sim_cli.stopping import Stop, Termination, exit_statuses
from sim_protocol.errors import ConfigError

_ALGORITHMS = click.Choice(["PPO", "APPO", "IMPALA", "DQN", "SAC"], case_sensitive=False)
# An evicted trainer may still be saving when its replacement starts.
_HAND_OVER_S = 120.0
# The keys of the env config that change what is learned. The others say how servers are reached.
_TASK_KEYS = ("target", "init", "reset_options", "crash_penalty", "max_episode_steps", "action_masks", "lockstep")


@dataclasses.dataclass(frozen=True)
class _Options:
    """The command's arguments."""

    env_config: dict[str, object]
    algo: str | None
    config_file: str | None
    seed: int | None
    stop_return: float | None
    stop_steps: int | None
    stop_iterations: int | None
    stop_seconds: float | None
    out: str | None
    resume: Path | None
    auto_resume: bool
    save_every: float
    probe: bool
    kpi: tuple[str, ...]
    record: Path | None

    @property
    def stop(self) -> Stop:
        return Stop(self.stop_return, self.stop_steps, self.stop_iterations, self.stop_seconds)


@click.command()
@takes_target
@click.option("--algo", type=_ALGORITHMS, help="[default: PPO]")
@click.option("--config", "config_file", help="A YAML or JSON file of RLlib settings.")
@click.option("--seed", type=click.IntRange(0, 2**31 - 1))
@click.option(
    "--stop-return", type=float, help="Stop when the mean return, or the evaluation's if there is one, reaches this."
)
@click.option("--stop-steps", type=Count(), help="Stop at so many steps, those before a resume included.")
@click.option("--stop-iterations", type=Count(), help="Stop at so many iterations, likewise.")
@click.option("--stop-seconds", type=click.FloatRange(0), help="Stop after training for so long.")
@click.option("--out", type=click.Path(file_okay=False), help="[default: runs/TARGET-TIME]")
@click.option(
    "--resume", type=click.Path(exists=True, path_type=Path), help="Go on from a run's folder or a checkpoint."
)
@click.option("--auto-resume", is_flag=True, help="Go on if --out holds this same run, and start it otherwise.")
@click.option("--kpi", multiple=True, metavar="KEY:HOW", help="A figure in the info: its sum, mean, last, max or min.")
@click.option("--record", type=click.Path(file_okay=False, path_type=Path), help="A folder for all transitions.")
@click.option("--save-every", default=60.0, type=click.FloatRange(0), help="Seconds between checkpoints.")
@click.option("--probe/--no-probe", default=True, help="Time a few steps first.")
def train(**arguments: Nested) -> None:
    """Train on TARGET until a stop condition or Ctrl-C, and save a checkpoint.

    The exit status is 0 for a finished run, 2 for wrong options or settings, 130 after Ctrl-C, 143 after SIGTERM,
    and 1 for any other failure.
    """
    termination = Termination()
    termination.listen()
    with exit_statuses(termination), contextlib.ExitStack() as cleanup:
        _train(_Options(**arguments), termination, cleanup)


def _train(options: _Options, termination: Termination, cleanup: contextlib.ExitStack) -> None:
    _check(options)
    sys.path.append(os.getcwd())  # Where a callback that the settings or the checkpoint name is likely to be.
    checkpoint = find_checkpoint(options.resume) if options.resume else None
    settings = read_settings(options.config_file) if options.config_file else {}
    folder = cleanup.enter_context(contextlib.closing(_run_folder(options, checkpoint)))
    record = _record(options, settings, folder, checkpoint)
    if options.auto_resume and record is folder.record:
        if _has_finished(record, options.stop):
            click.echo(f"nothing to do: the run in {folder.path} has finished")
            return
        checkpoint = _announce_resume(record) or checkpoint

    head_start = None
    # A checkpoint or the settings may say more about the target, which is then known only later.
    if not (checkpoint or "env_config" in _names(settings) or options.env_config.get("max_replicas")):
        target = Settings.parse({**_outputs(folder, {}), **options.env_config})
        head_start = _head_start(target, settings, options.probe)
        cleanup.callback(head_start.close)
    with _loading_quickly():
        training = import_with_extra("sim_cli.training_session", "rllib")
    training.join_cluster(cleanup)
    termination.listen()
    if checkpoint:
        saved = training.load_config(checkpoint, for_training=True)
        changes = {**_outputs(folder, saved.env_config), **options.env_config}
        training.add_outputs(saved, options.kpi, options.record)
        config = training.resumed_config(saved, changes, probe=options.probe)
    else:
        config = training.blank_config(options.algo or "PPO", {})
        training.apply_settings(config, settings, options.config_file)
        config.env_config = changed({**_outputs(folder, {}), **config.env_config}, options.env_config)
        if options.seed is not None:
            config.seed = options.seed
        training.add_outputs(config, options.kpi, options.record)
        survey = head_start.survey() if head_start else None
        config = training.configure(config, probe=options.probe, recommends=True, survey=survey)
    if head_start and config.num_env_runners:  # They start instances of their own.
        head_start.close()
    seconds_before = record.seconds if options.auto_resume else 0.0
    session = training.Session(
        folder, record, checkpoint, options.stop, seconds_before, options.save_every, termination
    )
    training.run(config, session)


def _check(options: _Options) -> None:
    Settings.parse(options.env_config)
    parse_kpis(options.kpi)
    if options.resume and (options.algo or options.config_file or options.seed is not None):
        raise click.UsageError("a resumed run keeps its own settings, so leave out --algo, --config and --seed")
    if options.auto_resume and not options.out:
        raise click.UsageError("--auto-resume needs --out, the folder in which to look for the run")
    if options.out and re.match(r"[a-zA-Z][\w+.-]+://", options.out):
        raise ConfigError(
            f"--out must be a folder on this machine, not {options.out}; mount that storage, or copy the run there"
        )


def _run_folder(options: _Options, checkpoint: Path | None) -> RunFolder:
    own = checkpoint.parent if checkpoint and (checkpoint.parent / LATEST).exists() else None
    if options.out:
        path = Path(options.out).expanduser()
        is_resumed = path.resolve() == own
        if not options.auto_resume:
            return RunFolder(path, is_resumed=is_resumed)
        if is_resumed:
            raise click.UsageError("with --auto-resume, --resume names another run to start from; leave it out")
        try:
            return RunFolder(path, is_resumed=False, may_resume=True)
        except FolderInUseError:
            click.echo(f"waiting up to {_HAND_OVER_S:g} s for another trainer to leave {path}")
            return RunFolder(path, is_resumed=False, may_resume=True, wait_s=_HAND_OVER_S)
    if own:
        return RunFolder(own, is_resumed=True)
    simulator = Settings.parse(options.env_config).target.rpartition("://")[2].partition("?")[0]
    name = re.sub(r"\W+", "-", simulator)[:40]
    path = Path("runs", f"{name}-{time.strftime('%Y%m%d-%H%M%S')}")
    try:
        return RunFolder(path, is_resumed=False)
    except (FolderInUseError, ConfigError):  # Another trainer started in the same second.
        return RunFolder(path.with_name(f"{path.name}-{os.getpid()}"), is_resumed=False)


def _record(options: _Options, settings: object, folder: RunFolder, checkpoint: Path | None) -> RunRecord:
    """The folder's record if the command goes on with that run, and otherwise a new one."""
    target = Settings.parse(options.env_config)
    task = {key: getattr(target, key) for key in _TASK_KEYS}
    if checkpoint and checkpoint.parent == folder.path.resolve():
        record = folder.record or RunRecord(folder.path, {})
        record.settings.update(comparable({key: task[key] for key in task if key in options.env_config}))
        return record
    start = {"resume": str(options.resume)} if options.resume else {"algo": options.algo or "PPO"}
    given = comparable({**task, **start, "seed": options.seed, "config": settings})
    if not (options.auto_resume and folder.record):
        return RunRecord(folder.path, given)
    if differences := folder.record.differences(given):
        raise ConfigError(
            f"{folder.path} holds a run with other settings: {'; '.join(differences)}. "
            f"Choose another --out, or go on with that run by --resume {folder.path}"
        )
    return folder.record


def _has_finished(record: RunRecord, stop: Stop) -> bool:
    if record.finished is None or not (record.folder / LATEST).is_file():
        return False
    is_out_of_time = stop.seconds is not None and record.seconds >= stop.seconds
    return is_out_of_time or record.finished == stop.conditions()


def _announce_resume(record: RunRecord) -> Path | None:
    """Says that the run goes on, and returns its newest checkpoint if it has one."""
    spent = f"after {record.seconds:,.0f} s of training"
    if not (record.folder / LATEST).is_file():
        click.echo(f"resuming the run in {record.folder} from its start, {spent}: it had saved no checkpoint")
        return None
    checkpoint = find_checkpoint(record.folder)
    click.echo(f"resuming the run in {record.folder} from {checkpoint.name}, {spent}")
    return checkpoint


def _outputs(folder: RunFolder, saved: Mapping[str, object]) -> dict[str, object]:
    """The keys that send the simulators' log and the fault files into the run's folder.

    A resumed run keeps a `fault_dir` that its user chose, which is one that is not beside its log.
    """
    path = folder.path.resolve()
    beside_log = Path(str(saved.get("simulator_log"))).with_name(FAULTS)
    chosen = None if saved.get("fault_dir") == str(beside_log) else saved.get("fault_dir")
    return {"simulator_log": str(path / SIMULATOR_LOG), "fault_dir": chosen or str(path / FAULTS)}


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
