"""RemoteSimEnv against the same env run locally."""

import os
import pickle
import subprocess
import sys

import grpc
import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given, settings

from bridge import ConfigError, InvalidValueError, RemoteSimEnv, SimulatorError, SimulatorStartError
from bridge.testing import sim_server  # noqa: F401
from tests import sims
from tests.support.helpers import Server, assert_identical, eventually, is_gone
from tests.support.strategies import any_spaces

GYMNASIUM_ENVS = [
    "Acrobot-v1", "CartPole-v1", "MountainCar-v0", "MountainCarContinuous-v0", "Pendulum-v1",
    "Blackjack-v1", "CliffWalking-v1", "FrozenLake-v1", "Taxi-v3",
]  # fmt: skip


def assert_same_run(remote, local, steps):
    assert (remote.observation_space, remote.action_space) == (local.observation_space, local.action_space)
    local.action_space.seed(1)
    assert_identical(remote.reset(seed=5), local.reset(seed=5))
    for _ in range(steps):
        action = local.action_space.sample()
        expected = local.step(action)
        assert_identical(remote.step(action), expected)
        if expected[2] or expected[3]:
            assert_identical(remote.reset(), local.reset())


@pytest.mark.parametrize("name", GYMNASIUM_ENVS)
def test_gymnasium_envs_are_identical(name, closing):
    assert_same_run(closing(RemoteSimEnv({"target": f"local://{name}"})), gym.make(name), 250)


@pytest.mark.usefixtures("each_carrier")
def test_generated_spaces_are_identical(serve):
    default = pickle.dumps((gym.spaces.Discrete(2),) * 2)
    with RemoteSimEnv("local://tests.sims:Sampler", init={"pickled": default}):  # Keeps the server up.

        @settings(max_examples=25)
        @given(any_spaces, any_spaces)
        def compare(observed, acted):
            pickled = pickle.dumps((observed, acted))
            with RemoteSimEnv("local://tests.sims:Sampler", init={"pickled": pickled}) as remote:
                assert_same_run(remote, sims.Sampler(pickled), 4)

        compare()


@pytest.mark.filterwarnings("ignore")
def test_check_env_and_gym_make(closing):
    env = closing(gym.make("bridge:RemoteSim-v0", target="local://CartPole-v1", render_mode="rgb_array"))
    check_env(env.unwrapped)
    local = gym.make("CartPole-v1", render_mode="rgb_array")
    for each in (env, local):
        each.reset(seed=3)
    assert_identical(env.render(), local.render())


@pytest.mark.parametrize("action", [[0.3], np.array([0.123456789]), np.array([[9.0, 1.0]], np.float32)[:, 0], (1,)])
def test_actions_arrive_as_they_would_locally(action, closing):
    remote, local = closing(RemoteSimEnv("local://Pendulum-v1")), gym.make("Pendulum-v1", disable_env_checker=True)
    for env in (remote, local):
        env.reset(seed=0)
    assert_identical(remote.step(action), local.step(action))


def test_loose_results_arrive_as_they_were_given(puppet_server, closing):
    env, result = closing(RemoteSimEnv(puppet_server.address)), ([1, 2, 3e9, 4], np.ones(1), np.True_, 0, {})
    env.reset(seed=np.int64(3), options={"result": pickle.dumps(result)})
    assert_identical(env.step(np.array(1)), result)


@pytest.mark.usefixtures("each_carrier")
def test_a_messy_simulator_runs_and_is_reported_once(closing, caplog, monkeypatch):
    monkeypatch.setattr("bridge.pool.replies._noticed", set())
    env = closing(RemoteSimEnv("local://tests.sims:Messy"))
    first, _ = env.reset(seed=1)
    second, *_, info = env.step(["a", 2])
    env.step([])
    assert (first["small"][0], first["big"].max(), second["big"].min(), second["own"]) == (1, 1, 2, ["a", 2])
    assert info == {"phase": "heating", "reading": {"kelvin": 300.0}, "ok": 1}
    assert [caplog.text.count(path) for path in ("info['solver']", "info['reading']['lock']")] == [1, 1]


def test_init_options_masks_and_calls(puppet_server, closing):
    scenario = {"level": np.float32(2), 7: (b"x", None)}
    env = closing(RemoteSimEnv({"target": puppet_server.address, "init": {"length": 1}, "reset_options": scenario}))
    assert_identical(env.reset()[1]["options"], scenario)
    assert_identical(env.reset(options={"level": 5})[1]["options"], {**scenario, "level": 5})
    assert env.step(0)[2] is True
    assert env.action_masks().tolist() == [True, False, True]
    with pytest.raises(InvalidValueError, match="not a public attribute"):
        env.call("__class__")


@pytest.mark.parametrize(
    ("result", "message"),
    [
        ((np.zeros(5), 0.0, False, False, {}), r"observation: expected shape \(4,\), got \(5,\)"),
        ((np.zeros(4), 0.0, False, {}), "must return .* but returned 4 values"),
        ((np.zeros(4), None, False, False, {}), "reward: expected numbers"),
        ((object(), 0.0, False, False, {}), "observation cannot be sent"),
    ],
)
def test_bad_results_are_named(result, message, puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address))
    env.reset(options={"result": pickle.dumps(result)})
    with pytest.raises(InvalidValueError, match=message):
        env.step(0)


def test_misuse_is_named_and_loses_nothing(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address))
    with pytest.raises(ConfigError, match=r"call reset\(\) before step"):
        env.step(0)
    with pytest.raises(InvalidValueError, match="seed"):
        env.reset(seed=-1)
    env.reset()
    with pytest.raises(InvalidValueError, match=r"action: expected shape \(\), got \(2,\)"):
        env.step([0, 1])
    assert env.step(0)[0][1] == 1 / 30
    env.close()
    for call in (env.reset, lambda: env.step(0)):
        with pytest.raises(ConfigError):
            call()


@pytest.mark.usefixtures("each_carrier")
def test_an_exception_carries_its_traceback_and_the_address(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address))
    env.reset(options={"fault": "raise"})
    for call in (lambda: env.step(0), lambda: env.reset(options={"in_reset": "raise"})):
        with pytest.raises(SimulatorError, match=rf"(?s){puppet_server.address}.*in misbehave.*the solver diverged"):
            call()
    assert env.reset()[0].shape == (4,)


def test_a_local_simulator_that_cannot_be_imported():
    with pytest.raises(SimulatorStartError, match="No module named 'nowhere'"):
        RemoteSimEnv("local://nowhere:Sim")


def test_a_simulator_that_cannot_render_is_told_what_it_lacks(closing):
    env = closing(RemoteSimEnv("local://tests.sims:Messy", render_mode="rgb_array"))
    assert env.reset()[0]["big"].min() == 1
    with pytest.raises(InvalidValueError, match="must take `render_mode` and define render"):
        env.render()


def test_an_instance_is_taken_only_at_the_first_reset(closing):
    with Server("CartPole-v1") as server:
        env = closing(RemoteSimEnv(server.address))
        assert server.status().load.used == 0
        env.reset()
        assert server.status().load.used == 1
        env.close()
        assert server.status().load.used == 0


@pytest.mark.parametrize("grpc_only", [False, True])
def test_envs_work_in_forked_children_while_the_parent_has_one(grpc_only, puppet_server, closing):
    parent = closing(RemoteSimEnv(puppet_server.address))
    parent.reset()

    def in_child():
        grpc.insecure_channel = None  # The child may abort if it uses the gRPC that it inherited.
        with pytest.raises(SimulatorStartError, match="the solver diverged"):
            RemoteSimEnv(puppet_server.address, init={"on_start": "raise"})
        return RemoteSimEnv(puppet_server.address, grpc_only=grpc_only)

    def make():
        return in_child() if os.getpid() != pid else RemoteSimEnv(puppet_server.address)

    pid = os.getpid()
    forked = gym.vector.AsyncVectorEnv([make] * 2, context="fork")
    forked.reset(seed=0)
    assert forked.step([0, 1])[0][:, 1].tolist() == [1 / 30] * 2
    helpers = [helper.pid for child in forked.processes for helper in psutil.Process(child.pid).children()]
    forked.close(terminate=True)
    assert parent.step(0)[0][1] == 1 / 30
    assert len(helpers) >= 2 and eventually(lambda: all(map(is_gone, helpers)))


def test_the_plain_envs_need_neither_ray_nor_torch():
    script = """
import sys
sys.modules.update(ray=None, torch=None)
import bridge
print(bridge.RemoteSimVectorEnv("local://CartPole-v1", num_envs=2).reset()[0].shape)
bridge.autoconfigure
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "(2, 4)\n"
    assert 'pip install "remote-sim[rllib]"' in done.stderr


def test_the_fixture_for_users(sim_server, closing):  # noqa: F811
    config = sim_server("tests.sims:Counter", init={"length": 1})
    env = closing(RemoteSimEnv(config))
    env.reset()
    assert config["target"].startswith("127.0.0.1:")
    assert env.step(0)[2]
