"""Whole algorithms on a real Ray."""

import time
from unittest import mock

import numpy as np
import pytest
import ray
from ray import tune
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.examples.rl_modules.classes.action_masking_rlm import ActionMaskingTorchRLModule

from bridge import (
    ConfigError,
    RemoteSimEnv,
    RemoteSimError,
    SimulatorStartError,
    autoconfigure,
    load_policy,
    restore,
    set_reset_options,
)
from bridge.rllib.sampling import quota
from tests import sims
from tests.rllib.common import assert_replays, base_config
from tests.support.helpers import eventually


def steps(result):
    return result["env_runners"]["num_env_steps_sampled"]


def on_runners(algorithm, function):
    return algorithm.env_runner_group.foreach_env_runner(function, local_env_runner=False)


def keep_samples(*, env_runner, samples, **_):
    import copy

    vars(env_runner).setdefault("kept", []).extend(copy.deepcopy(samples))


def kept(algorithm):
    lists = algorithm.env_runner_group.foreach_env_runner(lambda runner: vars(runner).pop("kept", []))
    return [chunk for chunks in lists for chunk in chunks]


@pytest.mark.parametrize(
    ("kind", "target", "runners"),
    [
        (PPOConfig, "tests.sims:Counter", 0),
        (APPOConfig, "tests.sims:Counter", 2),
        (IMPALAConfig, "tests.sims:Counter", 1),
        (DQNConfig, "tests.sims:Counter", 0),
        (DQNConfig, "tests.sims:Counter", 2),
        (SACConfig, "Pendulum-v1", 0),
    ],
)
def test_each_algorithm_trains_and_its_weights_reach_the_runners(kind, target, runners, build):
    config = base_config(f"local://{target}", kind).env_runners(num_env_runners=runners, num_envs_per_env_runner=4)
    config.callbacks(on_sample_end=keep_samples).reporting(min_sample_timesteps_per_iteration=100)
    if kind in (DQNConfig, SACConfig):
        config.training(num_steps_sampled_before_learning_starts=0, train_batch_size_per_learner=16)
    algorithm, chunks, deadline = build(config, probe=False), [], time.monotonic() + 300
    while not chunks or max(chunk.get_extra_model_outputs("weights_seq_no", -1) for chunk in chunks) < 3:
        assert time.monotonic() < deadline
        result = algorithm.train()
        chunks += kept(algorithm)
    own = result["env_runners"]["remote_sim"]
    # The reported share is capped at 1, so it equals this one only if the times themselves are possible.
    assert 0 < own["utilisation"] == own["simulator_busy_s"] / own["simulator_held_s"]
    if kind is not SACConfig:
        assert_replays(chunks)
    if kind in (DQNConfig, SACConfig):  # With one env, each runner's step would bring one update.
        trained = result["learners"]["__all_modules__"]["num_env_steps_trained_lifetime"] / 16
        assert trained >= 0.75 * result["env_runners"]["num_env_steps_sampled_lifetime"] / max(runners, 1)
    if kind in (APPOConfig, IMPALAConfig):  # These count calls, so three must make a batch of 500.
        assert on_runners(algorithm, lambda runner: sum(map(len, runner.sample()))) == [167] * runners


def test_a_slow_or_starved_runner_idles_no_other(counter, build):
    config = base_config(counter, init={"step_s": 0.01}).training(train_batch_size_per_learner=1000)
    algorithm = build(
        config.env_runners(num_env_runners=2, num_envs_per_env_runner=4).callbacks(on_sample_end=keep_samples)
    )

    def point_second_runner_at(**changes):
        def change(runner):
            from bridge.settings import Settings

            if runner.worker_index == 2:
                runner.stop()
                known = runner._pool.description
                runner._settings = Settings.parse(runner.config.env_config, **changes)
                runner._pool = type(runner._pool)(runner._settings, 4, known, runner._pool.servers.claim)
                runner._sampler = None

        on_runners(algorithm, change)

    for changes, most in (({"init": {"step_s": 0.1}}, 400), ({"target": "127.0.0.1:9", "server_wait_s": 1}, 0)):
        point_second_runner_at(**changes)
        for _ in range(2):
            assert 1000 <= steps(algorithm.train()) <= 1100
            assert on_runners(algorithm, lambda runner: sum(map(len, vars(runner).pop("kept"))))[1] <= most


def test_a_simulator_that_turns_20x_slower_loses_no_samples(build, tmp_path):
    config = base_config("local://tests.sims:Licensed", init={"folder": str(tmp_path), "step_s": 0.004})
    config.env_runners(num_env_runners=1, num_envs_per_env_runner=4, sample_timeout_s=1.5).callbacks(
        on_sample_end=keep_samples
    )
    algorithm = build(config)
    algorithm.train()
    (tmp_path / "slow").touch()
    assert steps(algorithm.train()) == 200
    chunks = kept(algorithm)
    assert_replays(chunks)
    assert sum(map(len, chunks)) == 400


def test_two_seconds_a_step_trains(counter, build):
    config = base_config(counter, init={"step_s": 2}).training(train_batch_size_per_learner=8, minibatch_size=8)
    result = build(config.env_runners(num_envs_per_env_runner=4, sample_timeout_s=1), probe=False).train()
    assert (steps(result), "default_policy" in result["learners"]) == (8, True)


@pytest.mark.parametrize(
    "evaluation",
    [
        {"evaluation_duration": 7},
        {"evaluation_duration": 90, "evaluation_duration_unit": "timesteps"},
        {"evaluation_duration": 7, "evaluation_num_env_runners": 2, "evaluation_sample_timeout_s": 0.5},
        {"evaluation_duration": "auto", "evaluation_num_env_runners": 1, "evaluation_parallel_to_training": True},
    ],
)
def test_evaluation_within_max_instances(evaluation, build, tmp_path):
    init = {"folder": str(tmp_path), "seats": 6, "step_s": 0.01}
    config = base_config("local://tests.sims:Licensed?recycle_after=2", init=init, max_instances=6)
    config.env_runners(num_env_runners=0).callbacks(on_sample_end=keep_samples)
    algorithm = build(config.evaluation(evaluation_interval=1, **evaluation))
    for _ in range(2):
        seen = algorithm.train().get("evaluation", {}).get("env_runners", {})
        if evaluation["evaluation_duration"] != "auto":
            assert (
                seen["num_episodes" if evaluation["evaluation_duration"] == 7 else "num_env_steps_sampled"]
                == evaluation["evaluation_duration"]
            )
        lists = algorithm.eval_env_runner_group.foreach_env_runner(lambda runner: vars(runner).pop("kept", []))
        assert assert_replays([chunk for chunks in lists for chunk in chunks])  # None began in an earlier evaluation.
    assert not (tmp_path / "overdrawn").exists()


def test_a_killed_runner_frees_its_capacity_and_repeats_no_seed(serve, build):
    server = serve("tests.sims:Counter", "--capacity=4")
    config = base_config(server.address).env_runners(num_env_runners=1).debugging(seed=0)
    algorithm = build(config.callbacks(on_sample_end=keep_samples))
    set_reset_options(algorithm, {"level": 3})
    algorithm.train()
    chunks = kept(algorithm)
    ray.kill(algorithm.env_runner_group._worker_manager.actors()[1], no_restart=False)
    assert eventually(lambda: server.status().load.used == 0, 30)
    assert steps(algorithm.train()) == 200
    chunks += kept(algorithm)
    assert_replays(chunks)
    assert {chunk.get_observations(0)[3] for chunk in chunks} == {3}


@pytest.mark.parametrize("kind", [PPOConfig, APPOConfig])
def test_a_fatal_error_is_raised_in_the_users_process(kind, build, tmp_path, capfd):
    config = base_config("local://tests.sims:Licensed", kind, init={"folder": str(tmp_path)})
    config = autoconfigure(config.env_runners(num_env_runners=2, num_envs_per_env_runner=2), probe=False)
    (tmp_path / "refuse").touch()
    algorithm = config.build_algo()
    with pytest.raises(SimulatorStartError, match=r"(?s)Traceback.*no licence is available"):
        algorithm.train()
    algorithm.stop()
    assert "no licence" not in "".join(capfd.readouterr())


def test_an_error_in_the_users_callback_is_raised_too(counter, build):
    algorithm = build(base_config(counter).env_runners(num_env_runners=1).callbacks(on_episode_step=lambda **_: 1 / 0))
    with pytest.raises(RemoteSimError, match="ZeroDivisionError"):
        algorithm.train()


@pytest.mark.parametrize("runners", [0, 1])
def test_training_goes_on_after_ctrl_c_dropped_a_sample(runners, counter, build):
    config = base_config(counter, DQNConfig, init={"length": 10**6}).reporting(min_sample_timesteps_per_iteration=20)
    algorithm = build(config.env_runners(num_env_runners=runners, num_envs_per_env_runner=1), probe=False)
    algorithm.train()
    buffer = algorithm.local_replay_buffer
    with mock.patch.object(buffer, "add", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
        algorithm.train()
    for _ in range(2):
        algorithm.train()
    assert len(assert_replays(buffer.episodes, length=10**6)) == 2


def test_stop_returns_while_a_simulator_hangs(puppet_server, build):
    config = base_config(puppet_server.address, APPOConfig, reset_options={"fault": "sleep"})
    algorithm = build(config.env_runners(num_env_runners=1, num_envs_per_env_runner=2), probe=False)
    algorithm.training_step()
    assert eventually(lambda: puppet_server.status().load.used == 2)
    algorithm.stop()
    assert eventually(lambda: puppet_server.status().load.used == 0)


def test_action_masks_and_a_bare_discrete_observation(build):
    masked = base_config("local://tests.sims:Masked").rl_module(rl_module_spec=RLModuleSpec(ActionMaskingTorchRLModule))
    for config in (masked, base_config("local://FrozenLake-v1"), base_config("local://tests.sims:Shifted")):
        result = build(config.env_runners(num_env_runners=0)).train()
        assert (steps(result), result["env_runners"]["remote_sim"]["faults"]) == (200, 0)


def test_a_checkpoint_moves_to_another_target_and_loads_without_any(serve, build, cleanup, tmp_path, monkeypatch):
    monkeypatch.setenv("REMOTE_SIM_TOKEN", "the-secret-token")
    server = serve("tests.sims:Counter")
    config = (
        base_config(server.address)
        .rl_module(model_config={"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5})
        .debugging(seed=0)
    )
    config.env_runners(num_env_runners=0, env_to_module_connector=lambda *_: MeanStdFilter())
    algorithm = build(config.callbacks(on_sample_end=keep_samples).training(lr=0.03))
    set_reset_options(algorithm, {"level": 2})
    algorithm.train()
    seeds, folder = {chunk.custom_data["seed"] for chunk in kept(algorithm)}, tmp_path / "checkpoint"
    algorithm.save_to_path(folder)
    algorithm.env_runner._env_to_module.connectors[0]._update_stats = False
    expected = algorithm.env_runner.sample(num_episodes=4, explore=False)
    server.process.kill()
    assert not any(b"the-secret-token" in file.read_bytes() for file in folder.rglob("*") if file.is_file())

    policy, env = load_policy(folder), sims.Counter()
    for episode in expected:
        observation, _ = env.reset(seed=episode.custom_data["seed"], options={"level": 2})
        policy.reset()
        for action in episode.get_actions():
            assert policy(observation) == action
            observation = env.step(action)[0]
    cleanup.callback((plain := Algorithm.from_checkpoint(str(folder))).stop)
    assert plain.iteration == 1

    with pytest.raises(ConfigError, match="was trained on"):
        restore(folder, "local://CartPole-v1")
    cleanup.callback((moved := restore(folder, "local://tests.sims:Counter")).stop)
    assert moved.train()["env_runners"]["num_env_steps_sampled_lifetime"] >= 400
    chunks = kept(moved)
    assert not seeds & {chunk.custom_data["seed"] for chunk in chunks}
    assert chunks[0].get_infos(0)["options"] == {"level": 2}


def test_a_loaded_policy_scales_and_shifts_its_actions(build, tmp_path):
    for name, env in (("examples.boiler:Boiler", None), ("tests.sims:Shifted", sims.Shifted())):
        algorithm = build(base_config(f"local://{name}").env_runners(num_env_runners=0))
        algorithm.train()
        policy = load_policy(algorithm.save_to_path(tmp_path / name.replace(":", "-")))
        [episode] = algorithm.env_runner.sample(num_episodes=1, explore=False)
        if env:
            assert policy(env.reset()[0]) == episode.get_actions(0) - 1
        else:
            np.testing.assert_allclose(policy(episode.get_observations(0)), (episode.get_actions(0) + 1) / 2, atol=1e-6)


def test_tune_trials_share_a_server(serve, ray_cluster, tmp_path):
    server = serve("tests.sims:Counter", "--capacity=4")
    config = base_config(server.address).env_runners(num_env_runners=0).training(lr=tune.grid_search([1e-3, 1e-4]))
    run = tune.RunConfig(stop={"training_iteration": 2}, storage_path=str(tmp_path), verbose=0)
    results = tune.Tuner("PPO", param_space=autoconfigure(config), run_config=run).fit()
    assert (results.errors, [steps(result.metrics) for result in results]) == ([], [200, 200])
    assert load_policy(results[0].checkpoint)(np.zeros(4)) in (0, 1, 2)


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_the_plain_env_works_in_stock_runners(mode, counter, ray_cluster, cleanup, caplog):
    from bridge.env import _hint

    _hint.cache_clear()
    tune.register_env("by-name", lambda config: RemoteSimEnv(config))
    config = base_config(counter).environment("by-name" if mode == "sync" else RemoteSimEnv)
    config.env_runners(num_env_runners=int(mode == "async"), num_envs_per_env_runner=2, gym_env_vectorize_mode=mode)
    cleanup.callback((algorithm := config.build_algo()).stop)
    assert steps(algorithm.train()) >= 200
    assert caplog.text.count("stepping in turn") == (mode == "sync")


class StuckCounter(quota.SharedStepCounter):
    def add(self, *arguments):
        time.sleep(1e6)


def test_a_step_counter_that_never_answers_leaves_each_runner_its_share(ray_cluster, monkeypatch, cleanup):
    monkeypatch.setattr(quota, "_ANSWER_S", 0.2)
    counter = ray_cluster.remote(num_cpus=0)(StuckCounter).remote()
    cleanup.callback(ray_cluster.kill, counter)
    shared = quota.Quota(100, counter, round_number=0, runners=4)
    shared.own = 10
    assert shared.remaining(is_working=True) == 15
    assert not quota.Quota(100, counter).others_worked_within(1e9)
