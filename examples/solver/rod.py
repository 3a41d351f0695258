"""A command-line solver, driven through files. From this folder:

remote-sim train local://rod:RodEnv --stop-iterations 5
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gymnasium as gym
import numpy as np

SOLVER = [sys.executable, "-S", str(Path(__file__).resolve().with_name("solve.py"))]


class RodEnv(gym.Env):
    observation_space = gym.spaces.Box(0.0, 1.0, (5,), np.float32)
    action_space = gym.spaces.Box(0.0, 1.0, (1,), np.float32)

    def __init__(self):
        self.case_folder = Path(tempfile.mkdtemp())  # Inside the worker's own folder, which the server removes.

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.temperatures, self.steps = self.np_random.random(5).tolist(), 0
        return np.array(self.temperatures, np.float32), {}

    def step(self, action):
        case, result = self.case_folder / "case.json", self.case_folder / "result.json"
        case.write_text(json.dumps({"temperatures": self.temperatures, "heater": float(action[0])}))
        result.unlink(missing_ok=True)  # A stale result must not pass for a new one.
        # No timeout is needed: the server watches the solver's CPU and disk use, and ends it with the worker.
        subprocess.run(SOLVER, cwd=self.case_folder, check=True)
        self.temperatures, self.steps = json.loads(result.read_text())["temperatures"], self.steps + 1
        return np.array(self.temperatures, np.float32), -abs(self.temperatures[2] - 0.3), False, self.steps >= 20, {}
