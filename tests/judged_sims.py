"""Simulators and controllers for the tests of `evaluate`, `export`, recording and Stable-Baselines3."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from tests import sims


class Meter(gym.Env):
    """Pays its action times the scenario's `price`, plus a bonus that its seed decides. Its infos have figures."""

    observation_space = spaces.Box(0, 99, (2,))
    action_space = spaces.Box(0, 4, (1,))

    def __init__(self, length=5, step_s=0.0):
        self.length = length
        self.step_s = step_s

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = options or {}
        self.bonus = (seed or 0) % 7
        self.steps = 0
        return self.observe(), {"energy": 1000.0}

    def step(self, action):
        time.sleep(self.step_s)
        self.steps += 1
        if self.bonus == self.options.get("fails_on") and self.steps == 2:
            sims.misbehave(self.options["fault"])
        info = {"energy": float(action[0]), "tank": {"level": self.steps}, "name": "meter"}
        reward = float(action[0]) * self.options.get("price", 1) + self.bonus
        return self.observe(), reward, False, self.steps >= self.length, info

    def observe(self):
        return np.array([self.steps, self.bonus], np.float32)


def one(observation):
    return [1.0]


def three(observation, info):
    return np.array([3.0 if "energy" in info else 0.0], np.float32)


def broken(observation):
    return 1 / 0


class Ramp:
    """Gives 0, 1, 2 and so on in each episode."""

    def __init__(self):
        self.calls = -1

    def __call__(self, observation):
        self.calls += 1
        return [float(self.calls)]


def first_choice(observations):
    return dict.fromkeys(observations, 1)


class Gate(Meter):
    """The episode with the seed 0 does not end until so many others have. They leave their marks in a folder."""

    def __init__(self, folder, others):
        super().__init__(length=2)
        self.folder = Path(folder)
        self.others = others

    def reset(self, *, seed=None, options=None):
        self.seed = seed
        return super().reset(seed=seed, options=options)

    def step(self, action):
        while self.seed == 0 and len(list(self.folder.iterdir())) < self.others:
            time.sleep(0.01)
        if self.seed:
            (self.folder / str(self.seed)).touch()
        return super().step(action)


class Unlike:
    """Two agents with different spaces. The picker's masks are in its info."""

    possible_agents = ("picker", "pusher")

    def observation_space(self, agent):
        return spaces.Discrete(4, start=2) if agent == "picker" else spaces.Box(-1, 1, (3,))

    def action_space(self, agent):
        return spaces.Discrete(3, start=1) if agent == "picker" else spaces.Box(2, 5, (2,))

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        self.random = np.random.default_rng(seed)
        self.steps = 0
        return self.observe()

    def step(self, actions):
        assert self.legal[actions["picker"] - 1], "an illegal action was taken"
        self.steps += 1
        rewards = {"picker": float(actions["picker"]), "pusher": float(np.sum(actions["pusher"]))}
        is_over = dict.fromkeys(self.agents, self.steps == 6)
        observations, infos = self.observe()
        return observations, rewards, is_over, dict.fromkeys(self.agents, False), infos

    def observe(self):
        self.legal = self.random.permutation(3) < 2
        seen = {"picker": int(self.random.integers(2, 6)), "pusher": self.random.random(3, np.float32)}
        return seen, {"picker": {"action_mask": self.legal}, "pusher": {}}


class Reach(gym.Env):
    """A goal-conditioned task, as hindsight replay needs."""

    point = spaces.Box(-9, 9, (1,))
    observation_space = spaces.Dict(observation=point, achieved_goal=point, desired_goal=point)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = np.zeros(1, np.float32)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.place = self.place + (1 if action else -1)
        self.steps += 1
        return self.observe(), -1.0, False, self.steps == 4, {"steps": self.steps}

    def observe(self):
        return {"observation": self.place, "achieved_goal": self.place, "desired_goal": np.full(1, 4, np.float32)}

    def compute_reward(self, achieved, desired, infos):
        assert all(1 <= info["steps"] <= 4 for info in infos)
        return np.where(np.all(achieved == desired, axis=-1), 0.0, -1.0)

    def pid(self):
        return os.getpid()


class ChoosyFromZero(sims.Choosy):
    """Stable-Baselines3 takes no `start`."""

    action_space = spaces.Discrete(6)

    def step(self, action):
        return super().step(action + 10)
