"""The callback that ties an algorithm to its runners. Checkpoints name it."""

from __future__ import annotations

import time

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core import COMPONENT_ENV_TO_MODULE_CONNECTOR, COMPONENT_MODULE_TO_ENV_CONNECTOR
from ray.rllib.utils.metrics import ENV_RUNNER_RESULTS, EVALUATION_RESULTS

from bridge.nested import Results
from bridge.rllib import compat
from bridge.rllib.learning import replay
from bridge.rllib.learning.ppo import QuickPPOLearner
from bridge.rllib.learning.threads import ThreadLimit, is_large
from bridge.rllib.plan import Style, plan_of, style_of
from bridge.rllib.sampling.group_hooks import RunnerGroupHooks
from bridge.rllib.sampling.metrics import RESULTS_KEY

# A runner takes its calls in order, so one that is later than this still has the state before it samples.
_SET_STATE_S = 5.0


class RemoteSimCallback(RLlibCallback):
    """`autoconfigure` puts this before the user's callbacks."""

    def on_algorithm_init(self, *, algorithm: Algorithm, **kwargs: object) -> None:
        """Wraps the calls to the runners, the training step, and the saving of state."""
        self._evaluation_s = 0.0
        self._is_first_iteration = True
        self._evaluated: Results = {}
        hooks = []
        for group, config in (
            (algorithm.env_runner_group, algorithm.config),
            (algorithm.eval_env_runner_group, algorithm.evaluation_config),
        ):
            if group is not None:
                group.remote_sim = RunnerGroupHooks(group, config)
                hooks.append(group.remote_sim)
        _save_run_states(algorithm, hooks)
        if algorithm.env_runner_group is not None:
            _wrap_training(algorithm)

    def on_evaluate_start(self, *, algorithm: Algorithm, **kwargs: object) -> None:
        """Gives the evaluation new episodes, and the connectors' trained state."""
        self._evaluation_began = time.monotonic()
        group = algorithm.eval_env_runner_group
        config = algorithm.evaluation_config
        if group is None:
            return
        if config.evaluation_force_reset_envs_before_iteration:
            group.remote_sim.state.restart()
        if config.broadcast_env_runner_states:
            # RLlib never gives a local runner the trained state of connectors, such as a MeanStdFilter,
            # and skips a remote one while it takes an earlier request to be unanswered.
            trained = algorithm.env_runner
            to_module = compat.env_to_module(trained) if trained else algorithm.env_to_module_connector
            to_env = compat.module_to_env(trained) if trained else algorithm.module_to_env_connector
            state = {
                COMPONENT_ENV_TO_MODULE_CONNECTOR: to_module.get_state(),
                COMPONENT_MODULE_TO_ENV_CONNECTOR: to_env.get_state(),
            }
            has_local = group.local_env_runner is not None
            group.foreach_env_runner(
                lambda runner: runner.set_state(state), local_env_runner=has_local, timeout_seconds=_SET_STATE_S
            )

    def on_evaluate_end(self, *, algorithm: Algorithm, evaluation_metrics: Results, **kwargs: object) -> None:
        """Adds the evaluation's KPIs to its results, and counts its time."""
        if algorithm.eval_env_runner_group is not None:
            self._evaluated = {}
            algorithm.eval_env_runner_group.remote_sim.write_returns(self._evaluated)
            _add_episodes(evaluation_metrics, self._evaluated)
        if not algorithm.config.evaluation_parallel_to_training:
            self._evaluation_s += time.monotonic() - self._evaluation_began

    def on_train_result(self, *, algorithm: Algorithm, result: Results, **kwargs: object) -> None:
        """Adds the means over recent episodes, and the shares of time, to an iteration's results."""
        _add_shares(result.get(EVALUATION_RESULTS, {}), algorithm.evaluation_config)
        _add_episodes(result.get(EVALUATION_RESULTS, {}), self._evaluated)
        if self._evaluated:  # RLlib repeats an evaluation's figures until the next.
            self._evaluated[RESULTS_KEY]["episodes_new_in_mean"] = 0
        own = result.get(ENV_RUNNER_RESULTS, {}).get(RESULTS_KEY)
        if own and own["runner_s"] > 0:
            if self._is_first_iteration:  # A runner's clock has only run up to its last sample.
                whole_s = max(result["time_this_iter_s"] * (algorithm.config.num_env_runners or 1), own["runner_s"])
                own["simulator_held_s"] *= whole_s / own["runner_s"]
                own["runner_s"] = whole_s
            _add_shares(result, algorithm.config)
            own["evaluation_s"] = self._evaluation_s
            algorithm.env_runner_group.remote_sim.write_returns(result[ENV_RUNNER_RESULTS])
        self._evaluation_s = 0.0
        self._is_first_iteration = False


def _add_episodes(section: Results, evaluated: Results) -> None:
    own = section.get(ENV_RUNNER_RESULTS, {}).get(RESULTS_KEY)
    if own is not None:
        own.update(evaluated.get(RESULTS_KEY, {}))


def _add_shares(section: Results, config: AlgorithmConfig) -> None:
    own = section.get(ENV_RUNNER_RESULTS, {}).get(RESULTS_KEY)
    if own and own["runner_s"] > 0:
        own["utilisation"] = min(own["simulator_busy_s"] / max(own["simulator_held_s"], 1e-9), 1.0)
        own["instances"] = own["simulator_held_s"] / own["runner_s"] * (config.num_env_runners or 1)
        own["lost_share"] = own["episodes_lost"] / max(own["episodes_lost"] + own["episodes_finished"], 1)


def _wrap_training(algorithm: Algorithm) -> None:
    config = algorithm.config
    hooks = algorithm.env_runner_group.remote_sim
    learner = compat.local_learner(algorithm)
    if isinstance(learner, QuickPPOLearner) and not config.num_env_runners:
        learner.meanwhile = algorithm.env_runner.sample_meanwhile
    if style_of(config) is Style.REPLAY:
        replay.spread_updates_over_round(algorithm)
        if "fitting" in plan_of(config):
            replay.replay_infos(algorithm)
    # Sums come out differently for each count of threads, so a run that is to repeat keeps one.
    is_repeatable = bool(config.env_config.get("lockstep"))
    has_large_model = learner is not None and any(map(is_large, learner.module.values()))
    threads = ThreadLimit(may_grow=has_large_model and not is_repeatable)
    training_step = algorithm.training_step

    def guarded_training_step() -> None:
        threads.adjust()
        with hooks.guard():
            return training_step()

    algorithm.training_step = guarded_training_step


def _save_run_states(algorithm: Algorithm, hooks: list[RunnerGroupHooks]) -> None:
    """Puts the seeds and scenarios into the algorithm's own state, since it may have no local runner."""
    get_state = algorithm.get_state
    set_state = algorithm.set_state

    def get_whole_state(*args: object, **kwargs: object) -> Results:
        return {**get_state(*args, **kwargs), RESULTS_KEY: [own.state.save() for own in hooks]}

    def set_whole_state(state: Results) -> None:
        set_state(state)
        for saved in state.get(RESULTS_KEY, ()):
            for own in hooks:
                own.state.load(saved)

    algorithm.get_state = get_whole_state
    algorithm.set_state = set_whole_state
