"""PufferLib's multiprocessing vector env, the quickest peer on one machine. Its workers write into the batch."""

import contextlib
import os
import sys
import time

import numpy as np

from benchmarks import workloads
from benchmarks.harness import ROOT, rate


def best_rate(workload, count, action, seconds):
    """Its steps a second with each number of workers, both in step and with half of the envs in flight."""
    sys.path.append(str(ROOT / "build" / "pufferlib"))
    import pufferlib.emulation
    import pufferlib.vector

    def make(buf=None, seed=0):
        return pufferlib.emulation.GymnasiumPufferEnv(env_creator=getattr(workloads, workload), buf=buf)

    rates = {}
    for workers in {1, min(count, os.cpu_count())}:
        for batch in {count, count // workers}:
            env = pufferlib.vector.make(
                make,
                backend=pufferlib.vector.Multiprocessing,
                num_envs=count,
                num_workers=workers,
                batch_size=batch,
                overwork=True,
            )
            with contextlib.closing(env):
                actions = np.array([action] * batch)
                env.async_reset(0)

                def step(env=env, actions=actions):
                    env.recv()
                    env.send(actions)
                    return len(actions)

                rate(step, seconds / 3)
                rates[f"{workers} workers, batches of {batch}"] = rate(step, seconds)
                env.recv()
            time.sleep(0.1)
    best = max(rates, key=rates.get)
    return best, rates[best]
