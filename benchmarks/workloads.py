"""The simulators that every contestant runs."""

import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


def pendulum():
    return gym.make("Pendulum-v1", disable_env_checker=True)


def mujoco():
    return gym.make("HalfCheetah-v5", disable_env_checker=True)


def atari():
    import ale_py

    ale_py.ALEInterface.setLoggerMode(ale_py.LoggerMode.Error)
    return gym.make("ALE/MsPacman-v5", disable_env_checker=True)


class Toy(gym.Env):
    observation_space = spaces.Box(-1, 1, (4,), np.float32)
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), 1.0, False, False, {}

    def observe(self):
        return np.zeros(4, np.float32)


class Frames(Toy):
    """Noise that costs nothing to make and cannot be compressed, so only moving it counts."""

    def __init__(self):
        self.observation_space = spaces.Box(0, 255, (480, 640, 3), np.uint8)
        self.frame = np.random.default_rng(0).integers(0, 256, (480, 640, 3), np.uint8)

    def observe(self):
        self.frame[0, 0, 0] ^= 1
        return self.frame


class Nested(Toy):
    def __init__(self, leaves=50):
        group = spaces.Dict({f"sensor{i}": spaces.Box(-1, 1, (3,), np.float32) for i in range(10)})
        self.observation_space = spaces.Dict({f"part{i}": group for i in range(leaves // 10)})
        self.observation, self.steps = self.observation_space.sample(), 0

    def observe(self):
        return self.observation

    def step(self, action):
        self.steps += 1
        info = {f"key{i}": self.steps + i if i % 2 else self.steps / 7 for i in range(20)}
        return self.observation, 1.0, False, False, info


class HoldsGil(Toy):
    def step(self, action):
        sum(i * i for i in range(40_000))
        return super().step(action)


class Slow(gym.Wrapper):
    """Makes any env wait as a remote solver would: lognormal steps, and a costly reset."""

    def __init__(self, env, step_s, sigma, reset_s):
        super().__init__(env)
        self.step_s, self.sigma, self.reset_s, self.delays = step_s, sigma, reset_s, np.random.default_rng()

    def reset(self, **arguments):
        time.sleep(self.reset_s)
        return super().reset(**arguments)

    def step(self, action):
        time.sleep(self.step_s * self.delays.lognormal(-(self.sigma**2) / 2, self.sigma))
        return super().step(action)


class EndsAtRandom(Toy):
    def __init__(self, mean_steps):
        self.mean_steps = mean_steps

    def step(self, action):
        return self.observe(), 1.0, bool(self.np_random.random() < 1 / self.mean_steps), False, {}


def long_tailed(config=None):
    return Slow(EndsAtRandom(100), 0.02, 1.0, 0.3)


def even(step_s=0.02):
    return Slow(EndsAtRandom(100), step_s, 0.0, 0.0)


def long_tailed_cartpole(config=None):
    return Slow(gym.make("CartPole-v1"), 0.02, 1.0, 0.3)


class EvenPair:
    """Two agents and even 20 ms steps, with PettingZoo's parallel interface."""

    possible_agents = ("left", "right")

    def observation_space(self, agent):
        return Toy.observation_space

    def action_space(self, agent):
        return Toy.action_space

    def reset(self, seed=None, options=None):
        self.agents, self.steps = list(self.possible_agents), 0
        return self.each(np.zeros(4, np.float32)), self.each({})

    def step(self, actions):
        time.sleep(0.02)
        self.steps += 1
        if self.steps == 100:
            self.agents = []
        each = self.each
        return each(np.zeros(4, np.float32)), each(1.0), each(not self.agents), each(False), each({})

    def each(self, value):
        return dict.fromkeys(self.possible_agents, value)
