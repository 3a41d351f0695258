"""A turn-based PettingZoo game. Players take one to three stones, and whoever takes the last one wins.

remote-sim train local://nim:Nim --stop-iterations 5
"""

import numpy as np
from gymnasium import spaces
from pettingzoo import AECEnv


class Nim(AECEnv):
    metadata = {"name": "nim"}  # noqa: RUF012
    possible_agents = ["first", "second"]  # noqa: RUF012

    def observation_space(self, agent):
        return spaces.Discrete(16)

    def action_space(self, agent):
        return spaces.Discrete(3, start=1)

    def reset(self, seed=None, options=None):
        self.stones = int(np.random.default_rng(seed).integers(5, 16))
        self.agents, self.agent_selection = list(self.possible_agents), "first"
        self.rewards, self._cumulative_rewards = dict.fromkeys(self.agents, 0), dict.fromkeys(self.agents, 0)
        self.terminations, self.truncations = dict.fromkeys(self.agents, False), dict.fromkeys(self.agents, False)
        self.infos = {agent: {} for agent in self.agents}

    def observe(self, agent):
        return self.stones

    def step(self, action):
        player = self.agent_selection
        if self.terminations[player]:
            return self._was_dead_step(action)
        other = "second" if player == "first" else "first"
        self.stones = max(self.stones - int(action), 0)
        if not self.stones:
            self.rewards, self.terminations = {player: 1, other: -1}, dict.fromkeys(self.agents, True)
            self._accumulate_rewards()
        self.agent_selection = other
