"""One remote multi-agent instance as an RLlib env."""

from __future__ import annotations

from typing import Hashable, Mapping

from ray.rllib.env.multi_agent_env import MultiAgentEnv

from bridge.env import OneInstance
from bridge.nested import Info, Nested, Step


class RemoteSimMultiAgentEnv(OneInstance, MultiAgentEnv):
    """A PettingZoo or RLlib multi-agent simulator behind `config["target"]`.

    Args:
        config: the env config, or just its target.
        overrides: keys of the env config.

    Raises:
        RemoteSimError: if the config is wrong, or the simulator cannot be reached or has only one agent.
    """

    def __init__(self, config: Mapping[str, object] | str | None = None, **overrides: object) -> None:
        self._connect(config, overrides, multi_agent=True)
        spaces = self._blocking.pool.spaces
        self.observation_spaces = {agent: own.observation for agent, own in spaces.agents.items()}
        self.action_spaces = {agent: own.action for agent, own in spaces.agents.items()}
        self.possible_agents = list(self.observation_spaces)
        self.agents = list(self.observation_spaces)
        super().__init__()

    def reset(
        self, *, seed: int | None = None, options: dict[str, object] | None = None
    ) -> tuple[dict[Hashable, Nested], Info]:
        """Starts an episode, and returns the observations and the infos, by agent."""
        observations: Nested
        observations, infos = self._reset(seed, options)
        self.agents = list(observations)
        self._leaving: set[Hashable] = set()
        return observations, infos

    def step(self, action: object) -> Step:
        """Takes an action for each agent that is to act, and returns RLlib's five dicts."""
        outcome = observations, rewards, terminated, truncated, infos = super().step(action)
        # RLlib checks a step's keys against `agents`, so those who leave stay listed for that step.
        present = [*(a for a in self.agents if a not in self._leaving), *observations, *rewards, *infos]
        self.agents = [agent for agent in dict.fromkeys(present) if agent in self.observation_spaces]
        self._leaving = {agent for agent in self.agents if terminated.get(agent) or truncated.get(agent)}
        return outcome
