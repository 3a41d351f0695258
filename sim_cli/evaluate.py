"""`remote-sim evaluate`."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import time
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Collection, Iterator

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from bridge.extras import import_with_extra
from bridge.head_start import HeadStart, take_started
from bridge.kpis import Kpi, explain_missing, parse_kpis
from bridge.nested import Nested
from bridge.policies.trained import TASK_KEYS, TrainedPolicy
from bridge.pool.pool import Pool
from bridge.rllib.autoconfig.fleet_size import evaluation_instances
from bridge.rllib.judging import plot
from bridge.rllib.judging.episodes import EpisodeRunner, Job, Outcome, Status
from bridge.rllib.judging.results_file import ResultsFile, set_aside
from bridge.rllib.judging.summary import RETURN, Summary, agent_measure
from bridge.rllib.sampling.episodes import DEFAULT_STEP_CAP
from bridge.settings import Settings
from bridge.user_text import as_file_name, one_line
from sim_cli.evaluation_report import report
from sim_cli.options import Count, pairs_option
from sim_cli.policies import open_actor, shared_task
from sim_cli.scenarios import read_scenarios
from sim_cli.stopping import Termination, exit_statuses
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

if TYPE_CHECKING:
    from bridge.rllib.offline.writer import TransitionWriter

_OWN_SCENARIO = "default"
_ONLY_FOR_TRAINING = (*TASK_KEYS, "simulator_log", "max_replicas", "lockstep")
_LOSSES_SHOWN_IN_FULL = 3
# Where output is no terminal, the progress is printed this often.
_LINE_PERIOD_S = 10.0


@dataclasses.dataclass(frozen=True)
class _Options:
    """The command's arguments."""

    policies: tuple[str, ...]
    target: str | None
    scenarios: str | None
    episodes: int
    seed: int
    kpi: tuple[str, ...]
    out: Path | None
    record: Path | None
    max_steps: int | None
    explore: bool
    probe: bool
    init: dict[str, object]
    env: dict[str, object]


@click.command()
@click.argument("policies", nargs=-1, required=True, metavar="POLICY...")
@click.option("--target", help="Where the simulators are. [default: the runs' own]")
@click.option(
    "--scenarios", metavar="FILE", help="YAML or JSON, from a name to reset options. [default: the runs' own]"
)
@click.option("--episodes", default=20, type=Count(), help="For each policy in each scenario.")
@click.option("--seed", default=0, type=click.IntRange(0, 2**62), help="Of the first episode.")
@click.option("--kpi", multiple=True, metavar="KEY:HOW", help="A figure in the info: its sum, mean, last, max or min.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, path_type=Path),
    help="A .csv file for the episodes, with a plot beside it.",
)
@click.option("--record", type=click.Path(file_okay=False, path_type=Path), help="A folder for all transitions.")
@click.option("--max-steps", type=Count(), help="Cut an episode off after so many. [default: as in training]")
@click.option("--explore", is_flag=True, help="Sample actions, as in training.")
@click.option("--probe/--no-probe", default=True, help="Try and time a few steps first.")
@pairs_option("--init", help="An argument for the simulator's constructor, or a JSON object of them.")
@pairs_option("--env", help="A key of the env config, such as max_instances=4 or tls_ca=ca.pem.")
def evaluate(**arguments: Nested) -> None:
    """Run each POLICY in each scenario, on the same seeds, and compare them.

    A POLICY is a run's folder, a checkpoint, an exported .onnx file, `random`, or a controller of your own as
    module:function. The exit status is 1 if any episode was lost.
    """
    termination = Termination()
    termination.listen()
    with exit_statuses(termination), contextlib.ExitStack() as cleanup:
        _evaluate(_Options(**arguments), cleanup)


def _evaluate(options: _Options, cleanup: contextlib.ExitStack) -> None:
    if options.out and options.out.suffix.lower() != ".csv":
        raise click.BadParameter("it must end in .csv", param_hint="--out")
    if len(set(options.policies)) < len(options.policies):
        raise click.UsageError(f"{Counter(options.policies).most_common(1)[0][0]} is given twice")
    kpis = parse_kpis(options.kpi)
    listed = read_scenarios(options.scenarios) if options.scenarios else None
    obeys_masks = Settings.parse({**options.env, "target": "any"}).action_masks
    actors = {name: open_actor(name, explore=options.explore, obeys_masks=obeys_masks) for name in options.policies}
    settings = _settings(options, {name: actor for name, actor in actors.items() if isinstance(actor, TrainedPolicy)})
    scenarios: dict[str, Nested] = {_OWN_SCENARIO: settings.reset_options}
    if listed:
        scenarios = {name: {**(settings.reset_options or {}), **own} or None for name, own in listed.items()}
    # Each seed is finished before the next, so that an interrupted evaluation still has pairs.
    seeds = range(options.seed, options.seed + options.episodes)
    jobs = [Job(name, scenario, seed) for seed, scenario, name in itertools.product(seeds, scenarios, actors)]

    writing = import_with_extra("bridge.rllib.offline.writer", "rllib") if options.record else None
    pool = _start_pool(settings, len(jobs), cleanup, probe=options.probe)
    writers: dict[str, TransitionWriter] = {}
    if writing and options.record:
        for name, folder in _recording_folders(options.record, actors).items():
            writers[name] = writing.TransitionWriter(folder, pool.spaces, writing.Layout())
            cleanup.callback(writers[name].close)
    has_limit = options.max_steps or settings.max_episode_steps
    max_steps = has_limit or max(DEFAULT_STEP_CAP, pool.description.max_episode_steps)
    runner = EpisodeRunner(pool, actors, scenarios, kpis, max_steps, writers)
    summary = Summary(actors, scenarios, _measures(pool.spaces, kpis))
    file = _results_file(options, summary)
    try:
        for outcome in _watched(runner, jobs, kpis):
            summary.add(outcome)
            if file:
                file.add(outcome)
    except BaseException:
        if file:
            click.echo(f"{options.out} has the {len(summary.outcomes())} of {len(jobs)} episodes that ended", err=True)
        raise

    usage = pool.take_usage()
    click.echo(report(summary))
    busy = min(usage.busy_s / max(usage.held_s, 1e-9), 1)
    click.echo(f"\n{len(jobs):,} episodes of {runner.steps:,} steps in all; the simulators were {busy:.0%} busy")
    if file and options.out:
        file.rewrite(summary.outcomes())
        plot.draw(summary, options.out.with_suffix(".png"))
        click.echo(f"episodes: {options.out}\nplot: {options.out.with_suffix('.png')}")
    counts = Counter(outcome.status for outcome in summary.outcomes())
    if runner.repeated:
        click.echo(f"{runner.repeated} episodes were started again, since their instances were taken away", err=True)
    if counts[Status.CUT_OFF] and not has_limit:
        click.echo(
            f"{counts[Status.CUT_OFF]} episodes were cut off after {max_steps:,} steps; see --max-steps", err=True
        )
    if counts[Status.LOST]:
        raise click.ClickException(f"{counts[Status.LOST]} of {len(jobs)} episodes were lost, and are in no mean")


def _settings(options: _Options, trained: dict[str, TrainedPolicy]) -> Settings:
    given = dict(options.env)
    if options.target:
        given["target"] = options.target
    if options.init:
        given["init"] = options.init
    replaced = {"reset_options": options.scenarios, "max_episode_steps": options.max_steps}
    config = shared_task(trained, given, ignored=[key for key, value in replaced.items() if value])
    if not config.get("target"):
        raise click.UsageError("give --target, since none of these policies names a simulator")
    if given.get("max_replicas"):
        raise ConfigError("`evaluate` does not scale a Deployment, so leave out `max_replicas`, and scale it yourself")
    if "target" not in given:  # The run's own servers are reached as it reached them, with its certificates too.
        saved = next(policy.env_config for policy in trained.values() if "target" in policy.env_config)
        config = {**{key: value for key, value in saved.items() if key not in _ONLY_FOR_TRAINING}, **config}
    return Settings.parse(config)


def _start_pool(settings: Settings, episodes: int, cleanup: contextlib.ExitStack, *, probe: bool) -> Pool:
    head_start = HeadStart(
        settings,
        probe=probe,
        expected=lambda survey: min(evaluation_instances(settings, survey), episodes),
    )
    cleanup.callback(head_start.close)
    head_start.survey()
    pool = take_started(settings)
    assert pool
    pool.take_usage()
    return pool


def _recording_folders(root: Path, names: Collection[str]) -> dict[str, Path]:
    """A folder for each policy, so that one can be cloned without the others."""
    folders: dict[str, Path] = {}
    for number, name in enumerate(names, 1):
        folder = root.expanduser() / as_file_name(name)
        folders[name] = folder.with_name(f"{folder.name}-{number}") if folder in folders.values() else folder
    return folders


def _measures(spaces: Spaces, kpis: list[Kpi]) -> list[str]:
    agents = [agent_measure(agent) for agent in spaces.agents]
    if clashes := [kpi.name for kpi in kpis if kpi.name in agents]:
        raise ConfigError(f"the KPI {clashes[0]} has the name of an agent's return; give it another key in the info")
    return [RETURN, *agents, *(kpi.name for kpi in kpis)]


def _results_file(options: _Options, summary: Summary) -> ResultsFile | None:
    if options.out is None:
        return None
    try:
        earlier = set_aside([options.out, options.out.with_suffix(".png")])
    except OSError as error:
        raise ConfigError(f"cannot write {options.out}: {error.strerror}") from None
    if earlier:
        click.echo(f"what was there before is now {' and '.join(map(str, earlier))}", err=True)
    return ResultsFile(options.out, summary.measures, is_recorded=options.record is not None)


def _watched(runner: EpisodeRunner, jobs: list[Job], kpis: list[Kpi]) -> Iterator[Outcome]:
    """The runner's outcomes. Meanwhile this shows the progress, the lost episodes and the KPIs that are missing."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    unseen = {kpi.name for kpi in kpis}
    lost = 0
    said_at = time.monotonic()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, refresh_per_second=2
    ) as bar:
        task = bar.add_task("episodes", total=len(jobs))
        for count, outcome in enumerate(runner.run(jobs), 1):
            yield outcome
            bar.advance(task)
            if outcome.status is Status.LOST:
                lost += 1
                if lost <= _LOSSES_SHOWN_IN_FULL:
                    policy, scenario, seed = outcome.job
                    cause = "\n".join(map(one_line, outcome.error.splitlines()))
                    console.print(f"{one_line(policy)} in {one_line(scenario)}, with the seed {seed}, is lost: {cause}")
            elif unseen:
                if missing := sorted(unseen - outcome.kpis.keys()):
                    console.print(one_line(explain_missing(missing, outcome.last_info)))
                unseen.clear()
            if not console.is_terminal and time.monotonic() - said_at > _LINE_PERIOD_S:
                said_at = time.monotonic()
                console.print(f"{count:,} of {len(jobs):,} episodes, {lost} lost")
