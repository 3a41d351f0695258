"""A trained policy as a plain function. It needs no simulator and starts no Ray cluster."""

from __future__ import annotations

from typing import Any

from ray.rllib import core

from bridge.batch import Batch
from bridge.rllib.autoconfig.probe import quiet_copy
from bridge.rllib.checkpoints import find_checkpoint, load_config, spaces_of
from bridge.rllib.recording.base import Mode
from bridge.rllib.recording.live import LiveRecorder, MultiAgentRecorder
from bridge.rllib.recording.spaces import PolicySpaces
from bridge.slots import Result
from sim_protocol.conform import Conformance
from sim_protocol.rows import Rows

_STEPS_KEPT = 256


class Policy:
    """Maps a simulator's raw observation to its raw action. Call `reset` before each episode."""

    def __init__(self, checkpoint: Any, explore: bool) -> None:
        folder = find_checkpoint(checkpoint)
        config = quiet_copy(load_config(folder))
        self.spaces, self.env_config = spaces_of(config), dict(config.env_config)
        self._view, self._conformance = PolicySpaces(self.spaces), Conformance(self.spaces)
        self._mode = Mode(explore=explore, random_actions=False)
        # A local runner that has remote ones beside it never connects.
        config.num_env_runners, config.create_env_on_local_worker = 1, True
        self._runner = runner = config.env_runner_cls(config=config, worker_index=0)

        modules = folder / core.COMPONENT_LEARNER_GROUP / core.COMPONENT_LEARNER / core.COMPONENT_RL_MODULE
        by_id = dict(runner.module.items()) if config.is_multi_agent else {core.DEFAULT_MODULE_ID: runner.module}
        for module_id, module in by_id.items():
            module.restore_from_path(modules / module_id)
        parent = folder / core.COMPONENT_ENV_RUNNER if config.create_local_env_runner else folder
        runner._env_to_module.restore_from_path(parent / core.COMPONENT_ENV_TO_MODULE_CONNECTOR)
        runner._module_to_env.restore_from_path(parent / core.COMPONENT_MODULE_TO_ENV_CONNECTOR)
        for connector in runner._env_to_module.connectors:
            if hasattr(connector, "_update_stats"):  # MeanStdFilter stays as it was trained.
                connector._update_stats = False
        self.reset()

    def reset(self) -> None:
        """Forgets the episode so far: recurrent state, and stacked frames."""
        self._recorder = (MultiAgentRecorder if self.spaces.multi_agent else LiveRecorder)(self._runner, self._view)
        self._recorder.begin(0, 0)
        self._steps = 0

    def __call__(self, observation: Any, reward: Any = 0.0) -> Any:
        """`reward` is the previous step's, and matters only to connectors that pass it to the model.

        With several agents, give the observations of those that are to act, keyed by agent.
        """
        flag: Any = False
        if self.spaces.multi_agent:
            rewards = reward if isinstance(reward, dict) else {}
            reward, flag = {agent: rewards.get(agent, 0.0) for agent in observation}, {}
        result = Result.made_up(0, (observation, reward, flag, flag, {}), is_reset=not self._steps)
        self._conformance.check_results(Rows(result.layout, result.row, 1))
        self._recorder.observe([result], Batch([result]), (), self._mode)
        [(_, actions)] = self._recorder.act(self._mode, 2**62)
        self._steps += 1
        if self._steps % _STEPS_KEPT == 0:
            self._recorder.cut(finished_only=False)
            self._runner.metrics.reduce()
        return actions.values()[0]


def load_policy(checkpoint: Any, *, explore: bool = False) -> Policy:
    """Loads a checkpoint with the flattening, normalisation, state and action scaling of its training."""
    return Policy(checkpoint, explore)
