import gymnasium as gym
import pytest
from ray import tune
from ray.rllib.algorithms.dqn import DQNConfig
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
from tests.sims import Counter


def test_a_waiting_simulator_gets_more_instances_and_the_table_says_why(counter, caplog):
    quick, slow = (
        base_config(counter, init={"step_s": s}).training(train_batch_size_per_learner=800) for s in (0, 0.5)
    )

    def probe_until(config, fits):
        """A probe times only a few steps, so one stall of a loaded machine can sway it."""
        for _ in range(10):
            caplog.clear()
            tuned = autoconfigure(config)
            if fits(tuned):
                return tuned
        pytest.fail(caplog.text)

    probe_until(quick, lambda tuned: tuned.num_envs_per_env_runner < 50)
    tuned = probe_until(slow, lambda tuned: tuned.num_envs_per_env_runner * tuned.num_env_runners == 50)
    [table] = [record.message for record in caplog.records if record.name == "bridge.autoconfigure"]
    assert "fragments of at least 16 steps" in table and "sample_timeout_s" in table
    assert (tuned.env_runner_cls, slow.env_runner_cls) == (RemoteSimEnvRunner, None)
    tuned.validate()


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
        (lambda c: c.environment(Counter), ConfigError, "not remote.*local://tests.sims:Counter"),
        (lambda c: base_config("local://Pendulum-v1", DQNConfig), ConfigError, "DQN needs Discrete actions"),
        (lambda c: c.offline_data(output="/tmp/recorded"), ConfigError, "config.output"),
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


def test_cpus_are_counted_on_the_ray_cluster(counter, ray_cluster, caplog):
    autoconfigure(base_config(counter).training(train_batch_size_per_learner=4000), probe=False)
    assert any("drive 168 instances" in record.message for record in caplog.records)  # 8 CPUs x (1 + 20)
