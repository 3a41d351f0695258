"""`autoconfigure` against stock RLlib with equal settings: `python -m benchmarks.training [CASE...]`."""

import contextlib
import logging
import statistics

import sim_cli.quiet_ray  # noqa: F401

# isort: split
import gymnasium as gym
import ray
from ray import tune
from ray.cluster_utils import Cluster
from ray.tune.registry import get_trainable_cls

from benchmarks.harness import ROOT, remote_sim, run_cases
from bridge import RemoteSimEnv, autoconfigure
from bridge.rllib.runs.ray_session import ray_running
from bridge.rllib.runs.settings_file import apply_settings
from sim_cli.yaml_values import parse_yaml

logging.getLogger("bridge.autoconfigure").setLevel(logging.WARNING)
CARTPOLE = parse_yaml((ROOT / "examples/cartpole.yaml").read_text())
# A short iteration's training return is one lucky episode with one env, and lags by an episode with several.
EVALUATED = {
    "evaluation_interval": 1, "evaluation_duration": 8, "evaluation_config": {"explore": False},
    "min_sample_timesteps_per_iteration": 250, "metrics_num_episodes_for_smoothing": 8,
}  # fmt: skip
# The algorithm, its env, the return to reach, and settings that both sides get.
LESSONS = {
    "ppo": ("PPO", "CartPole-v1", 300, CARTPOLE),
    "dqn": ("DQN", "CartPole-v1", 100, {
        "lr": 1e-3, "n_step": 3, "num_atoms": 1, "epsilon": [[0, 1.0], [3000, 0.05]], "target_network_update_freq": 200,
        "model_config": {"fcnet_hiddens": [64], "head_fcnet_hiddens": [64]}, **EVALUATED,
    }),
    # With a smaller model, either side takes from 1,500 to over 8,000 steps by luck, which would hide a difference.
    "sac": ("SAC", "Pendulum-v1", -400, {
        "actor_lr": 1e-3, "critic_lr": 1e-3, "alpha_lr": 1e-3, "initial_alpha": 0.5, "gamma": 0.98, "tau": 0.01,
        "train_batch_size_per_learner": 64, "num_steps_sampled_before_learning_starts": 500,
        "model_config": {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu"},
        **EVALUATED,
    }),
}  # fmt: skip


def configured(algorithm, settings, env_config=None):
    config = get_trainable_cls(algorithm).get_default_config().environment(RemoteSimEnv, env_config=env_config or {})
    config.debugging(log_level="ERROR", log_sys_usage=False).reporting(min_time_s_per_iteration=0)
    apply_settings(config, settings, "the benchmark")
    return config


def stock_env(config, make):
    tune.register_env("stock", lambda _: make())
    return config.environment("stock")


def train_to(config, goal, most_steps=200_000):
    """The steps until the mean return reaches the goal."""
    with contextlib.ExitStack() as cleanup:
        algorithm = config.build_algo()
        cleanup.callback(algorithm.stop)
        while True:
            result = algorithm.train()
            steps = result["env_runners"]["num_env_steps_sampled_lifetime"]
            sampled = result.get("evaluation", result)["env_runners"]
            if sampled.get("episode_return_mean", goal - 1) >= goal or steps >= most_steps:
                return steps


def steps_to_learn(lesson):
    algorithm, name, goal, settings = LESSONS[lesson]
    seeds = 51 if algorithm == "DQN" else 5  # DQN's luck spans a factor of ten and more.
    steps = {"remote-sim": [], "stock": []}
    with ray_running():
        for seed in range(seeds):
            own = {"metrics_num_episodes_for_smoothing": 20, **settings, "seed": seed, "num_env_runners": 0}
            ours = autoconfigure(configured(algorithm, own, {"target": f"local://{name}"}))
            stock = stock_env(configured(algorithm, own), lambda: gym.make(name))
            for side, config in (("remote-sim", ours), ("stock", stock)):
                steps[side].append(train_to(config, goal, 200_000 if algorithm == "PPO" else 20_000))
    return {**steps, "x stock's steps": statistics.fmean(steps["remote-sim"]) / statistics.fmean(steps["stock"])}


def two_nodes():
    cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 2, "include_dashboard": False})
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(cluster.shutdown)
        cluster.add_node(num_cpus=2)
        cleanup.enter_context(ray.init(cluster.address, logging_level=logging.ERROR))
        servers = [cleanup.enter_context(remote_sim("even", "--init=step_s=0.05", "--capacity=12")) for _ in range(3)]
        config = configured(
            "PPO", {"num_env_runners": 3, "num_epochs": 1}, {"target": [server.address for server in servers]}
        )
        algorithm = autoconfigure(config).build_algo()
        cleanup.callback(algorithm.stop)
        sampled = [algorithm.train()["env_runners"] for _ in range(3)][-1]
        places = algorithm.env_runner_group.foreach_env_runner(
            lambda runner: (ray.get_runtime_context().get_node_id(), runner._pool.held), local_env_runner=False
        )
    speed = sampled["num_env_steps_sampled"] / (sampled["remote_sim"]["sample_s"] / 3)
    return {
        "nodes used": len({node for node, _ in places}),
        "instances for each runner": [held for _, held in places],
        "batch": int(sampled["num_env_steps_sampled"]),
        "share of the limit": float(speed / (36 / 0.05)),
    }


CASES = {
    "two-nodes": two_nodes,
    **{f"steps-to-learn-{lesson}": lambda lesson=lesson: steps_to_learn(lesson) for lesson in LESSONS},
}

if __name__ == "__main__":
    run_cases(CASES)
