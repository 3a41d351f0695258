"""A checkpoint's policy as a plain function. It needs no simulator and starts no Ray cluster."""

from __future__ import annotations

import itertools
import os
from typing import Sequence

from ray.rllib import core

from bridge.batching.batch import Batch
from bridge.policies.actor import Actions
from bridge.policies.onnx_policy import OnnxPolicy, is_onnx
from bridge.policies.trained import TrainedPolicy
from bridge.pool.events import Result
from bridge.rllib import compat
from bridge.rllib.autoconfig.probe import offline_runner
from bridge.rllib.checkpoints import last_reset_options, load_config, spaces_of
from bridge.rllib.plan import plan_of
from bridge.rllib.recording.base import Mode
from bridge.rllib.runs.run_folder import find_checkpoint
from sim_protocol.errors import ConfigError

# Steps are recorded as in training, and thrown away once there are so many.
_STEPS_KEPT = 256
# Past the end of any schedule of exploration.
_LAST_TIMESTEP = 2**62


class Policy(TrainedPolicy):
    """The policy in an RLlib checkpoint.

    Attributes:
        runner: an env runner that holds its modules and connectors, and connects to no server.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], explore: bool) -> None:
        folder = find_checkpoint(checkpoint)
        config = load_config(folder, for_training=False)
        super().__init__(spaces_of(config))
        runner = offline_runner(config, slots=1)
        self.runner = runner
        self.env_config = {**config.env_config, "reset_options": last_reset_options(folder, config)}
        self.mask_source = plan_of(config).get("mask_source")
        self.obeys_masks = runner.obeys_masks
        self.allows_infinity = runner.allows_infinity
        self.has_memory = runner.module.is_stateful() or runner.has_own_connectors
        self._mode = Mode(explore=explore, random_actions=False)
        self._episode_numbers = itertools.count()

        modules = folder / core.COMPONENT_LEARNER_GROUP / core.COMPONENT_LEARNER / core.COMPONENT_RL_MODULE
        by_id = dict(runner.module.items()) if config.is_multi_agent else {core.DEFAULT_MODULE_ID: runner.module}
        for module_id, module in by_id.items():
            module.restore_from_path(modules / module_id)
        parent = folder / core.COMPONENT_ENV_RUNNER if (folder / core.COMPONENT_ENV_RUNNER).is_dir() else folder
        compat.env_to_module(runner).restore_from_path(parent / core.COMPONENT_ENV_TO_MODULE_CONNECTOR)
        compat.module_to_env(runner).restore_from_path(parent / core.COMPONENT_MODULE_TO_ENV_CONNECTOR)
        for connector in compat.env_to_module(runner).connectors:
            compat.freeze_statistics(connector)

    def _make_slots(self, slots: int) -> None:
        self.runner.num_envs = slots
        if self.spaces.multi_agent:
            self.runner.env = self.runner.policy_spaces.spaces_only_env(max(slots, 1))
        self._recorder = self.runner.make_recorder()
        self._recorded: set[int] = set()
        self._steps_kept = 0

    def begin(self, slot: int, seed: int) -> None:
        if slot in self._recorded:
            self._recorded.remove(slot)
            self._recorder.lose(slot)

    def act(self, results: Sequence[Result]) -> Actions:
        for result in results:
            if result.slot not in self._recorded:
                self._recorded.add(result.slot)
                self._recorder.begin(result.slot, next(self._episode_numbers))
        self._recorder.observe(results, Batch(results), (), self._mode)
        actions = self._recorder.act(self._mode, _LAST_TIMESTEP)
        self._steps_kept += len(results)
        if self._steps_kept >= max(_STEPS_KEPT, 16 * len(self._recorded)):
            self._steps_kept = 0
            self._recorder.cut(finished_only=False)
            self.runner.metrics.reduce()
        return actions


def load_policy(checkpoint: str | os.PathLike[str], *, explore: bool = False) -> TrainedPolicy:
    """Loads a policy with the flattening, normalisation, masks, state and action scaling of its training.

    Args:
        checkpoint: a checkpoint, a Tune `Checkpoint`, a run's folder, a run's `best`, or an exported `.onnx` file.
        explore: whether to sample actions, as in training, instead of taking the likeliest.

    Returns:
        A function from the simulator's raw observation, or a batch of them, to its raw action.

    Raises:
        ConfigError: if there is no such checkpoint, or its model or connectors need code that is missing.
    """
    path = getattr(checkpoint, "path", checkpoint)
    if not is_onnx(path):
        return Policy(checkpoint, explore)
    if explore:
        raise ConfigError(f"{path} gives only the likeliest action; to explore, use the checkpoint")
    return OnnxPolicy(path)
