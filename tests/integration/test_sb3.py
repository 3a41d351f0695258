"""`RemoteSimVecEnv` behaves as Stable-Baselines3's own vector envs do."""

import os
import signal

import numpy as np
import pytest
from sb3_contrib import MaskablePPO
from stable_baselines3 import DQN, HerReplayBuffer
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from bridge import ConfigError, SimulatorError
from bridge.sb3 import RemoteSimVecEnv
from tests import sims  # noqa: F401  (It registers Counter-v0.)
from tests.support.helpers import eventually, is_gone

ZEROS = np.zeros(2, np.int64)


def test_it_gives_what_sb3s_own_env_gives(closing):
    ours = closing(RemoteSimVecEnv("local://tests.sims:Counter?per_process=2", num_envs=4, max_episode_steps=15))
    theirs = make_vec_env("Counter-v0", 4, env_kwargs={"max_episode_steps": 15})
    for env in (ours, theirs):
        env.seed(5)
        env.set_options([{"level": level} for level in range(4)])
    np.testing.assert_array_equal(ours.reset(), theirs.reset())
    endings = set()
    for actions in np.random.default_rng(0).integers(3, size=(60, 4)):
        *found, found_infos = ours.step(actions)
        *expected, expected_infos = theirs.step(actions)
        for info in (*found_infos, *expected_infos, *ours.reset_infos, *theirs.reset_infos):
            info.pop("pid", None)
            info.get("episode", {}).pop("t", None)
        np.testing.assert_equal((found, found_infos, ours.reset_infos), (expected, expected_infos, theirs.reset_infos))
        assert [array.dtype for array in found] == [array.dtype for array in expected]
        endings.update(info["TimeLimit.truncated"] for info in found_infos if "terminal_observation" in info)
    assert endings == {True, False}


@pytest.mark.parametrize(("fault", "penalty"), [("segfault", None), ("raise", -9)])
def test_a_crash_costs_one_episode(fault, penalty, puppet_server, closing):
    env = closing(RemoteSimVecEnv(puppet_server.address, num_envs=2, crash_penalty=penalty))
    env.set_attr("gain", 7)
    env.set_options([{}, {"fault": fault, "at": 2}])
    env.reset()
    before = env.step(ZEROS)[0]
    observations, rewards, dones, infos = env.step(ZEROS)
    assert (dones.tolist(), rewards[1], observations[:, 1].tolist()) == ([False, True], penalty or 0, [2 / 30, 0])
    assert (infos[1]["TimeLimit.truncated"], "episode" in infos[1]) == (not penalty, bool(penalty))
    assert "remote_sim_lost" in infos[1] and infos[1]["terminal_observation"].tolist() == before[1].tolist()
    assert (env.step(ZEROS)[2].tolist(), env.get_attr("gain")) == ([False, False], [7, 7])


def test_an_instance_that_dies_between_steps_still_has_a_mask(puppet_server, closing):
    env = closing(RemoteSimVecEnv(puppet_server.address, num_envs=2))
    env.reset()
    before, _, _, infos = env.step(ZEROS)
    os.kill(infos[0]["pid"], signal.SIGKILL)
    assert eventually(lambda: is_gone(infos[0]["pid"]))
    assert np.stack(env.env_method("action_masks")).tolist() == [[True, False, True]] * 2
    observations, _, dones, infos = env.step(ZEROS)
    assert (dones.tolist(), observations[:, 1].tolist()) == ([True, False], [0, 2 / 30])
    assert infos[0]["terminal_observation"].tolist() == before[0].tolist()
    assert env.step(ZEROS)[0][:, 1].tolist() == [1 / 30, 3 / 30]


@pytest.mark.parametrize(("on_lost", "steps"), [("raise", 0), ("truncate", 6)])
def test_a_simulator_that_always_fails_is_raised(on_lost, steps, puppet_server, closing):
    env = closing(RemoteSimVecEnv(puppet_server.address, num_envs=2, on_lost=on_lost, reset_options={"fault": "raise"}))
    env.reset()
    for _ in range(steps):
        assert env.step(ZEROS)[2].all()
    with pytest.raises(SimulatorError, match="the solver diverged"):
        env.step(ZEROS)
    with pytest.raises(ConfigError, match="call reset"):
        env.step(ZEROS)
    assert env.reset().shape == (2, 4)


@pytest.mark.parametrize("source", ["method", "info"])
def test_maskable_ppo_takes_only_legal_actions(source, closing):
    config = {"target": "local://tests.judged_sims:ChoosyFromZero", "init": {"source": source}, "on_lost": "raise"}
    model = MaskablePPO(
        "MlpPolicy", closing(RemoteSimVecEnv(config, num_envs=2)), n_steps=16, batch_size=32, n_epochs=1
    )
    assert [episode["l"] for episode in model.learn(32).ep_info_buffer] == [8] * 4


def test_hindsight_replay_asks_the_simulator_for_rewards(closing):
    env = closing(RemoteSimVecEnv("local://tests.judged_sims:Reach", num_envs=2))
    her = {"replay_buffer_class": HerReplayBuffer, "replay_buffer_kwargs": {"copy_info_dict": True}}
    model = DQN("MultiInputPolicy", env, buffer_size=100, learning_starts=16, batch_size=8, **her).learn(40)
    assert set(model.replay_buffer.sample(200).rewards.flatten().tolist()) == {0, -1}
    assert evaluate_policy(model, env, 4) == (-4, 0)
    assert (env.has_attr("compute_reward"), env.has_attr("absent"), env.has_attr("action_masks")) == (
        True,
        False,
        False,
    )
    assert env.env_method("pid", indices=[1, 0]) == env.env_method("pid")[::-1]


def test_sb3s_own_helper_takes_a_simulator_that_cannot_render(closing):
    env = closing(make_vec_env("bridge:RemoteSim-v0", 1, env_kwargs={"target": "local://tests.judged_sims:Meter"}))
    env.reset()
    assert env.step(np.ones((1, 1)))[3][0]["energy"] == 1
