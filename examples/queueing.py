"""A SimPy model that owns its loop: each job that arrives is sent to the quick machine or to the slow one."""

import numpy as np
import simpy
from gymnasium import spaces

from sim_server.loop_env import LoopEnv

MEAN_MINUTES = (1.0, 3.0)
JOBS = 100


class Workshop(LoopEnv):
    """It observes the jobs at each machine. The reward is minus the minutes that jobs spend in the workshop."""

    observation_space = spaces.Box(0, JOBS, (2,), np.float32)
    action_space = spaces.Discrete(2)

    def run(self, options):
        clock = simpy.Environment()
        machines = [simpy.Resource(clock) for _ in MEAN_MINUTES]
        jobs = np.zeros(2, np.float32)
        minutes = 0.0

        def work(choice):
            with machines[choice].request() as turn:
                yield turn
                yield clock.timeout(self.np_random.exponential(MEAN_MINUTES[choice]))
            jobs[choice] -= 1

        def arrive():
            nonlocal minutes
            for _ in range(JOBS):
                choice = self.decide(jobs.copy(), -minutes)
                jobs[choice] += 1
                clock.process(work(choice))
                gap = self.np_random.exponential(1.0)
                minutes = float(jobs.sum()) * gap
                yield clock.timeout(gap)

        clock.run(clock.process(arrive()))
        return jobs.copy(), -minutes
