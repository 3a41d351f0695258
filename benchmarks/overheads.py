"""What remote-sim costs, and how that grows: `python -m benchmarks.overheads [CASE...]`."""

import contextlib
import os
import time
import tracemalloc
from collections import Counter
from pathlib import Path

import psutil

from benchmarks.envs import stepper
from benchmarks.harness import family_memory_mb, race, rate, remote_sim, run_cases
from bridge import RemoteSimEnv, RemoteSimVectorEnv


def cpu_seconds(pid):
    root = psutil.Process(pid)
    return sum(sum(process.cpu_times()[:2]) for process in [root, *root.children(recursive=True)])


def at_rest():
    figures = {}
    for count in (1, 10, 100):
        began, before = time.monotonic(), family_memory_mb()
        with contextlib.closing(RemoteSimVectorEnv("local://Pendulum-v1", num_envs=count)) as env:
            env.reset()
            env.step(env.action_space.sample())
            figures[f"s to the first step of {count}"] = time.monotonic() - began
            figures[f"MB with {count}"] = family_memory_mb() - before
            used = cpu_seconds(os.getpid())
            time.sleep(3)
            figures[f"idle cores with {count}"] = (cpu_seconds(os.getpid()) - used) / 3
    return {**figures, "MB for each instance": (figures["MB with 100"] - figures["MB with 10"]) / 90}


def growth():
    """The cost of ten times as much, as a multiple."""

    def slowdown(workload, options, *configs):
        with contextlib.ExitStack() as cleanup:
            address = cleanup.enter_context(remote_sim(workload, *options)).address
            envs = [
                cleanup.enter_context(contextlib.closing(RemoteSimVectorEnv(address, **config))) for config in configs
            ]
            rates = race({env: stepper(env, 0) for env in envs}, rounds=3, seconds=0.4)
        small, large = (env.num_envs / speed for env, speed in rates.items())
        return large / small

    def one_episode(steps):
        from benchmarks.runner import ours

        with contextlib.ExitStack() as cleanup:
            sample = ours("local://benchmarks.workloads:Toy?per_process=8", 8, cleanup, batch=8 * steps)
            sample()
            tracemalloc.start()
            began = time.monotonic()
            sample()
            cost = time.monotonic() - began, tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
        return cost

    short, long = one_episode(50), one_episode(500)
    return {
        "time, 10 to 100 instances": slowdown("Toy", ["--capacity=110"], {"num_envs": 10}, {"num_envs": 100}),
        "time, 100 to 1,000 packed": slowdown(
            "Toy", ["--capacity=1100", "--per-process=1000"], {"num_envs": 100}, {"num_envs": 1000}
        ),
        "time, 50 to 500 leaves": slowdown("Nested", [], {"init": {"leaves": 50}}, {"init": {"leaves": 500}}),
        "time, 50 to 500 steps of an episode": long[0] / short[0],
        "memory, 50 to 500 steps of an episode": long[1] / short[1],
    }


def where_a_step_goes(grpc_only=False):
    """CPU microseconds for each step of one Pendulum, from Linux's scheduler statistics."""
    with remote_sim("pendulum") as server, RemoteSimEnv(server.address, grpc_only=grpc_only) as env:
        step = stepper(env, env.action_space.sample())
        worker = psutil.Process(server.pid).children(recursive=True)[-1]

        def spent():
            totals = Counter()
            for name, pid in (("client", os.getpid()), ("server", server.pid), ("worker", worker.pid)):
                for task in Path(f"/proc/{pid}/task").iterdir():
                    is_core = "python" not in (task / "comm").read_text()
                    part = "gRPC core" if is_core else "main thread" if task.name == str(pid) else "Python threads"
                    totals[f"{name}, {part}"] += int((task / "schedstat").read_text().split()[0]) / 1000
            return totals

        before, speed = spent(), rate(step, 3)
        parts = {name: total / (3 * speed) for name, total in (spent() - before).items()}
    return {"wall": 1e6 / speed, **{name: cost for name, cost in parts.items() if cost > 1}}


CASES = {
    "at-rest": at_rest,
    "growth": growth,
    "where-a-step-goes": where_a_step_goes,
    "where-a-step-goes-grpc-only": lambda: where_a_step_goes(grpc_only=True),
}

if __name__ == "__main__":
    run_cases(CASES)
