"""The driver's side of a group of runners: it briefs them, and raises the errors that RLlib would only log."""

from __future__ import annotations

import contextlib
import functools
import itertools
import logging
import traceback
from typing import Callable, Iterator, NamedTuple

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup

from bridge.nested import Nested, Results
from bridge.rllib import compat
from bridge.rllib.autoconfig.replicas import scale_back
from bridge.rllib.autoconfig.ticket import ticket_of
from bridge.rllib.plan import Style, max_seeds_per_call, steps_in_round, style_of
from bridge.rllib.sampling.metrics import Outcome
from bridge.rllib.sampling.quota import start_counter
from bridge.rllib.sampling.returns import ENOUGH_EPISODES, RecentReturns
from bridge.rllib.sampling.run_state import DriverState, RunState
from bridge.settings import Settings
from bridge.tools.fault_file import FaultFile
from sim_protocol.errors import RemoteSimError

_STOP_S = 10.0
_LATE_S = 30.0
_SAMPLING_METHODS = ("sample", "sample_get_state_and_metrics")

RunnerCall = Callable[..., object]


class _Report(NamedTuple):
    """What a remote runner returns: the result of RLlib's call, and what the driver must know beside it."""

    result: object
    error: RemoteSimError | None
    seed_floor: int
    steps: int
    outcomes: list[Outcome]
    fault_files: list[FaultFile]


class RunnerGroupHooks:
    """Wraps the calls that one group makes to its runners. RLlib has no hook inside its sampling loops."""

    def __init__(self, group: EnvRunnerGroup, config: AlgorithmConfig) -> None:
        self._group = group
        self._config = config
        self.state: RunState = group.local_env_runner.run_state if group.local_env_runner else RunState(config)
        instances = config.num_envs_per_env_runner * (config.num_env_runners or 1)
        least = min(max(instances, ENOUGH_EPISODES), config.metrics_num_episodes_for_smoothing)
        self._returns = RecentReturns(least)
        self._counter = start_counter() if config.num_env_runners and not config.in_evaluation else None
        self._sample_timeouts = {config.sample_timeout_s, config.evaluation_sample_timeout_s} - {None, 0}
        self._rounds = itertools.count()
        self._delivered = 0
        self._foreach = group.foreach_env_runner
        group.foreach_env_runner = functools.partial(self._call, self._foreach)
        group.foreach_env_runner_async_fetch_ready = functools.partial(
            self._call, group.foreach_env_runner_async_fetch_ready
        )
        group.stop = self._stop

    def steps_taken(self) -> int:
        """About how many steps the simulators have taken since the group was built. Any thread may ask."""
        if self._counter:
            return int(ray.get(self._counter.steps.remote(), timeout=_STOP_S))
        return int(self._group.local_env_runner.steps_taken)

    def write_returns(self, results: Results) -> None:
        """Puts the means over recent episodes into an iteration's `env_runners` results, or an evaluation's."""
        if self._group.local_env_runner:
            self._returns.add(self._group.local_env_runner.take_report()[1])
        if self._config.in_evaluation:
            self._returns.write_evaluation(results)
        else:
            self._returns.write(results, multi_agent=self._config.is_multi_agent)

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A training step that is cut short may drop a sample, and a replay buffer refuses what follows it."""
        try:
            yield
        except BaseException:
            self.state.restart()
            self._delivered = 0
            raise

    def _call(
        self, original: Callable[..., list[Nested]], func: RunnerCall | str, *args: object, **kwargs: Nested
    ) -> list[Nested]:
        if kwargs.get("return_obj_refs") or not (callable(func) or func in _SAMPLING_METHODS):
            return original(func, *args, **kwargs)
        state = self.state
        briefing = DriverState(
            next(self._rounds), self._delivered, self._counter, state.seeds.floor, state.reset_options, state.restarts
        )
        if kwargs.get("timeout_seconds") in self._sample_timeouts:
            # Runners return before the timeout. On a loaded machine, what is only late must not be dropped.
            kwargs["timeout_seconds"] += _LATE_S
        healthy = self._group.num_healthy_remote_workers()
        outcomes = original(functools.partial(_call_runner, func, briefing), *args, **kwargs)
        if self._group.num_healthy_remote_workers() < healthy:
            state.seeds.skip_lost(max_seeds_per_call(self._config))
        has_ids = kwargs.get("return_actor_ids")
        reports = [outcome[1] if has_ids else outcome for outcome in outcomes]
        self._take_in(reports)
        results = [report.result if isinstance(report, _Report) else report for report in reports]
        return [(outcome[0], result) for outcome, result in zip(outcomes, results)] if has_ids else results

    def _take_in(self, reports: list[object]) -> None:
        self._save_faults([file for report in reports if isinstance(report, _Report) for file in report.fault_files])
        before = self._delivered
        seeds = self.state.seeds
        for report in reports:
            if isinstance(report, _Report):
                seeds.continue_from(max(report.seed_floor, seeds.floor))
                self._delivered += report.steps
                self._returns.add(report.outcomes)
                if report.error:
                    self._delivered = 0
                    raise report.error
        style = style_of(self._config)
        goal = steps_in_round(self._config)
        if style is Style.REPLAY:  # A round has a fixed number of updates, so its surplus counts against the next.
            self._delivered = max(self._delivered - goal, 0) if self._delivered > before else before
        elif not reports or style is Style.STREAM or self._delivered >= goal:
            self._delivered = 0

    def _save_faults(self, files: list[FaultFile]) -> None:
        try:
            for file in files:
                file.save(Settings.parse(self._config.env_config).fault_dir)
        except OSError as problem:
            logging.getLogger(__name__).warning("the episode of a fault could not be saved: %s", problem)

    def _stop(self) -> None:
        """As RLlib's, with a deadline. A runner that is then killed frees its instances all the same."""
        try:
            with contextlib.suppress(ray.exceptions.RayError):
                self._foreach(lambda runner: runner.stop(), healthy_only=False, timeout_seconds=_STOP_S)
        finally:
            compat.kill_runners(self._group)
            if self._counter:
                ray.kill(self._counter)
            if not self._config.in_evaluation:
                scale_back(ticket_of(self._config))


def _call_runner(
    func: RunnerCall | str, briefing: DriverState, runner: EnvRunner, /, *args: object, **kwargs: object
) -> object:
    call = getattr(runner, func) if isinstance(func, str) else functools.partial(func, runner)
    if not runner.worker_index:
        return call(*args, **kwargs)
    runner.brief(briefing)
    result = error = None
    try:
        result = call(*args, **kwargs)
    except RemoteSimError as raised:
        error = raised
    except Exception:
        if runner.has_sampled:  # RLlib restarts the runner. If the fault persists, it then ends up below.
            raise
        error = RemoteSimError(f"env runner {runner.worker_index} failed:\n{traceback.format_exc()}")
    steps, outcomes = runner.take_report()
    return _Report(result, error, runner.run_state.seeds.floor, steps, outcomes, runner.take_fault_files())
