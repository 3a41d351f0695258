"""The driver's side of the runners: it briefs them, and raises the errors that RLlib would only log."""

from __future__ import annotations

import contextlib
import functools
import itertools
import traceback
from typing import Any, Callable, Iterator, NamedTuple

import ray
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EVALUATION_RESULTS

from bridge.rllib.autoconfig.replicas import scale_back
from bridge.rllib.plan import Style, max_seeds_per_call, plan_of, steps_in_round, style_of
from bridge.rllib.runner import DriverState
from bridge.rllib.sampling.metrics import RESULTS_KEY
from bridge.rllib.sampling.quota import start_tally
from bridge.rllib.sampling.seeds import Seeds
from sim_protocol.errors import RemoteSimError

_STOP_S = 10.0
_LATE_S = 30.0
_SAMPLING_METHODS = ("sample", "sample_get_state_and_metrics")


class RemoteSimCallback(RLlibCallback):
    """`autoconfigure` puts this before the user's callbacks."""

    def on_algorithm_init(self, *, algorithm: Any, **kwargs: Any) -> None:
        for group, config in (
            (algorithm.env_runner_group, algorithm.config),
            (algorithm.eval_env_runner_group, algorithm.evaluation_config),
        ):
            if group is not None:
                group.remote_sim = RunnerGroupHooks(group, config)
        if algorithm.env_runner_group is not None:
            algorithm.training_step = algorithm.env_runner_group.remote_sim.guard()(algorithm.training_step)

    def on_train_result(self, *, algorithm: Any, result: Any, **kwargs: Any) -> None:
        for section, config in (
            (result, algorithm.config),
            (result.get(EVALUATION_RESULTS, {}), algorithm.evaluation_config),
        ):
            own = section.get(ENV_RUNNER_RESULTS, {}).get(RESULTS_KEY)
            if own and own["runner_s"] > 0:
                own["utilisation"] = min(own["simulator_busy_s"] / max(own["simulator_held_s"], 1e-9), 1.0)
                own["instances"] = own["simulator_held_s"] / own["runner_s"] * (config.num_env_runners or 1)
                own["lost_share"] = own["episodes_lost"] / max(own["episodes_lost"] + own["episodes_finished"], 1)


class _Report(NamedTuple):
    result: Any
    error: RemoteSimError | None
    seed_floor: int
    steps: int


class _Memory:
    """Stands in for a local runner, which otherwise holds these."""

    def __init__(self, config: Any) -> None:
        self.seeds = Seeds(config.seed, 0, config.num_env_runners + 1, is_evaluation=config.in_evaluation)
        self.reset_options = config.env_config.get("reset_options")
        self.interruptions = 0


class RunnerGroupHooks:
    """Wraps the calls that one group makes to its runners. RLlib has no hook inside its sampling loops."""

    def __init__(self, group: Any, config: Any) -> None:
        self._group, self._config = group, config
        self.memory = group.local_env_runner or _Memory(config)
        self._tally = start_tally() if config.num_env_runners > 1 and not config.in_evaluation else None
        if self._tally:  # A runner's time must not run while this starts.
            ray.get(self._tally.seconds_since_working.remote())
        self._sample_timeouts = {config.sample_timeout_s, config.evaluation_sample_timeout_s} - {None, 0}
        self._rounds, self._delivered = itertools.count(), 0
        self._foreach = group.foreach_env_runner
        group.foreach_env_runner = functools.partial(self._call, self._foreach)
        group.foreach_env_runner_async_fetch_ready = functools.partial(
            self._call, group.foreach_env_runner_async_fetch_ready
        )
        group.stop = self._stop

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """A training step that is cut short may drop a sample, and a replay buffer refuses what follows it."""
        try:
            yield
        except BaseException:
            self.memory.interruptions += 1
            self._delivered = 0
            raise

    def _call(self, original: Callable[..., Any], func: Any, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("return_obj_refs") or not (callable(func) or func in _SAMPLING_METHODS):
            return original(func, *args, **kwargs)
        memory, seeds, before = self.memory, self.memory.seeds, self._delivered
        briefing = DriverState(
            next(self._rounds), before, self._tally, seeds.floor, memory.reset_options, memory.interruptions
        )
        if kwargs.get("timeout_seconds") in self._sample_timeouts:
            # Runners return before the timeout. On a loaded machine, what is only late must not be dropped.
            kwargs["timeout_seconds"] += _LATE_S
        healthy = self._group.num_healthy_remote_workers()
        outcomes = original(functools.partial(_call_runner, func, briefing), *args, **kwargs)
        if self._group.num_healthy_remote_workers() < healthy:
            seeds.skip_lost(max_seeds_per_call(self._config))
        has_ids = kwargs.get("return_actor_ids")
        reports = [outcome[1] if has_ids else outcome for outcome in outcomes]
        for report in reports:
            if isinstance(report, _Report):
                seeds.continue_from(max(report.seed_floor, seeds.floor))
                self._delivered += report.steps
                if report.error:
                    self._delivered = 0
                    raise report.error
        style, goal = style_of(self._config), steps_in_round(self._config)
        if style is Style.REPLAY:  # A round has a fixed number of updates, so its surplus counts against the next.
            self._delivered = max(self._delivered - goal, 0) if self._delivered > before else before
        elif not reports or style is Style.STREAM or self._delivered >= goal:
            self._delivered = 0
        results = [report.result if isinstance(report, _Report) else report for report in reports]
        return [(outcome[0], result) for outcome, result in zip(outcomes, results)] if has_ids else results

    def _stop(self) -> None:
        """As RLlib's, with a deadline. A runner that is then killed frees its instances all the same."""
        try:
            with contextlib.suppress(ray.exceptions.RayError):
                self._foreach(lambda runner: runner.stop(), healthy_only=False, timeout_seconds=_STOP_S)
        finally:
            self._group._worker_manager.clear()
            if self._tally:
                ray.kill(self._tally)
            if not self._config.in_evaluation:
                scale_back(plan_of(self._config).get("scaling", ""))


def _call_runner(func: Any, briefing: DriverState, runner: Any, /, *args: Any, **kwargs: Any) -> Any:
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
    return _Report(result, error, runner.seeds.floor, runner.steps_delivered)
