"""RemoteSimEnvRunner against stock RLlib's sampling: `python -m benchmarks.runner [CASE...]`."""

import contextlib
import functools
import logging
import time

import sim_cli.quiet_ray  # noqa: F401

# isort: split
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.execution.rollout_ops import synchronous_parallel_sample

from benchmarks import places, workloads
from benchmarks.harness import family_memory_mb, race, rate, remote_sim, run_cases
from benchmarks.proxy import Proxy
from bridge import RemoteSimEnv, autoconfigure
from bridge.rllib.runs.ray_session import ray_running

logging.getLogger("bridge.autoconfigure").setLevel(logging.WARNING)

# Instances ÷ mean time a step, resets included.
LONG_TAILED_LIMIT = 32 / (0.02 + 0.3 / 100)


def sampler(runner, cleanup, steps=None):
    cleanup.callback(runner.stop)

    def sample():
        episodes = runner.sample(num_timesteps=steps)
        runner.get_metrics()
        return sum(map(len, episodes))

    return sample


def ours(target, count, cleanup, batch=4000, **env_config):
    config = PPOConfig().environment(RemoteSimEnv, env_config={"target": target, **env_config})
    config.training(train_batch_size_per_learner=batch).env_runners(num_env_runners=0, num_envs_per_env_runner=count)
    config = autoconfigure(config, probe=False)
    return sampler(config.env_runner_cls(config=config, worker_index=0), cleanup)


def stock(make, count, mode, cleanup, steps):
    config = PPOConfig().environment(lambda _: make())
    config.env_runners(num_env_runners=0, num_envs_per_env_runner=count, gym_env_vectorize_mode=mode)
    return sampler(SingleAgentEnvRunner(config=config, worker_index=0), cleanup, steps)


def steady_rate(sample, seconds=15):
    sample()
    return rate(sample, seconds)


def waiting(where, workload, limit, has_rivals=True):
    with contextlib.ExitStack() as cleanup:
        rates = {}
        if has_rivals:  # First, since the async vector env forks.
            for name, mode, steps in (("stock, in turn", "sync", 64), ("stock, async", "async", 320)):
                rates[name] = steady_rate(stock(getattr(workloads, workload), 32, mode, cleanup, steps), 10)
        address = cleanup.enter_context(remote_sim(workload, place=cleanup.enter_context(where()))).address
        figures = {"remote-sim": steady_rate(ours(address, 32, cleanup), 30)}
    figures.update(rates, limit=limit)
    figures["share of the limit"] = figures["remote-sim"] / limit
    return {**figures, "x stock": figures["remote-sim"] / max(rates.values())} if rates else figures


def packed(where):
    with contextlib.ExitStack() as cleanup:
        place = cleanup.enter_context(where())
        address = cleanup.enter_context(remote_sim("pendulum", "--per-process=64", place=place)).address
        both = {"remote-sim": ours(address, 64, cleanup), "stock": stock(workloads.pendulum, 64, "sync", cleanup, 4000)}
        rates = race(both, seconds=1)
    return {**rates, "x stock": rates["remote-sim"] / rates["stock"]}


def thousand(where):
    with contextlib.ExitStack() as cleanup:
        place = cleanup.enter_context(where())
        start = functools.partial(remote_sim, "even", "--init=step_s=0.2", "--capacity=50", place=place)
        servers = [cleanup.enter_context(start()) for _ in range(20)]
        sample = ours([server.address for server in servers], 1000, cleanup, batch=32_000)
        began = time.monotonic()
        sample()  # The instances start during this batch.
        first_batch_s = time.monotonic() - began
        speed = steady_rate(sample, 20)
    return {
        "remote-sim": speed,
        "limit": 5000.0,
        "s for the first batch, with the start": first_batch_s,
        "share of the limit": speed / 5000,
    }


def delayed():
    """Each round trip is longer, and as many more instances cover it."""
    figures = {}
    for delay_ms, count in ((0, 32), (5, 40), (50, 112)):
        with contextlib.ExitStack() as cleanup:
            address = cleanup.enter_context(remote_sim("even", "--capacity=112")).address
            proxy = cleanup.enter_context(Proxy(address, delay_ms / 1000))
            figures[f"{delay_ms} ms, {count} instances"] = steady_rate(ours(proxy.address, count, cleanup), 8)
    return figures


def runner_for_each_env():
    """Stock RLlib at its best on long-tailed steps, and what that costs."""
    config = PPOConfig().environment("long-tailed").env_runners(num_env_runners=32, num_cpus_per_env_runner=0)
    config.fault_tolerance(env_runner_restore_timeout_s=600)
    with ray_running():
        tune.register_env("long-tailed", workloads.long_tailed)
        before = family_memory_mb()
        algorithm = config.build_algo()

        def sample():
            episodes = synchronous_parallel_sample(
                worker_set=algorithm.env_runner_group, max_env_steps=4000, _uses_new_env_runners=True
            )
            return sum(map(len, episodes))

        speed, memory = steady_rate(sample), family_memory_mb() - before
        algorithm.stop()
    return {"stock": speed, "share of the limit": speed / LONG_TAILED_LIMIT, "MB for each env": memory / 32}


PLACED = {
    "runner-long-tailed": lambda where: waiting(where, "long_tailed", LONG_TAILED_LIMIT, where is places.container),
    "runner-even": lambda where: waiting(where, "even", 32 / 0.02, where is places.container),
    "runner-multi-agent": lambda where: waiting(where, "EvenPair", 32 / 0.02, has_rivals=False),
    "runner-64-packed": packed,
    "runner-1000": thousand,
}
CASES = {
    **{
        f"{name}@{place}": functools.partial(case, places.PLACES[place])
        for place in ("namespace", "container")
        for name, case in PLACED.items()
    },
    "runner-delayed": delayed,
    "stock-32-runners": runner_for_each_env,
}

if __name__ == "__main__":
    run_cases(CASES)
