"""An FMI 2 co-simulation FMU as an env, through FMPy. From this folder:

pythonfmu build -f tank_model.py
remote-sim train local://tank:TankEnv --stop-iterations 5
"""

import fmpy
import gymnasium as gym
import numpy as np


class TankEnv(gym.Env):
    observation_space = gym.spaces.Box(0.0, 10.0, (1,), np.float32)
    action_space = gym.spaces.Box(0.0, 1.0, (1,), np.float32)

    def __init__(self, fmu="Tank.fmu"):
        # This unpacks into the instance's own temporary folder, which the server removes.
        folder = fmpy.extract(fmu)
        description = fmpy.read_model_description(folder)
        self.references = {variable.name: [variable.valueReference] for variable in description.modelVariables}
        self.fmu = fmpy.instantiate_fmu(folder, description, "CoSimulation")

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.fmu.reset()
        self.fmu.setupExperiment(startTime=0.0)
        self.fmu.setReal(self.references["start_level"], [self.np_random.uniform(0.2, 3.0)])
        self.fmu.enterInitializationMode()
        self.fmu.exitInitializationMode()
        self.time = 0.0
        return self._observe(), {}

    def step(self, action):
        self.fmu.setReal(self.references["valve"], [float(action[0])])
        self.fmu.doStep(self.time, 1.0)
        self.time += 1.0
        level = self._observe()
        return level, -abs(float(level[0]) - 1.5), False, self.time >= 50, {}

    def _observe(self):
        return np.array(self.fmu.getReal(self.references["level"]), np.float32)

    def close(self):
        self.fmu.freeInstance()
