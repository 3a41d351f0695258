"""A trained policy as a plain function. It needs no simulator and starts no Ray cluster."""

from __future__ import annotations

import os
from typing import Any

from ray.rllib import core

from bridge.batching.batch import Batch
from bridge.masks import FROM_METHOD, IN_INFO, find_mask, has_choices
from bridge.pool.events import Result
from bridge.rllib.autoconfig.probe import offline_runner
from bridge.rllib.checkpoints import last_reset_options, load_config, spaces_of
from bridge.rllib.plan import plan_of
from bridge.rllib.recording.base import Mode
from bridge.rllib.recording.spaces import Nested
from bridge.rllib.runs.run_folder import find_checkpoint
from sim_protocol.errors import InvalidValueError
from sim_protocol.spaces import MASK_KEY
from sim_protocol.spaces.conform import Conformance
from sim_protocol.values.flatten import prune
from sim_protocol.values.rows import Rows

_STEPS_KEPT = 256


class Policy:
    """Maps a simulator's raw observation to its raw action. Call `reset` before each episode.

    Attributes:
        spaces: the simulator's spaces.
        env_config: the run's, with the `reset_options` that training had last.
        obeys_masks: whether it keeps to an action mask, if it is given one.
    """

    def __init__(self, checkpoint: str | os.PathLike[str], explore: bool) -> None:
        folder = find_checkpoint(checkpoint)
        config = load_config(folder, for_training=False)
        self.spaces = spaces_of(config)
        self.env_config = {**config.env_config, "reset_options": last_reset_options(folder, config)}
        self._mask_source = plan_of(config).get("mask_source")
        self._conformance = Conformance(self.spaces)
        self._mode = Mode(explore=explore, random_actions=False)
        self._runner = runner = offline_runner(config, slots=1)
        self.obeys_masks: bool = runner.obeys_masks

        modules = folder / core.COMPONENT_LEARNER_GROUP / core.COMPONENT_LEARNER / core.COMPONENT_RL_MODULE
        by_id = dict(runner.module.items()) if config.is_multi_agent else {core.DEFAULT_MODULE_ID: runner.module}
        for module_id, module in by_id.items():
            module.restore_from_path(modules / module_id)
        parent = folder / core.COMPONENT_ENV_RUNNER if (folder / core.COMPONENT_ENV_RUNNER).is_dir() else folder
        runner._env_to_module.restore_from_path(parent / core.COMPONENT_ENV_TO_MODULE_CONNECTOR)
        runner._module_to_env.restore_from_path(parent / core.COMPONENT_MODULE_TO_ENV_CONNECTOR)
        for connector in runner._env_to_module.connectors:
            if hasattr(connector, "_update_stats"):  # MeanStdFilter stays as it was trained.
                connector._update_stats = False
        self.reset()

    def reset(self) -> None:
        """Forgets the episode so far: recurrent state, and stacked frames."""
        self._recorder = self._runner.make_recorder()
        self._recorder.begin(0, 0)
        self._steps = 0

    def __call__(
        self,
        observation: Nested,
        reward: float | dict[Any, float] = 0.0,
        *,
        info: dict[Any, Any] | None = None,
        action_mask: Nested = None,
    ) -> Nested:
        """Chooses an action. With several agents, each argument is keyed by agent, for those that are to act.

        Args:
            observation: as the simulator gave it.
            reward: the previous step's. It matters only to connectors that pass it to the model.
            info: the one that came with the observation. It matters to such connectors, or if it has an action mask.
            action_mask: what the simulator's `action_masks()` returns.

        Raises:
            InvalidValueError: if the observation does not fit its space, or a mask is needed and missing.
        """
        info = None if info is None else prune(info, "info", {})
        flag: object = False
        if self.spaces.multi_agent:
            rewards = reward if isinstance(reward, dict) else {}
            reward = {agent: rewards.get(agent, 0.0) for agent in observation}
            masks = dict(action_mask or {})
            info = {
                agent: self._with_mask(
                    None if info is None else info.get(agent, {}),
                    masks.get(agent),
                    self.spaces.action.get(agent),
                )
                for agent in observation
            }
            flag = {}
        else:
            info = self._with_mask(info, action_mask, self.spaces.action)
        result = Result.made_up(0, (observation, reward, flag, flag, info), is_reset=not self._steps)
        self._conformance.check_results(Rows(result.layout, result.row, 1))
        self._recorder.observe([result], Batch([result]), (), self._mode)
        [(_, actions)] = self._recorder.act(self._mode, 2**62)
        self._steps += 1
        if self._steps % _STEPS_KEPT == 0:
            self._recorder.cut(finished_only=False)
            self._runner.metrics.reduce()
        return actions.values()[0]

    def _with_mask(self, info: dict[str, object] | None, mask: Nested, actions: Any) -> dict[str, object]:
        if mask is not None:
            return {**(info or {}), MASK_KEY: mask}
        if not (self.obeys_masks and has_choices(actions)) or find_mask(None, info) is not None:
            return info or {}
        if self._mask_source == FROM_METHOD or (self._mask_source == IN_INFO and info is None):
            remedy = "action_mask=env.action_masks()" if self._mask_source == FROM_METHOD else "info=info"
            raise InvalidValueError(f"this policy was trained with action masks; pass `{remedy}`")
        return info or {}


def load_policy(checkpoint: str | os.PathLike[str], *, explore: bool = False) -> Policy:
    """Loads a checkpoint with the flattening, normalisation, masks, state and action scaling of its training.

    Args:
        checkpoint: a checkpoint, a Tune `Checkpoint`, a run's folder, or a run's `best`.
        explore: whether to sample actions, as in training, instead of taking the likeliest.

    Raises:
        ConfigError: if there is no such checkpoint, or its model or connectors need code that is missing.
    """
    return Policy(checkpoint, explore)
