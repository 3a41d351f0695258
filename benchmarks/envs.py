"""RemoteSimEnv and RemoteSimVectorEnv against their rivals: `python -m benchmarks.envs [CASE...]`."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import subprocess

import gymnasium as gym

from benchmarks import workloads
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


def best_setup(rival, workload, count, action, cleanup, host, prefix):
    """Tries every kind of server and client, on one server process and on one for each core."""
    rival, setups = importlib.import_module(f"benchmarks.rivals.{rival}"), {}
    for kind in rival.SERVER_KINDS:
        start = functools.partial(server, rival.__name__, workload, host, kind, prefix=prefix)
        addresses = [cleanup.enter_context(start()).address for _ in range(min(count, os.cpu_count()))]
        for processes in {1, len(addresses)}:
            for client, step in rival.clients(addresses[:processes], count, action, cleanup).items():
                setups[f"{processes} x {kind} server, {client} client"] = step
    rates = race(setups, rounds=3, seconds=0.12)
    best = max(rates, key=rates.get)
    return best, setups[best]


def compare(workload, count, *options, host="127.0.0.1", prefix=()):
    make = getattr(workloads, workload)
    space = make().action_space
    space.seed(0)
    action, contestants, setups = space.sample(), {}, {}
    with contextlib.ExitStack() as cleanup:
        if not prefix:
            local = gym.vector.AsyncVectorEnv([make] * count, context="forkserver")
            contestants["AsyncVectorEnv"] = stepper(cleanup.enter_context(contextlib.closing(local)), action)
        ours = cleanup.enter_context(
            remote_sim(workload, f"--host={host}", "--insecure", "--capacity=128", *options, prefix=prefix)
        )
        env = RemoteSimEnv(ours.address) if count == 1 else RemoteSimVectorEnv(ours.address, num_envs=count)
        contestants["remote-sim"] = stepper(cleanup.enter_context(contextlib.closing(env)), action)
        if not prefix:  # As for a server in a container, which shares neither memory nor sockets.
            env = type(env)(ours.address, num_envs=count, grpc_only=True)
            contestants["remote-sim, gRPC only"] = stepper(cleanup.enter_context(contextlib.closing(env)), action)
        for name, rival in RIVALS.items():
            setups[f"{name} setup"], contestants[name] = best_setup(
                rival, workload, count, action, cleanup, host, prefix
            )
        rates = race(contestants)
    figures = {**rates, "one local env": rate(stepper(make(), action), 0.5), **setups}
    figures["x best networked rival"] = rates["remote-sim"] / max(rates[name] for name in RIVALS)
    figures["x unary gRPC"] = rates["remote-sim"] / rates["unary gRPC"]
    if not prefix:
        figures["x AsyncVectorEnv"] = rates["remote-sim"] / rates["AsyncVectorEnv"]
    return figures


def over_gigabit(workload, count):
    """The servers run in a network namespace, behind a link held to 1 Gbit/s. This takes root."""
    name, host = f"rsim{os.getpid()}", "10.231.0.2"
    os.environ["no_proxy"] = f"{os.environ.get('no_proxy', '')},{host}"
    steps = [
        f"ip link add {name} type veth peer name inner netns {name}",
        f"ip addr add 10.231.0.1/30 dev {name}",
        f"ip link set {name} up",
        f"ip -n {name} addr add {host}/30 dev inner",
        f"ip -n {name} link set inner up",
        f"tc -n {name} qdisc add dev inner root tbf rate 1gbit burst 128kb latency 50ms",
    ]
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for step in steps:
            subprocess.run(step.split(), check=True)
        return compare(workload, count, host=host, prefix=("ip", "netns", "exec", name))
    finally:
        subprocess.run(["ip", "netns", "delete", name], check=True)


CASES = {
    "pendulum-1": lambda: compare("pendulum", 1),
    "pendulum-64-packed": lambda: compare("pendulum", 64, f"--per-process={max(64 // os.cpu_count(), 1)}"),
    "frames-1": lambda: compare("Frames", 1),
    "frames-8": lambda: compare("Frames", 8),
    "nested-1": lambda: compare("Nested", 1),
    "nested-16": lambda: compare("Nested", 16),
    "atari-8-gigabit": lambda: over_gigabit("atari", 8),
    "mujoco-16": lambda: compare("mujoco", 16),
    "gil-8": lambda: compare("HoldsGil", 8),
}

if __name__ == "__main__":
    multiprocessing.set_forkserver_preload(["bridge", "benchmarks.workloads"])
    run_cases(CASES)
