"""What the defaults make of each step: `python -m benchmarks.learning [CASE...]`.

Steps to learn do not depend on the clock, so all but the last case run their tasks at full speed.
"""

import collections
import csv
import logging
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import sim_cli.quiet_ray  # noqa: F401

# isort: split
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import BaseCallback

from benchmarks.harness import ROOT, run_cases
from benchmarks.rivals.trainers import has_images
from benchmarks.tasks import TASKS
from bridge import load_policy, recommended_config
from bridge.rllib.autoconfig.configure import configure
from bridge.rllib.autoconfig.defaults import blank_config
from bridge.rllib.runs.ray_session import ray_for

logging.getLogger("bridge.autoconfigure").setLevel(logging.WARNING)
SEEDS = 3
MOST_STEPS = 200_000


class Referee:
    """Judges the last episodes to end, as in the race."""

    def __init__(self, task):
        self.goal, self.returns = TASKS[task].goal, collections.deque(maxlen=TASKS[task].episodes)

    def has_passed(self, returns):
        self.returns.extend(returns)
        return len(self.returns) == self.returns.maxlen and statistics.fmean(self.returns) >= self.goal


def env_config(task, **more):
    return {"target": "local://benchmarks.tasks:instant", "init": {"name": task}, **more}


def updates(config, seed):
    """Trains one batch at a time, and gives the algorithm and its steps so far after each."""
    with ray_for(config):
        algorithm = config.debugging(seed=seed).reporting(min_time_s_per_iteration=0).build_algo()
        try:
            while True:
                yield algorithm, int(algorithm.train()["env_runners"]["num_env_steps_sampled_lifetime"])
        finally:
            algorithm.stop()


def our_steps(task, seed):
    referee, totals, ended = Referee(task), collections.Counter(), []

    def note(samples, **_):
        for chunk in samples:
            totals[chunk.id_] += chunk.get_return()
            if chunk.is_done and not chunk.custom_data.get("cut"):
                ended.append(totals.pop(chunk.id_))

    for _, steps in updates(recommended_config(env_config(task, max_instances=8)).callbacks(on_sample_end=note), seed):
        if referee.has_passed(ended) or steps >= MOST_STEPS:
            return steps
        ended.clear()


def stable_baselines_steps(task, seed, limit):
    """Infinite if it needs more than the limit."""
    referee = Referee(task)

    class Judge(BaseCallback):
        def _on_step(self):
            return not referee.has_passed(info["episode"]["r"] for info in self.locals["infos"] if "episode" in info)

    model = PPO("CnnPolicy" if has_images(task) else "MlpPolicy", TASKS[task].make(), seed=seed).learn(limit, Judge())
    return model.num_timesteps if referee.has_passed([]) else float("inf")


def steps_to_goal(task):
    ours = [our_steps(task, seed) for seed in range(SEEDS)]
    limit = int(statistics.median(ours))
    return {
        "remote-sim, 8 instances": ours,
        "Stable-Baselines3, stopped there": [stable_baselines_steps(task, seed, limit) for seed in range(SEEDS)],
    }


def return_after(steps, instances, seed, **more):
    config = blank_config("PPO", env_config("timetable", max_instances=instances, **more))
    config = configure(config.env_runners(num_envs_per_env_runner=instances), probe=True, recommends=True)
    with tempfile.TemporaryDirectory() as folder:
        for algorithm, taken in updates(config, seed):
            if taken >= steps:
                policy = load_policy(algorithm.save_to_path(folder))
                break
    env, total = TASKS["timetable"].make(), 0.0
    observation, _ = env.reset(seed=0)
    for _ in range(720):
        observation, reward, *_ = env.step(policy(observation))
        total += reward
    return total


def many_instances(steps=120_000):
    figures = {
        "4 instances": [return_after(steps, 4, seed) for seed in range(SEEDS)],
        "100 instances": [return_after(steps, 100, seed) for seed in range(SEEDS)],
        "100, not spread": [return_after(steps, 100, seed, spread_starts=False) for seed in range(SEEDS)],
    }
    return {**figures, "100 / 4": statistics.fmean(figures["100 instances"]) / statistics.fmean(figures["4 instances"])}


def utilisation():
    """Over every iteration of `train`, the first included."""
    target = "local://benchmarks.workloads:long_tailed_cartpole"
    with tempfile.TemporaryDirectory() as run:
        command = ["train", target, "--env=max_instances=32", "--stop-seconds=30", f"--out={run}"]
        subprocess.run([sys.executable, "-m", "sim_cli", *command], cwd=ROOT, check=True, capture_output=True)
        rows = list(csv.DictReader(Path(run, "progress.csv").read_text().splitlines()))
    steps = [0, *(int(row["steps"]) for row in rows)]
    seconds = [(after - before) / float(row["steps_per_second"]) for before, after, row in zip(steps, steps[1:], rows)]
    return {"busy": statistics.fmean([float(row["utilisation"]) for row in rows], seconds)}


CASES = {
    **{f"steps-{task}": lambda task=task: steps_to_goal(task) for task in TASKS},
    "many-instances": many_instances,
    "utilisation": utilisation,
}

if __name__ == "__main__":
    run_cases(CASES)
