"""`evaluate`, recording and the Stable-Baselines3 env: `python -m benchmarks.judging [CASE...]`.

Each figure is a share or a ratio within one run.
"""

import contextlib
import functools
import statistics
import tempfile
import time
from pathlib import Path

import gymnasium as gym
import numpy as np

from benchmarks import workloads
from benchmarks.harness import race, rate, remote_sim, run_cases, server

INSTANCES = 32


def _config(address):
    """What `train` would use, on a fixed number of instances."""
    from bridge import recommended_config

    return recommended_config({"target": address, "max_instances": INSTANCES})


def evaluate():
    """The share of their time that long-tailed simulators work, from the first episode's end to the last's start."""
    from bridge import load_policy
    from bridge.policies.baselines import RandomActor
    from bridge.pool.pool import Pool
    from bridge.rllib.compat import without_cluster
    from bridge.rllib.judging.episodes import EpisodeRunner, Job
    from bridge.rllib.learning.threads import ThreadLimit
    from bridge.settings import Settings

    ThreadLimit(may_grow=False)
    with contextlib.ExitStack() as cleanup:
        address = cleanup.enter_context(remote_sim("long_tailed", f"--capacity={INSTANCES}")).address
        folder = cleanup.enter_context(tempfile.TemporaryDirectory())
        with without_cluster():
            algorithm = _config(address).build_algo()
            algorithm.save_to_path(folder)
            algorithm.stop()
        actors = {"first": load_policy(folder), "second": load_policy(folder), "random": RandomActor(obeys_masks=True)}
        pool = cleanup.enter_context(contextlib.closing(Pool(Settings.parse(address), INSTANCES)))
        jobs = [Job(name, "default", seed) for seed in range(70) for name in actors]
        runner = EpisodeRunner(pool, actors, {"default": None})
        for ended, _ in enumerate(runner.run(jobs), 1):
            if ended == 1:
                pool.take_usage()
                began = time.monotonic()
            if ended == len(jobs) - INSTANCES:
                busy = pool.take_usage().busy_s / (INSTANCES * (time.monotonic() - began))
                return {"share of the time that 32 simulators are busy": busy}


def recording():
    """Training at 20 ms steps, with and without a recording, in turns."""
    from bridge.rllib.compat import without_cluster

    figures = {}
    for workload in ("even", "even_frames"):
        with contextlib.ExitStack() as cleanup:
            cleanup.enter_context(without_cluster())
            folder = cleanup.enter_context(tempfile.TemporaryDirectory())
            module = "judging" if workload == "even_frames" else "workloads"
            address = cleanup.enter_context(_serve(f"benchmarks.{module}:{workload}", INSTANCES)).address
            plain = _config(address)
            recorded = plain.copy().offline_data(output=folder, output_write_episodes=False)
            rates = [_train(config) for config in (plain, recorded, recorded, plain)]
            assert list(Path(folder).rglob("*.parquet"))
            figures[f"{workload}: steps/s without"] = without = statistics.fmean(rates[::3])
            figures[f"{workload}: cost of recording"] = 1 - statistics.fmean(rates[1:3]) / without
    return figures


def _serve(name, capacity):
    return server("sim_cli", "serve", name, "--port=0", f"--capacity={capacity}")


def even_frames():
    """20 ms steps that show an 84 x 84 image of noise, which cannot be compressed."""
    random = np.random.default_rng()
    space = gym.spaces.Box(0, 255, (84, 84, 1), np.uint8)
    return gym.wrappers.TransformObservation(
        workloads.even(), lambda _: random.integers(0, 256, space.shape, np.uint8), space
    )


def _train(config, seconds=8):
    algorithm = config.build_algo()
    try:
        algorithm.train()
        return rate(lambda: algorithm.train()["env_runners"]["num_env_steps_sampled"], seconds)
    finally:
        algorithm.stop()


def _against_subprocesses(workload, count, target_options=""):
    from stable_baselines3.common.vec_env import SubprocVecEnv

    from bridge.sb3 import RemoteSimVecEnv

    def stepper(env):
        env.seed(0)
        env.reset()
        env.action_space.seed(0)
        actions = np.array([env.action_space.sample() for _ in range(count)])
        return lambda: len(env.step(actions)[1])

    with contextlib.ExitStack() as cleanup:
        # Forked workers start at once, and step as quickly as any others.
        theirs = SubprocVecEnv([getattr(workloads, workload)] * count, start_method="fork")
        cleanup.callback(theirs.close)
        ours = RemoteSimVecEnv(f"local://benchmarks.workloads:{workload}{target_options}", num_envs=count)
        cleanup.callback(ours.close)
        rates = race({"SubprocVecEnv": stepper(theirs), "RemoteSimVecEnv": stepper(ours)}, rounds=9, seconds=0.7)
    return {**rates, "ratio": rates["RemoteSimVecEnv"] / rates["SubprocVecEnv"]}


if __name__ == "__main__":
    run_cases(
        {
            "judging-evaluate": evaluate,
            "judging-recording": recording,
            "judging-sb3-slow": functools.partial(_against_subprocesses, "even", 8),
            "judging-sb3-packed": functools.partial(_against_subprocesses, "pendulum", 64, "?per_process=32"),
        }
    )
