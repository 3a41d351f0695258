"""A simulator of your own: hold a tank of water at a set temperature."""

import gymnasium as gym
import numpy as np


class Boiler(gym.Env):
    observation_space = gym.spaces.Box(-2.0, 2.0, (2,), np.float32)  # error and setpoint, in 100 K
    action_space = gym.spaces.Box(0.0, 1.0, (1,), np.float32)  # heater power

    def __init__(self, heat_loss=0.02):
        self.heat_loss = heat_loss

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.setpoint = (options or {}).get("setpoint", 60.0)
        self.temperature, self.minutes = self.np_random.uniform(20, 80), 0
        return self._observe(), {}

    def step(self, action):
        self.temperature += 2.5 * float(action[0]) - self.heat_loss * (self.temperature - 20)
        self.minutes += 1
        reward = -abs(self.temperature - self.setpoint) / 10
        return self._observe(), reward, False, self.minutes >= 100, {"temperature": self.temperature}

    def _observe(self):
        return np.array([self.temperature - self.setpoint, self.setpoint], np.float32) / 100
