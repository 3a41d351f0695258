"""What stock RLlib does with the settings that the other tests get right. If one fails, RLlib has changed."""

import gymnasium as gym
import numpy as np
import pytest
import ray.tune
import torch
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner

from tests import sims
from tests.rllib.common import base_config


@pytest.fixture
def train(ray_cluster, cleanup):
    def run(make, change=lambda config: config, runners=0):
        ray.tune.register_env("stock", lambda _: make())
        config = base_config("unused:1").environment("stock").env_runners(num_env_runners=runners)
        cleanup.callback((algorithm := change(config).build_algo()).stop)
        return algorithm.train()

    return run


def stock_runner(make):
    return SingleAgentEnvRunner(config=base_config("unused:1").environment(lambda _: make()), worker_index=None)


def test_a_slow_env_gives_an_iteration_that_learns_nothing(train):
    def hurry(config):
        return config.env_runners(sample_timeout_s=1).training(train_batch_size_per_learner=1, minibatch_size=1)

    assert "learners" not in train(lambda: sims.Counter(step_s=2), hurry, runners=1)


def test_a_failing_constructor_is_hidden(train):
    with pytest.raises(IndexError):
        train(
            lambda: sims.Puppet(on_start="raise"), lambda c: c.fault_tolerance(max_num_env_runner_restarts=0), runners=1
        )


def test_it_suggests_a_fragment_length_that_it_rejects():
    config = base_config("unused:1").training(train_batch_size_per_learner=100)
    with pytest.raises(ValueError, match="to a value of 12"):
        config.env_runners(num_env_runners=1, num_envs_per_env_runner=8, rollout_fragment_length=12).validate()


@pytest.mark.parametrize("make", [sims.Shifted, lambda: gym.make("FrozenLake-v1")])
def test_the_default_model_refuses_dicts_and_discretes(make):
    with pytest.raises(ValueError, match="No default encoder config"):
        stock_runner(make)


def test_start_is_ignored():
    with pytest.raises(RuntimeError) as caught:
        stock_runner(lambda: gym.wrappers.FlattenObservation(sims.Shifted())).sample(num_timesteps=200)
    assert str(caught.value.__cause__) == "2"


def test_a_nan_is_passed_on():
    chunks = stock_runner(lambda: gym.wrappers.TransformReward(sims.Counter(), lambda _: np.nan)).sample(
        num_timesteps=5
    )
    assert np.isnan(chunks[0].get_return())


class PolicyOnly(TorchRLModule):
    def setup(self):
        self.layer = torch.nn.Linear(4, 3)

    def _forward(self, batch, **_):
        return {"action_dist_inputs": self.layer(batch["obs"])}


def test_a_missing_value_function_fails_late_and_obscurely(train):
    with pytest.raises(KeyError, match="advantages"):
        train(sims.Counter, lambda config: config.rl_module(rl_module_spec=RLModuleSpec(PolicyOnly)))


def test_an_unknown_policy_id_fails_obscurely(train):
    with pytest.raises(KeyError):
        train(sims.rllib_pair, lambda config: config.multi_agent(policies={"p"}, policy_mapping_fn=lambda *_: "typo"))
