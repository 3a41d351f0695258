"""RemoteSimEnv and RemoteSimVectorEnv against their rivals: `python -m benchmarks.envs [CASE...]`.

A case is a workload and where its servers run, as in `frames-8@container`.
"""

import contextlib
import functools
import importlib
import multiprocessing
import os
import statistics

import gymnasium as gym
import numpy as np

from benchmarks import places, workloads
from benchmarks.harness import race, rate, remote_sim, run_cases, server
from bridge import RemoteSimEnv, RemoteSimVectorEnv

# By name, since each process of an AsyncVectorEnv imports this module again.
RIVALS = {"unary gRPC": "unary", "dm-env-rpc": "dm_rpc", "OpenEnv": "open_env"}


def stepper(env, action):
    env.reset(seed=0)

    def step_one():
        _, _, terminated, truncated, _ = env.step(action)
        if terminated or truncated:
            env.reset()
        return 1

    def step_all():
        return len(env.step(actions)[1])

    if not hasattr(env, "num_envs"):
        return step_one
    actions = gym.vector.utils.concatenate(env.single_action_space, [action] * env.num_envs, env.action_space.sample())
    return step_all


def best_setup(rival, workload, count, action, cleanup, place):
    """Tries every kind of server and client, on one server process and on one for each core."""
    rival, setups = importlib.import_module(f"benchmarks.rivals.{rival}"), {}
    for kind in rival.SERVER_KINDS:
        start = functools.partial(server, rival.__name__, workload, place.host, kind, place=place)
        addresses = [cleanup.enter_context(start()).address for _ in range(min(count, os.cpu_count()))]
        for processes in {1, len(addresses)}:
            for client, step in rival.clients(addresses[:processes], count, action, cleanup).items():
                setups[f"{processes} x {kind} server, {client} client"] = step
    rates = race(setups, rounds=3, seconds=0.12)
    best = max(rates, key=rates.get)
    return best, setups[best]


def ours(address, count, action, cleanup, **config):
    env = RemoteSimEnv(address, **config) if count == 1 else RemoteSimVectorEnv(address, num_envs=count, **config)
    return stepper(cleanup.enter_context(contextlib.closing(env)), action)


def sample_action(workload):
    space = getattr(workloads, workload)().action_space
    space.seed(0)
    return space.sample()


def compare(where, workload, count, *options):
    make, action, contestants, setups = getattr(workloads, workload), sample_action(workload), {}, {}
    with contextlib.ExitStack() as cleanup:
        place = cleanup.enter_context(where())
        if not place.prefix:
            local = gym.vector.AsyncVectorEnv([make] * count, context="forkserver")
            contestants["AsyncVectorEnv"] = stepper(cleanup.enter_context(contextlib.closing(local)), action)
        address = cleanup.enter_context(remote_sim(workload, *options, place=place)).address
        contestants["remote-sim"] = ours(address, count, action, cleanup)
        for name, rival in RIVALS.items():
            setups[f"{name} setup"], contestants[name] = best_setup(rival, workload, count, action, cleanup, place)
        rates = race(contestants)
    figures = {**rates, "one local env": rate(stepper(make(), action), 0.5), **setups}
    figures["x best networked rival"] = rates["remote-sim"] / max(rates[name] for name in RIVALS)
    if not place.prefix:
        figures["x AsyncVectorEnv"] = rates["remote-sim"] / rates["AsyncVectorEnv"]
    return figures


def in_halves(address, count, action, cleanup, **config):
    """Half of the envs step while the caller has the other half's results, as in PufferLib's best setup."""
    env = cleanup.enter_context(contextlib.closing(RemoteSimVectorEnv(address, num_envs=count, **config)))
    actions = np.array([action] * count)
    env.reset(seed=0)
    env.send(actions)

    def step():
        ids = env.recv(count // 2)[0]
        env.send(actions[: len(ids)], ids)
        return len(ids)

    return step


def against_pufferlib(workload, count, **config):
    """Its idle workers spin, so it is started anew for each round. Both sides have a process for each core."""
    from benchmarks.rivals import puffer

    action, rates = sample_action(workload), {"remote-sim, step": [], "remote-sim, send and recv": [], "PufferLib": []}
    with contextlib.ExitStack() as cleanup:
        options = f"--per-process={max(count // os.cpu_count(), 1)}", "--capacity=128"
        address = cleanup.enter_context(remote_sim(workload, *options)).address
        steps = [make(address, count, action, cleanup, **config) for make in (ours, in_halves)]
        for _ in range(5):
            setup, theirs = puffer.best_rate(workload, count, action, 0.4)
            for values, measured in zip(rates.values(), [*(rate(step, 0.5) for step in steps), theirs]):
                values.append(measured)
    *own, theirs = (medians := {name: statistics.median(values) for name, values in rates.items()}).values()
    return {**medians, "PufferLib setup": setup, "x PufferLib": max(own) / theirs}


WORKLOADS = {
    "pendulum-1": ("pendulum", 1),
    "pendulum-64-packed": ("pendulum", 64, f"--per-process={max(64 // os.cpu_count(), 1)}"),
    "frames-1": ("Frames", 1),
    "frames-8": ("Frames", 8),
    "nested-1": ("Nested", 1),
    "nested-16": ("Nested", 16),
    "mujoco-16": ("mujoco", 16),
    "gil-8": ("HoldsGil", 8),
}
CASES = {
    **{
        f"{name}@{place}": functools.partial(compare, where, *arguments)
        for place, where in places.PLACES.items()
        for name, arguments in WORKLOADS.items()
    },
    "atari-8@gigabit": lambda: compare(lambda: places.namespace("1gbit"), "atari", 8),
    "pendulum-64@pufferlib": lambda: against_pufferlib("pendulum", 64),
    "frames-8@pufferlib": lambda: against_pufferlib("Frames", 8, copy=False),
}

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["bridge", "benchmarks.workloads"])
    run_cases(CASES)
