import subprocess
import sys

import gymnasium as gym
import pytest
from ray import tune
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule

from bridge import (
    CapacityError,
    ConfigError,
    NoServerError,
    RemoteSimEnv,
    RemoteSimEnvRunner,
    SimulatorStartError,
    autoconfigure,
)
from tests.rllib.common import base_config


def total(config):
    return config.num_envs_per_env_runner * max(config.num_env_runners, 1)


def test_a_waiting_simulator_gets_many_instances_and_the_table_says_why(counter, caplog):
    slow = base_config(counter, init={"step_s": 0.5}).training(train_batch_size_per_learner=800)
    tuned = autoconfigure(slow)
    assert (tuned.num_envs_per_env_runner, tuned.num_env_runners) == (50, 0)
    [table] = [record.message for record in caplog.records if record.name == "bridge.autoconfigure"]
    assert "fragments of at least 16 steps" in table and "sample_timeout_s" in table
    assert (tuned.env_runner_cls, slow.env_runner_cls) == (RemoteSimEnvRunner, None)
    assert (tuned.lr, tuned.num_epochs, tuned.learner_class) == (slow.lr, slow.num_epochs, slow.learner_class)
    tuned.validate()


def test_a_slow_start_hides_neither_the_time_of_a_step_nor_that_it_computes(monkeypatch):
    monkeypatch.setattr("sim_protocol.resources.granted_cpus", lambda: 2)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    config = base_config("local://tests.sims:Computes", init={"reset_s": 5.5})
    tuned = autoconfigure(config.training(train_batch_size_per_learner=4000))
    assert 0.02 <= tuned.remote_sim["step_s"] < 1
    assert 8 <= total(tuned) < 64  # 8 on an idle machine. Others who share the CPUs stretch a step.


def test_what_was_not_timed_is_not_shown_as_measured(caplog):
    autoconfigure(base_config("local://tests.sims:Counter").training(train_batch_size_per_learner=4000), probe=False)
    assert "no step was timed" in caplog.text and " ms" not in caplog.text


def test_sizing_leaves_room_for_a_recurrent_models_sequences(counter):
    for kind in (PPOConfig, APPOConfig):
        config = base_config(counter, kind).training(train_batch_size_per_learner=1000)
        tuned = autoconfigure(config.rl_module(model_config={"use_lstm": True, "max_seq_len": 100}), probe=False)
        assert (total(tuned), tuned.get_rollout_fragment_length()) == (10, 100)


@pytest.mark.parametrize("cpus", [2, 3, 4, 8])
@pytest.mark.parametrize("kind", [PPOConfig, APPOConfig])
def test_tune_is_asked_for_no_more_cpus_than_there_are(kind, cpus, counter, monkeypatch):
    monkeypatch.setattr("sim_protocol.resources.granted_cpus", lambda: cpus)
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    config = base_config(counter, kind).env_runners(num_envs_per_env_runner=1)
    tuned = autoconfigure(config.evaluation(evaluation_num_env_runners=int(cpus > 4)), probe=False)
    asked = tuned.algo_class.default_resource_request(tuned.to_dict()).required_resources["CPU"]
    assert cpus - 1 <= asked <= cpus


def test_what_the_user_set_stays_even_if_it_is_the_default(counter):
    given = {
        "num_env_runners": 2,
        "num_envs_per_env_runner": 1,
        "sample_timeout_s": 60.0,
        "rollout_fragment_length": 50,
    }
    tuned = autoconfigure(base_config(counter, init={"step_s": 2}).env_runners(**given), probe=False)
    assert {name: getattr(tuned, name) for name in given} == given


def test_without_the_probe_no_step_is_taken_and_a_second_call_sizes_anew(serve):
    small, large = serve("tests.sims:Counter", "--capacity=3"), serve("tests.sims:Counter", "--capacity=9")
    tuned = autoconfigure(base_config(small.address).evaluation(evaluation_interval=1), probe=False)
    assert (tuned.num_envs_per_env_runner, tuned.evaluation_config["num_envs_per_env_runner"]) == (2, 1)
    assert small.status().steps == 0
    assert (
        autoconfigure(tuned.environment(env_config={"target": large.address}), probe=False).num_envs_per_env_runner == 8
    )


def test_a_fragment_that_cannot_fit_gets_suggestions_that_rllib_accepts(counter):
    config = base_config(counter).training(train_batch_size_per_learner=100)
    config.env_runners(num_env_runners=1, num_envs_per_env_runner=8, rollout_fragment_length=12)
    with pytest.raises(ConfigError, match="to 1 or 13 or 'auto', or the batch to 96"):
        autoconfigure(config, probe=False)
    for suggested in (1, 13, "auto"):
        autoconfigure(config.env_runners(rollout_fragment_length=suggested), probe=False).validate()
    free = autoconfigure(base_config(counter).env_runners(rollout_fragment_length=30), probe=False)
    free.validate()
    assert free.rollout_fragment_length == 30


class NoValues(TorchRLModule):
    pass


def test_a_module_without_a_value_function_is_named(counter):
    single = base_config(counter).rl_module(rl_module_spec=RLModuleSpec(NoValues))
    multi = base_config("local://tests.sims:Relay").multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda *_: "a")
    multi.rl_module(
        rl_module_spec=MultiRLModuleSpec(rl_module_specs={"a": RLModuleSpec(), "b": RLModuleSpec(NoValues)})
    )
    for config, name in ((single, "default_policy"), (multi, "b")):
        with pytest.raises(ConfigError, match=rf"'{name}' \(NoValues\).*ValueFunctionAPI.*compute_values"):
            autoconfigure(config)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (
            lambda c: c.environment(env_config={"target": "127.0.0.1:9", "connect_timeout_s": 0.5}),
            NoServerError,
            "127.0.0.1:9",
        ),
        (lambda c: c.environment(env_config={"init": {"typo": 1}}), SimulatorStartError, "(?s)Traceback.*typo"),
        (lambda c: c.env_runners(num_envs_per_env_runner=99), CapacityError, "needed 99 .* but 64 are free"),
        (
            lambda c: c.environment(env_config={"max_instances": 1}).evaluation(evaluation_interval=1),
            ConfigError,
            "needed 2",
        ),
        (lambda c: PPOConfig(), ConfigError, "env is None. Give it a class"),
        (lambda c: base_config("local://Pendulum-v1", DQNConfig), ConfigError, "DQN needs Discrete actions"),
        (lambda c: c.offline_data(output="s3://bucket/recorded"), ConfigError, "goes to a folder"),
        (
            lambda c: c.environment(lambda e: gym.wrappers.TimeLimit(RemoteSimEnv(e), 5)),
            ConfigError,
            "wrapped in TimeLimit",
        ),
        (lambda c: c.environment(env_config={"init": tune.grid_search([{}])}), ConfigError, "search space"),
    ],
)
def test_what_cannot_work_is_refused_before_training(change, error, message, counter):
    with pytest.raises(error, match=message):
        autoconfigure(change(base_config(counter)), probe=False)


def test_a_registered_env_brings_its_own_config(counter, ray_cluster):
    tune.register_env("registered", lambda _: RemoteSimEnv(counter, init={"length": 4}))
    tuned = autoconfigure(base_config("unused:1").environment("registered"), probe=False)
    assert tuned.env_config == {"target": counter, "init": {"length": 4}}


def test_cpus_are_counted_on_the_ray_cluster(counter, ray_cluster):
    config = base_config(counter).env_runners(num_envs_per_env_runner=1)
    assert autoconfigure(config, probe=False).num_env_runners == 7


class Narrowed(RemoteSimEnv):
    def __init__(self, config):
        super().__init__(config)
        self.action_space = gym.spaces.Discrete(2)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Narrowed, r"changes its `action_space` to Discrete\(2\)"),
        (lambda config: RemoteSimEnv(config, init={"length": 3 + config.worker_index}), "reads `worker_index`"),
    ],
)
def test_code_around_the_env_is_not_skipped_silently(env, message, counter):
    with pytest.raises(ConfigError, match=message):
        autoconfigure(base_config(counter).environment(env), probe=False)


@pytest.mark.parametrize("imports", [("bridge", "ray.rllib.algorithms.ppo"), ("ray.rllib.algorithms.ppo", "bridge")])
def test_what_the_user_set_stays_in_either_order_of_imports(imports, counter):
    script = f"""
import {imports[0]}, {imports[1]}
config = ray.rllib.algorithms.ppo.PPOConfig().environment(bridge.RemoteSimEnv, env_config={{"target": "{counter}"}})
config = bridge.autoconfigure(config.env_runners(num_env_runners=2, num_envs_per_env_runner=1), probe=False)
print(config.num_env_runners, config.num_envs_per_env_runner)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "2 1\n"
