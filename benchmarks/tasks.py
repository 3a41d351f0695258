"""The tasks on which trainers race to a fixed return. They run under Gymnasium 0.29 too, which a rival needs."""

import os
import time
from typing import Callable, NamedTuple

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from benchmarks.workloads import Slow

LOG_VARIABLE = "RACE_LOG"


class Timetable(gym.Env):
    """A day of 720 steps, in which a lagging plant must follow a level that changes every two hours."""

    observation_space = spaces.Box(-2, 2, (3,), np.float32)
    action_space = spaces.Discrete(3)
    LEVELS = (-0.8, -0.8, -0.3, 0.6, 0.9, 0.2, -0.4, 0.3, 0.8, 0.9, 0.0, -0.6)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.minute, self.level = 0, self.np_random.uniform(-1, 1)
        return self.observe(), {}

    def step(self, action):
        self.level += 0.25 * (int(action) - 1 - self.level) + self.np_random.normal(0, 0.01)
        reward = 0.1 * (1 - abs(self.level - self.LEVELS[self.minute // 60]))
        self.minute += 1
        return self.observe(), float(reward), False, self.minute >= 720, {}

    def observe(self):
        angle = 2 * np.pi * self.minute / 720
        return np.array([np.sin(angle), np.cos(angle), self.level], np.float32)


class Pressure(gym.Env):
    """Holds a vessel at a set pressure. Observations are in pascals and kelvins, and rewards in cents."""

    observation_space = spaces.Box(0, 1e7, (3,), np.float32)
    action_space = spaces.Box(-1, 1, (1,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps, self.kelvin = 0, self.np_random.uniform(280, 320)
        self.pascal, self.wanted = self.np_random.uniform(4e5, 6e5, 2)
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.pascal += 2e4 * float(np.clip(action[0], -1, 1)) + 200 * (self.kelvin - 300)
        self.pascal = float(np.clip(self.pascal, 1e5, 9e5))
        return self.observe(), -abs(self.pascal - self.wanted) / 10, False, self.steps >= 100, {}

    def observe(self):
        return np.array([self.pascal, self.wanted, self.kelvin], np.float32)


class Catch(gym.Env):
    """A paddle must catch a falling ball, and sees only a 40 x 40 colour picture."""

    observation_space = spaces.Box(0, 255, (40, 40, 3), np.uint8)
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.row, self.column, self.paddle = 0, int(self.np_random.integers(10)), 5
        return self.observe(), {}

    def step(self, action):
        self.row += 1
        self.paddle = int(np.clip(self.paddle + int(action) - 1, 0, 9))
        has_landed = self.row == 9
        return self.observe(), float(has_landed and self.paddle == self.column), has_landed, False, {}

    def observe(self):
        cells = np.zeros((10, 10, 3), np.uint8)
        cells[self.row, self.column, 0] = cells[9, self.paddle, 1] = 255
        return cells.repeat(4, axis=0).repeat(4, axis=1)


class Reach(gym.Env):
    """A point with inertia must move to a target in the plane."""

    observation_space = spaces.Box(-9, 9, (6,), np.float32)
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.target = self.np_random.uniform(-1, 1, (2, 2))
        self.speed, self.steps = np.zeros(2), 0
        return self.observe(), {}

    def step(self, action):
        self.steps += 1
        self.speed = 0.9 * self.speed + 0.03 * np.clip(action, -1, 1)
        self.place = np.clip(self.place + self.speed, -3, 3)
        return self.observe(), -float(np.linalg.norm(self.place - self.target)), False, self.steps >= 50, {}

    def observe(self):
        return np.concatenate([self.place, self.speed, self.target]).astype(np.float32)


class Task(NamedTuple):
    make: Callable[[], gym.Env]
    goal: float
    episodes: int  # The goal is the mean of this many, the last that ended.
    is_held_out: bool  # The defaults were settled without it.


def gymnasium_task(name):
    return lambda: gym.make(name, disable_env_checker=True)


TASKS = {
    "cartpole": Task(gymnasium_task("CartPole-v1"), 150, 100, False),
    "timetable": Task(Timetable, 50, 8, False),
    "pressure": Task(Pressure, -150_000, 100, False),
    "catch": Task(Catch, 0.7, 100, False),
    "acrobot": Task(gymnasium_task("Acrobot-v1"), -200, 50, True),
    "reach": Task(Reach, -20, 100, True),
}


class Refereed(gym.Wrapper):
    """Logs each finished episode, and its first step, so that one referee can judge every trainer."""

    def __init__(self, env, path):
        super().__init__(env)
        self.path, self.has_stepped = path, False

    def reset(self, **arguments):
        self.gained, self.steps = 0.0, 0
        return self.env.reset(**arguments)

    def step(self, action):
        outcome = self.env.step(action)
        self.gained += float(outcome[1])
        self.steps += 1
        if outcome[2] or outcome[3]:
            self.write(f"episode {time.time()} {self.gained} {self.steps}")
        elif not self.has_stepped:
            self.write(f"step {time.time()}")
        self.has_stepped = True
        return outcome

    def write(self, line):
        with open(self.path, "a") as log:
            log.write(line + "\n")


def remote(name):
    """The task, slowed as a remote simulator is: lognormal steps with a mean of 20 ms, and resets of 0.3 s."""
    return Refereed(Slow(TASKS[name].make(), 0.02, 1.0, 0.3), os.environ[LOG_VARIABLE])


def instant(name):
    """The task at full speed, for counting steps."""
    return TASKS[name].make()
