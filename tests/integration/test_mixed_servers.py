"""Several servers behind one target, which need not be set up alike."""

import gymnasium as gym
import numpy as np
import pytest

from bridge import ConfigError, RemoteSimEnv, RemoteSimVectorEnv
from bridge.connections.describing import short_name
from bridge.pool.state import derived_seed
from tests.support.helpers import eventually, free_port


def test_each_server_has_its_own_recycling(serve, closing):
    servers = [serve("tests.sims:Counter", "--capacity=1", *more) for more in ([], ["--recycle-after=1"])]
    for order in (servers, servers[::-1]):
        with RemoteSimEnv(order[0].address) as holder:  # So that the other server opens its instance first.
            holder.reset()
            envs = closing(
                RemoteSimVectorEnv(target=[server.address for server in order], num_envs=2, connect_timeout_s=30)
            )
        pids = np.array([envs.reset()[1]["pid"] for _ in range(4)])
        assert sorted(len(set(column)) for column in pids.T) == [1, 4]
        envs.close()


def test_two_simulators_with_equal_spaces_are_refused_by_name(serve):
    addresses = [serve(f"tests.sims:{name}").address for name in ("Counter", "Maze")]
    with pytest.raises(ConfigError, match=r"one simulator, but there are .*tests.sims:Maze on 127"):
        RemoteSimEnv(target=addresses)


def test_another_simulator_that_joins_later_is_refused_too(serve, closing, caplog):
    port, first = free_port(), serve("tests.sims:Counter", "--capacity=1")
    envs = closing(RemoteSimVectorEnv(target=[first.address, f"127.0.0.1:{port}"], num_envs=2, connect_timeout_s=3))
    serve("tests.sims:Maze", port=port)

    def is_refused():
        with pytest.raises(Exception, match=r"needed 2|is refused") as caught:
            envs.reset()
        return "it runs tests.sims:Maze" in str(caught.value) + caplog.text

    assert eventually(is_refused, 60)


def test_one_simulator_may_be_named_in_several_ways():
    assert len({short_name(name) for name in ("boiler:Boiler", "sims/boiler.py:Boiler", "sims.boiler:Boiler")}) == 1
    assert short_name("ale_py:ALE/Pong-v5") == short_name("ALE/Pong-v5") != short_name("ALE/Boxing-v5")
    assert short_name("boiler:make") != short_name("pump:make")


def test_a_list_with_semicolons_keeps_every_server(serve, closing):
    addresses = [serve("tests.sims:Counter", "--capacity=1").address for _ in range(2)]
    assert len(closing(RemoteSimVectorEnv(";".join(addresses), num_envs=2)).reset()[0]) == 2


@pytest.mark.parametrize("target", ["localhost:50051[::1]:50052", "a:1@b:2", "a:1#b:2", "a:1|[::1]:2"])
def test_no_part_of_a_target_is_dropped(target):
    with pytest.raises(ConfigError, match="is not host:port"):
        RemoteSimEnv(target)


def test_the_seeds_of_replacements_never_loop(closing):
    assert len({derived_seed(0, number) for number in range(1, 60_000)}) == 59_999
    env = closing(RemoteSimEnv("local://tests.sims:Counter?recycle_after=1"))
    tags = [[env.reset(seed=seed)[0][0] for seed in (5, None, None)] for _ in range(2)]
    assert tags[0] == tags[1] and len(set(tags[0])) == 3


@pytest.mark.parametrize("mode", ["next_step", "same_step"])
def test_make_vec_takes_a_time_limit(mode, closing):
    envs = closing(
        gym.make_vec("bridge:RemoteSim-v0", 2, target="local://Pendulum-v1", max_episode_steps=5, autoreset_mode=mode)
    )
    envs.reset(seed=0)
    ends = [step for step in range(1, 12) if envs.step(envs.action_space.sample())[3].all()]
    assert ends == ([5, 11] if mode == "next_step" else [5, 10])


def test_a_packed_neighbours_crash_during_an_autoreset_truncates(closing):
    init = {"faults": ["segfault"], "one_in": 1, "length": 2}
    envs = closing(
        RemoteSimVectorEnv("local://tests.sims:Flaky?per_process=4", num_envs=4, init=init, on_lost="truncate")
    )
    envs.reset(seed=0)
    outcomes = [envs.step(np.zeros(4, int)) for _ in range(60)]
    assert any("remote_sim_lost" in outcome[4] for outcome in outcomes)
