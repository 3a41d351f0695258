"""A simulator's spaces as RLlib is shown them: RLlib ignores `start`, so here every choice starts at 0."""

from __future__ import annotations

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.vector.sync_vector_multi_agent_env import SyncVectorMultiAgentEnv

from sim_protocol.spaces import Spaces


class PolicySpaces:
    def __init__(self, real: Spaces) -> None:
        self.real = real
        self.observation_space, self.action_space = _from_zero(real.observation), _from_zero(real.action)
        self._shifts_observations = self.observation_space != real.observation
        self._shifts_actions = self.action_space != real.action

    def to_policy(self, observations: Any) -> Any:
        """Takes one observation or a batch; likewise `to_simulator`."""
        return _shift(self.real.observation, observations, np.subtract) if self._shifts_observations else observations

    def to_simulator(self, actions: Any) -> Any:
        return _shift(self.real.action, actions, np.add) if self._shifts_actions else actions

    def random_actions(self, count: int) -> Any:
        batched = batch_space(self.action_space, count)
        # It starts from a copy of the space's generator, and so would draw the same every time.
        batched.seed(int(self.action_space.np_random.integers(2**31)))
        return batched.sample()

    def spaces_only_env(self, num_envs: int) -> Any:
        """What RLlib and its callbacks find in `runner.env`: the spaces, and nothing to step."""
        if not self.real.multi_agent:
            return _SpacesOnly(self, num_envs)
        env = _AgentSpacesOnly(self)
        return SyncVectorMultiAgentEnv([lambda: env] * num_envs)


class _SpacesOnly(VectorEnv):
    def __init__(self, view: PolicySpaces, num_envs: int) -> None:
        self.num_envs = num_envs
        self.single_observation_space, self.single_action_space = view.observation_space, view.action_space
        self.observation_space = batch_space(view.observation_space, num_envs)
        self.action_space = batch_space(view.action_space, num_envs)


class _AgentSpacesOnly(MultiAgentEnv):
    def __init__(self, view: PolicySpaces) -> None:
        self.metadata: dict[str, Any] = {}
        self.observation_spaces, self.action_spaces = dict(view.observation_space), dict(view.action_space)
        self.agents = list(self.observation_spaces)
        super().__init__()


def _from_zero(space: Any) -> Any:
    if isinstance(space, spaces.Discrete):
        return spaces.Discrete(int(space.n)) if space.start else space
    if isinstance(space, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(space.nvec) if space.start.any() else space
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, _from_zero(member)) for key, member in space.items()])
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple([_from_zero(member) for member in space])
    return space


def _shift(space: Any, value: Any, move: Any) -> Any:
    if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
        return move(value, space.start, dtype=np.int64)
    if isinstance(space, spaces.Dict):
        return {key: _shift(space.spaces.get(key), item, move) for key, item in value.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(_shift(member, item, move) for member, item in zip(space, value))
    return value
