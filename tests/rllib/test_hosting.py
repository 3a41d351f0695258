"""`autoconfigure` hosts an ordinary env in local workers."""

import os

import gymnasium as gym
import pytest
from ray import tune
from ray.rllib.algorithms.ppo import PPOConfig

from bridge import RemoteSimEnv, autoconfigure, load_policy
from tests import sims
from tests.rllib.common import command


def ordinary(env, **env_config):
    config = PPOConfig().environment(env, env_config=env_config).rl_module(model_config={"fcnet_hiddens": [8]})
    config.training(train_batch_size_per_learner=40, minibatch_size=40, num_epochs=1)
    return config.env_runners(num_env_runners=0, num_envs_per_env_runner=1)


def unimportable():
    class Local(sims.Counter):
        def __init__(self, config):
            super().__init__(length=config["length"] + config.vector_index)

    return Local


def registered_with_gymnasium():
    gym.register("OnlyHere-v0", lambda length: sims.Counter(length))
    return "OnlyHere-v0"


def registered_with_tune():
    tune.register_env("only_here", lambda config: sims.Counter(config["length"] + 0 * config.worker_index))
    return "only_here"


@pytest.mark.parametrize(
    "make",
    [
        lambda: sims.Counter,
        lambda: "tests.sims.Counter",
        lambda: lambda config: gym.wrappers.TimeLimit(sims.Counter(99), config["length"]),
        unimportable,
        registered_with_gymnasium,
        registered_with_tune,
    ],
)
def test_an_ordinary_env_runs_in_a_worker_with_its_config(make, closing):
    env = closing(RemoteSimEnv(autoconfigure(ordinary(make(), length=2), probe=False).env_config))
    assert env.reset()[1]["pid"] != os.getpid()
    assert [any(env.step(0)[2:4]) for _ in range(2)] == [False, True]


def test_it_is_evaluated_with_its_own_config_and_its_checkpoint_needs_no_code(build_here, tmp_path, caplog):
    config = ordinary(unimportable(), length=4, password="hunter2")
    config.evaluation(evaluation_interval=1, evaluation_duration=1, evaluation_config={"env_config": {"length": 9}})
    algorithm = build_here(autoconfigure(config, probe=False))
    result = algorithm.train()
    assert [part["env_runners"]["episode_len_mean"] for part in (result, result["evaluation"])] == [4, 9]
    assert "local://Local " in caplog.text and "code=" not in caplog.text
    assert load_policy(algorithm.save_to_path(tmp_path))([0, 0, 0, 0]) in (0, 1, 2)
    assert "2 episodes of 8 steps in all" in command("evaluate", tmp_path, "--episodes=2").stdout
