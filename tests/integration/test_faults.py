"""Faults as the plain envs meet them. Waits are shortened; `benchmarks.patience` uses the defaults."""

import os
import signal
import time

import numpy as np
import psutil
import pytest

from bridge import (
    InstanceLostError,
    NoServerError,
    RemoteSimEnv,
    RemoteSimVectorEnv,
    SimulatorCrashError,
    SimulatorTimeoutError,
)
from sim_protocol.values.rows import Rows
from tests import sims
from tests.support.helpers import assert_identical, eventually, free_port, is_gone

pytestmark = pytest.mark.usefixtures("each_carrier")


def assert_recovers(env):
    local = sims.Counter(length=99)
    assert_identical(env.reset(seed=4)[0], local.reset(seed=4)[0])
    assert_identical(env.step(1)[:4], local.step(1)[:4])


@pytest.mark.parametrize(
    ("fault", "config", "error", "message"),
    [
        ("segfault", {}, SimulatorCrashError, "(?s)SIGSEGV.*last words.*in misbehave"),
        ("kill", {}, SimulatorCrashError, "SIGKILL"),
        ("exit", {}, SimulatorCrashError, "exited with status 7"),
        ("sleep", {"hang_timeout_s": 1}, SimulatorTimeoutError, "hung: it used no CPU"),
        ("deaf", {"step_timeout_s": 0.3}, SimulatorTimeoutError, "`step_timeout_s`"),
        ("spin", {"hang_timeout_s": 0.5, "max_call_s": 3}, SimulatorTimeoutError, "`max_call_s`"),
    ],
)
def test_a_lost_worker_raises_and_is_replaced(fault, config, error, message, puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address, **config))
    pid = env.reset(options={"fault": fault, "at": 2})[1]["pid"]
    env.step(0)
    children = env.call("leave_children")
    for _ in range(2):  # Until the next reset, the loss is all that a step can report.
        with pytest.raises(error, match=message):
            env.step(0)
    assert_recovers(env)
    assert eventually(lambda: all(map(is_gone, [pid, *children])))


@pytest.mark.parametrize("work", ["spin:3.5", "child-writes:3.5"])
def test_a_slow_step_survives_after_many_quick_ones(work, puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address, hang_timeout_s=1))
    env.reset(options={"fault": work, "at": 2000})
    assert [env.step(0) for _ in range(2000)][-1][0][1] == 2000 / 30


def test_a_timeout_of_the_users_own_wins_over_the_hang_rule(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address, hang_timeout_s=0.5, step_timeout_s=60))
    env.reset(options={"fault": "sleep:3", "at": 2})
    assert [env.step(0)[0][1] for _ in range(2)] == [1 / 30, 2 / 30]


def test_a_stopped_step_still_closes_its_simulator(puppet_server, closing, tmp_path):
    env = closing(RemoteSimEnv(puppet_server.address, step_timeout_s=0.2, init={"marker": str(tmp_path / "closed")}))
    env.reset(options={"fault": "sleep"})
    (tmp_path / "closed").unlink()
    with pytest.raises(SimulatorTimeoutError):
        env.step(0)
    assert eventually((tmp_path / "closed").exists)


def test_a_hang_in_a_packed_process_takes_only_that_process(serve, closing):
    env = closing(
        RemoteSimVectorEnv(serve("tests.sims:Puppet", "--per-process=2").address, num_envs=4, step_timeout_s=2)
    )
    env.reset(options={"fault": "sleep", "on": 2})
    with pytest.raises(SimulatorTimeoutError) as caught:
        env.step([2, 0, 0, 0])
    assert caught.value.env_ids == [0, 1]
    assert env.step([0] * 4)[0][:, 1].tolist() == [0, 0, 2 / 30, 2 / 30]


def test_a_flood_of_output_is_cut_short(serve, closing):
    server = serve("tests.sims:Puppet")
    env = closing(RemoteSimEnv(server.address))
    for _ in range(10):
        env.reset(options={"fault": "flood"})
        env.step(0)
    assert os.listdir(env.call("surroundings")["folder"]) == []
    assert eventually(lambda: "chatter" in server.log())
    assert len(server.log()) < 100_000


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_after_a_lost_server_the_next_reset_uses_another(how, serve, closing):
    first, second = serve("tests.sims:Puppet"), serve("tests.sims:Puppet", "--capacity=1")
    env = closing(RemoteSimEnv({"target": [first.address, second.address], "heartbeat_timeout_s": 2}))
    env.reset()
    first.process.send_signal(how)
    with pytest.raises(InstanceLostError, match=first.address):
        eventually(lambda: not env.step(0))
    assert_recovers(env)
    assert second.status().load.used == 1


def test_a_server_may_come_back_on_its_port_but_not_with_other_spaces(serve, closing, tmp_path):
    port = free_port()
    with serve("tests.sims:Puppet", port=port):
        env = closing(RemoteSimEnv(f"127.0.0.1:{port}", connect_timeout_s=2))
        env.reset()
    with pytest.raises(NoServerError, match=f"127.0.0.1:{port}.*refused"):
        env.reset()
    with serve("tests.sims:Puppet", port=port):
        assert_recovers(env)
    revised = "class Puppet(Original):\n    def __init__(self):\n        self.action_space = Discrete(99)"
    imports = "from gymnasium.spaces import Discrete\nfrom tests.sims import Counter as Original"
    (tmp_path / "sims.py").write_text(f"{imports}\n{revised}\n")
    serve("sims:Puppet", port=port, cwd=tmp_path)
    with pytest.raises(Exception, match=f"127.0.0.1:{port} is refused: its spaces differ"):
        env.reset()


def test_a_killed_local_server_is_restarted(closing):
    env = closing(RemoteSimEnv("local://tests.sims:Puppet"))
    env.reset()
    [process] = env._blocking.pool.servers.target._running.values()
    process.kill()
    process.wait()
    assert_recovers(env)


def test_a_silent_client_keeps_its_instance(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address, heartbeat_timeout_s=1.5, hang_timeout_s=1, max_call_s=2))
    env.reset()
    time.sleep(4)
    assert env.step(0)[0][1] == 1 / 30


def test_a_step_that_timed_out_is_never_sent_again(puppet_server, closing, tmp_path):
    steps = tmp_path / "steps"
    env = closing(RemoteSimEnv(puppet_server.address, step_timeout_s=1, on_lost="truncate", init={"log": str(steps)}))
    first, _ = env.reset(options={"fault": "sleep"})
    observation, reward, terminated, truncated, info = env.step(2)
    assert (observation.tolist(), reward, terminated, truncated) == (first.tolist(), 0, False, True)
    assert "step_timeout_s" in info["remote_sim_lost"]
    assert_recovers(env)
    assert steps.read_text().split() == ["2", "1"]  # The step that timed out, and the one of the new episode.


def test_a_seeded_run_repeats_across_replacements(closing):
    def starts():
        env = closing(RemoteSimEnv("local://tests.sims:Counter?recycle_after=1"))
        return [env.reset(seed=seed)[0][0] for seed in (0, None, None)]

    assert starts() == starts()
    assert len(set(starts())) == 3


def test_a_close_waits_for_a_slow_neighbour_in_its_process(serve, closing, monkeypatch):
    monkeypatch.setattr("bridge.pool.timeouts.CLOSE_S", 0.5)
    env = closing(RemoteSimVectorEnv(serve("tests.sims:Puppet", "--per-process=2").address, num_envs=2))
    env.reset(options={"fault": "sleep:2"})
    env.send([0], [1])
    env._blocking.pool.release(0)
    assert env.recv()[1][0, 1] == 1 / 30


def test_a_result_counts_though_its_worker_has_died_since(serve, closing):
    server = serve("tests.sims:Puppet")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=1))
    pid = env.reset()[1]["pid"][0]
    env.send([0])
    eventually(lambda: server.status().steps and psutil.Process(pid).status() == psutil.STATUS_SLEEPING)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not server.status().load.used)
    assert env.recv()[1][0, 1] == 1 / 30
    with pytest.raises(InstanceLostError) as caught:
        env.step([0])
    assert type(caught.value) is InstanceLostError


@pytest.mark.parametrize("fault", ["segfault", "exit"])
def test_a_packed_crash_names_its_culprit(fault, serve, closing):
    env = closing(RemoteSimVectorEnv(serve("tests.sims:Puppet", "--per-process=4").address, num_envs=4))
    env.reset(options={"fault": fault, "on": 2})
    pool = env._blocking.pool
    pool.step([1, 2], Rows(Rows.of(0).layout, Rows.of(2).data + Rows.of(0).data, 2))
    faults = pool.wait(2)
    pool.step([0], Rows.of(0))
    faults += pool.wait(1)
    kinds = {fault.slot: type(fault.error) for fault in faults}
    assert kinds == {0: InstanceLostError, 1: SimulatorCrashError, 2: InstanceLostError}
    assert len({fault.incident for fault in faults}) == 1


def test_a_packed_instance_is_timed_on_its_own_step_alone(serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=12", "--init=step_s=0.3")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=12, step_timeout_s=2))
    env.reset()
    assert env.step([0] * 12)[0][:, 1].tolist() == [1 / 30] * 12


def test_answers_that_waited_for_the_caller_are_not_late(serve, closing):
    server = serve("tests.sims:Camera")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=2, step_timeout_s=2, heartbeat_timeout_s=1.5))
    env.reset()
    env.send([0, 0])
    time.sleep(3)  # The frames are larger than any buffer, so they are still on their way.
    assert np.unique(env.recv(2)[1][:, ::99]).tolist() == [1]


def test_a_worker_that_froze_between_steps_counts_as_hung(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address, hang_timeout_s=1, max_call_s=60))
    env.reset()
    os.kill(env.step(0)[4]["pid"], signal.SIGSTOP)
    with pytest.raises(SimulatorTimeoutError, match="hung"):
        env.step(0)


def test_a_silent_first_step_is_only_warned_of(puppet_server, closing, caplog):
    env = closing(RemoteSimEnv(puppet_server.address, hang_timeout_s=0.3))
    env.reset(options={"fault": "sleep:3.5"})
    assert env.step(0)[0][1] == 1 / 30
    assert "No step has finished yet" in caplog.text
