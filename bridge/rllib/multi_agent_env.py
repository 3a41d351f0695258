"""One remote multi-agent instance as an RLlib env."""

from __future__ import annotations

from typing import Any

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from bridge.env import OneInstance


class RemoteSimMultiAgentEnv(OneInstance, MultiAgentEnv):
    """A PettingZoo or RLlib multi-agent simulator behind `config["target"]`."""

    def __init__(self, config: Any = None, **overrides: Any) -> None:
        self._connect(config, overrides, multi_agent=True)
        spaces = self._blocking.pool.spaces
        self.observation_spaces, self.action_spaces = dict(spaces.observation), dict(spaces.action)
        self.possible_agents, self.agents = list(self.observation_spaces), list(self.observation_spaces)
        super().__init__()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        observations, infos = self._reset(seed, options)
        self.agents = list(observations)
        self._leaving: set[Any] = set()
        return observations, infos

    def step(self, action: Any) -> Any:
        outcome = observations, rewards, terminated, truncated, infos = super().step(action)
        # RLlib checks a step's keys against `agents`, so those who leave stay listed for that step.
        present = [*(a for a in self.agents if a not in self._leaving), *observations, *rewards, *infos]
        self.agents = [agent for agent in dict.fromkeys(present) if agent in self.observation_spaces]
        self._leaving = {agent for agent in self.agents if terminated.get(agent) or truncated.get(agent)}
        return outcome
