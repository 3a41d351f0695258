"""Steps that go straight to a worker on the same machine, and what its server must still know."""

import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys

import numpy as np
import psutil
import pytest

from benchmarks.proxy import Proxy
from bridge import (
    ConfigError,
    InstanceLostError,
    RemoteSimEnv,
    RemoteSimVectorEnv,
    SimulatorCrashError,
    SimulatorTimeoutError,
)
from sim_protocol.lanes import LaneOffer, connect_lane
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows
from tests.support.helpers import assert_identical, eventually, is_gone


def lanes(env):
    return [slot.lane for slot in env._blocking.pool.slots]


def test_steps_pass_the_server_by_and_are_still_counted(serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=2")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=3, heartbeat_timeout_s=60))
    env.reset()
    server.process.send_signal(signal.SIGSTOP)
    assert [env.step([0, 1, 2]) for _ in range(30)][-1][0][:, 1].tolist() == [1, 1, 1]
    server.process.send_signal(signal.SIGCONT)
    assert len(set(lanes(env))) == 2
    assert eventually(lambda: server.status().steps == 90)


def test_a_proxy_or_the_setting_keeps_steps_on_the_stream(puppet_server, closing, cleanup):
    proxy = cleanup.enter_context(Proxy(puppet_server.address))
    for env in (RemoteSimEnv(proxy.address), RemoteSimEnv(puppet_server.address, grpc_only=True)):
        closing(env).reset()
        assert (lanes(env), env.step(0)[0][1]) == ([None], 1 / 30)


def test_what_is_too_large_for_a_lane_takes_the_stream(closing):
    env, action = closing(RemoteSimEnv("local://tests.sims:Messy")), [bytes(range(256)) * 4000]
    env.reset()
    assert env.step(action)[0]["own"] == action
    env, result = closing(RemoteSimEnv("local://tests.sims:Puppet")), (np.ones(4), 0, 0, 0, {"a": np.arange(10**5)})
    env.reset(options={"result": pickle.dumps(result)})
    assert_identical(env.step(0), result)


def test_a_lane_that_is_full_loses_and_repeats_nothing(serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=1500", "--capacity=1500")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=1500))
    env.reset(options={"fault": "sleep:1", "on": 2})
    for index in range(1500):  # One message each, while the worker reads none.
        env.send([0 if index else 2], [index])
    assert eventually(lambda: server.status().steps == 1500)
    assert env.recv(1500)[1][:, 1].tolist() == [1 / 30] * 1500


def test_a_result_counts_though_its_worker_has_died_since(serve, closing):
    server = serve("tests.sims:Puppet")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=1))
    pid = env.reset()[1]["pid"][0]
    env.send([0])
    eventually(lambda: server.status().steps)
    os.kill(pid, signal.SIGKILL)
    eventually(lambda: not server.status().load.used)
    assert env.recv()[1][0, 1] == 1 / 30
    with pytest.raises(InstanceLostError) as caught:
        env.step([0])
    assert type(caught.value) is InstanceLostError


@pytest.mark.usefixtures("each_route")
@pytest.mark.parametrize("is_told_first", [True, False])
def test_a_packed_crash_is_not_blamed_on_an_idle_instance(is_told_first, serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=2")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=2))
    env.reset(options={"fault": "segfault"})
    pool, action = env._blocking.pool, Rows.of(0)
    pool.step([0], action)
    eventually(lambda: not server.status().load.used)
    faults = pool.wait(1) if is_told_first else []
    pool.step([1], action)
    faults += pool.wait(2 - len(faults))
    assert {fault.slot: type(fault.error) for fault in faults} == {0: SimulatorCrashError, 1: InstanceLostError}


def test_answers_that_waited_for_the_caller_are_not_late(serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=4", "--init=step_s=0.01")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=4, step_timeout_s=1))
    env.reset()
    env.send([0] * 4)
    eventually(lambda: server.status().steps == 4)
    assert env.recv(4)[1][:, 1].tolist() == [1 / 30] * 4


def test_a_worker_that_froze_between_steps_counts_as_hung(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address, hang_timeout_s=1, max_call_s=60))
    os.kill(env.reset()[1]["pid"], signal.SIGSTOP)
    with pytest.raises(SimulatorTimeoutError, match="hung"):
        env.step(0)


def test_a_slow_close_right_after_a_step_is_not_cut_short(serve, closing, tmp_path):
    server = serve("tests.sims:Puppet")
    for attempt in range(5):
        marker = tmp_path / str(attempt)
        env = closing(RemoteSimEnv(server.address))
        psutil.Process(env.reset()[1]["pid"]).nice(19)  # It then often stops as soon as it has answered.
        env.call("set_wrapper_attr", "on_close", "sleep:0.8")
        env.call("set_wrapper_attr", "marker", str(marker))
        env.step(0)
        env.close()
        assert eventually(marker.exists, 10)


def test_a_forked_child_cannot_step_its_parents_simulator(puppet_server, closing):
    env = closing(RemoteSimEnv(puppet_server.address))
    env.reset()

    def in_child():
        with pytest.raises(ConfigError, match="another process"):
            env.step(0)
        env.close()

    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert (child.exitcode, env.step(0)[0][1]) == (0, 1 / 30)


def test_a_lane_grants_no_instance(serve, closing):
    env = closing(RemoteSimEnv(serve("tests.sims:Puppet", "--capacity=1").address))
    env.reset()
    assert lanes(env)[0].send(pb.Request(opens=[pb.Open(instance=9)], closes=[1]).SerializeToString())
    assert env.step(0)[0][1] == 1 / 30


def test_replaced_workers_leave_no_socket_open(closing):
    env = closing(RemoteSimEnv("local://tests.sims:Counter?recycle_after=1"))
    pids = [env.reset()[1]["pid"] for _ in range(10)]
    assert eventually(lambda: all(map(is_gone, pids[:-1])))
    env.step(0)
    assert len(env._blocking.pool.servers.inbox._lanes) == 1
    [lane] = lanes(env)
    assert not [c for c in psutil.Process(pids[-1]).net_connections("unix") if "lane" in c.laddr][1:]
    env.close()
    assert lane.socket.fileno() == -1


def test_lanes_leave_half_of_the_descriptors_free(puppet_server):
    script = f"""
import bridge, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
env = bridge.RemoteSimVectorEnv("{puppet_server.address}", num_envs=40)
env.reset()
print(env.step([0] * 40)[0][:, 1].min() * 30, len([open("/dev/null") for _ in range(20)]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1.0 20\n"


def test_neither_side_takes_a_lane_of_another_user(monkeypatch):
    offer, stranger = LaneOffer(), os.geteuid() + 1
    monkeypatch.setattr(os, "geteuid", lambda: stranger)
    assert connect_lane(offer.key) is None
    assert offer.settle() is None


def test_a_server_cannot_name_any_other_socket():
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
        other.bind(f"\0remote-sim-lane-{os.getpid()}")
        other.listen()
        assert connect_lane(str(os.getpid())) is None
