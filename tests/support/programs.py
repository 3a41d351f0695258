"""Simulators that do what ordinary Python programs do, each as the text of its own file."""

import textwrap

HEAD = """
import gymnasium as gym
import numpy as np

class Base(gym.Env):
    observation_space = gym.spaces.Box(-1e9, 1e9, (1,), np.float64)
    action_space = gym.spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), 0.0, False, False, {}
"""


def write_program(folder, body, first_lines=""):
    """Writes `program.py`, in which `body` defines `Sim` on top of `Base`. Returns its name for a server."""
    (folder / "program.py").write_text(first_lines + "\n" + HEAD + textwrap.dedent(body))
    return "program:Sim"
