"""A user's simulator. It needs its base image, a requirement and a data file, and writes wherever it likes."""

import contextlib
import getpass
import os
from pathlib import Path

import gymnasium as gym
import numpy as np
import simpy
import vendor_licence
from physics import flow


class Tank(gym.Env):
    observation_space = gym.spaces.Box(-100, 100, (1,), np.float32)
    action_space = gym.spaces.Discrete(vendor_licence.SEATS)

    def __init__(self):
        self.length = int(Path("data/length.txt").read_text())
        for folder in (Path.cwd(), Path("data"), Path.home(), Path("/dev/shm")):
            (folder / f"{getpass.getuser()}-{os.getpid()}.log").write_text("started")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = simpy.Environment()
        self.level = 0.0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.clock.run(self.clock.now + 1)
        self.level += flow(action)
        # Tests make these files to cause one fault, and to let the run reach its return.
        with contextlib.suppress(FileNotFoundError):
            os.remove("/tmp/overflow")
            raise OverflowError("the tank ran over")
        reward = 100.0 * os.path.exists("/tmp/solved") - abs(self.level - 4)
        return np.array([self.level], np.float32), reward, False, self.clock.now >= self.length, {}
