import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings

from bridge import ConfigError, InvalidValueError, RemoteSimVectorEnv, SimulatorCrashError, SimulatorError
from tests import sims
from tests.support.helpers import assert_identical
from tests.support.strategies import any_spaces


def in_key_order(value):
    if isinstance(value, dict):
        return {key: in_key_order(value[key]) for key in sorted(value)}
    if getattr(value, "dtype", None) == np.dtype(object):
        return ("objects", *map(in_key_order, value))
    return type(value)(map(in_key_order, value)) if type(value) in (tuple, list) else value


def assert_same_run(remote, local, steps):
    assert (remote.observation_space, remote.action_space) == (local.observation_space, local.action_space)
    local.action_space.seed(1)
    assert_identical(remote.reset(seed=5), local.reset(seed=5))
    for _ in range(steps):
        actions = local.action_space.sample()
        *expected, expected_info = local.step(actions)
        *got, info = remote.step(actions)
        assert_identical(got, expected)
        assert_identical(in_key_order(info), in_key_order(expected_info))
        done = expected[2] | expected[3]
        if local.autoreset_mode is AutoresetMode.DISABLED and done.any():
            assert_identical(remote.reset(options={"reset_mask": done}), local.reset(options={"reset_mask": done}))


@pytest.mark.parametrize(
    ("name", "mode", "packing"),
    [
        ("CartPole-v1", AutoresetMode.NEXT_STEP, 1),
        ("CartPole-v1", AutoresetMode.SAME_STEP, 2),
        ("CartPole-v1", AutoresetMode.DISABLED, 5),
        ("Pendulum-v1", AutoresetMode.NEXT_STEP, 5),
        ("Blackjack-v1", AutoresetMode.SAME_STEP, 1),
        ("Taxi-v3", AutoresetMode.NEXT_STEP, 3),
    ],
)
@pytest.mark.usefixtures("each_carrier")
def test_it_equals_the_sync_vector_env(name, mode, packing, closing):
    remote = closing(RemoteSimVectorEnv(f"local://{name}?per_process={packing}", num_envs=5, autoreset_mode=mode))
    assert_same_run(remote, SyncVectorEnv([lambda: gym.make(name)] * 5, autoreset_mode=mode), 220)


def test_generated_spaces_equal_the_sync_vector_env(closing):
    target = "local://tests.sims:Sampler?per_process=3"
    closing(RemoteSimVectorEnv(target, init={"pickled": pickle.dumps((gym.spaces.Discrete(2),) * 2)}))

    @settings(max_examples=50)
    @given(any_spaces, any_spaces)
    def compare(observed, acted):
        pickled = pickle.dumps((observed, acted))
        remote = RemoteSimVectorEnv(target, num_envs=3, init={"pickled": pickled})
        try:
            assert_same_run(remote, SyncVectorEnv([lambda: sims.Sampler(pickled)] * 3), 5)
        finally:
            remote.close()

    compare()


def test_infos_of_mixed_types_are_not_corrupted(closing):
    env = closing(RemoteSimVectorEnv("local://tests.sims:MixedInfo", num_envs=2))
    given_values = {"a": [1, 0.75], "b": [1, None], "c": [True, 5], "d": [0.5, 2**60 + 1], "e": [{"x": 1}, 2]}
    info = env.reset(seed=0, options=given_values)[1]
    assert {key: info[key].tolist() for key in given_values} == given_values
    assert info["a"].dtype == np.float64


@pytest.mark.usefixtures("each_carrier")
def test_packed_simulators_may_reuse_their_buffers(closing):
    env = closing(RemoteSimVectorEnv("local://tests.sims:Messy?per_process=3", num_envs=3))
    observations = env.reset(seed=0)[0]
    later = env.step([[1], [2], [3]])[0]
    assert (observations["big"].max(), later["big"].min(), later["own"]) == (1, 2, ([1], [2], [3]))


def test_the_rest_of_the_api(puppet_server, closing):
    env = closing(gym.make_vec("bridge:RemoteSim-v0", 2, target=puppet_server.address, render_mode="rgb_array"))
    assert isinstance(env, RemoteSimVectorEnv)
    env.set_attr("gain", [3, 4])
    env.reset(seed=[7, 9])
    assert (env.get_attr("gain"), env.np_random_seed) == ((3, 4), (7, 9))
    assert env.np_random[0].random() == np.random.default_rng(7).random(2)[1]
    assert [frame.shape for frame in env.render()] == [(16, 16, 3)] * 2
    with pytest.raises(InvalidValueError, match="expected 2 items, got 3"):
        env.step(np.zeros(3, int))
    assert env.step([0, 1])[0][:, 1].tolist() == [1 / 30] * 2


@pytest.mark.usefixtures("each_carrier")
def test_all_instances_step_at_once_and_recv_takes_the_first_ready(puppet_server, closing):
    env = closing(RemoteSimVectorEnv(puppet_server.address, num_envs=3))
    env.reset(options={"fault": "sleep:3", "on": 2})
    env.send([2, 0, 0])
    assert env.recv(min_ready=2)[0].tolist() == [1, 2]
    with pytest.raises(ConfigError, match=r"envs \[0\] have a result on its way"):
        env.send([0], [0])
    assert env.recv(timeout_s=0)[1].shape == (0, 4)
    env.send([1], env_ids=[2])
    ids, observations, *_ = env.recv(min_ready=2)
    assert (ids.tolist(), observations[:, 1].tolist()) == ([0, 2], [1 / 30, 2 / 30])


@pytest.mark.usefixtures("each_carrier")
def test_a_loss_leaves_the_others_their_state_and_results(puppet_server, closing):
    env = closing(RemoteSimVectorEnv(puppet_server.address, num_envs=3))
    env.reset(options={"fault": "segfault", "on": 2})
    with pytest.raises(SimulatorCrashError) as caught:
        env.step([0, 2, 0])
    ids, observations, *_ = env.recv()
    assert (caught.value.env_ids, ids.tolist(), observations[:, 1].tolist()) == ([1], [0, 2], [1 / 30] * 2)
    assert env.step([0, 0, 0])[0][:, 1].tolist() == [2 / 30, 0, 2 / 30]


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_a_loss_can_truncate(mode, puppet_server, closing):
    env = closing(RemoteSimVectorEnv(puppet_server.address, num_envs=2, on_lost="truncate", autoreset_mode=mode))
    first = env.reset(options={"fault": "kill", "on": 2})[0]
    observations, rewards, terminated, truncated, info = env.step([0, 2])
    last, flags = (observations, info) if mode == "next_step" else (info["final_obs"], info["final_info"])
    assert (terminated.tolist(), truncated.tolist(), rewards[1]) == ([False, False], [False, True], 0)
    assert last[1].tolist() == first[1].tolist()
    assert "SIGKILL" in flags["remote_sim_lost"][1]
    assert env.step([0, 0])[0][0, 1] == 2 / 30


def test_a_reset_drops_an_episode_end_that_was_not_collected(puppet_server, closing):
    env = closing(RemoteSimVectorEnv(puppet_server.address, autoreset_mode="same_step", init={"length": 2}))
    env.reset()
    env.step([0])
    env.send([0])
    env.reset()
    assert env.step([0])[2].tolist() == [False]


def test_truncating_does_not_hide_a_failing_reset(puppet_server, closing):
    env = closing(RemoteSimVectorEnv(puppet_server.address, on_lost="truncate", init={"length": 1, "on_reset": "once"}))
    env.reset()
    env.step([0])
    with pytest.raises(SimulatorError, match="cannot be reset twice"):
        env.step([0])
    assert env.step([0])[0][0, 1] == 0
