"""`remote-sim serve`, as its operator sees it."""

import json
import os
import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from bridge import CapacityError, RemoteSimEnv, RemoteSimVectorEnv, SimulatorError
from sim_server.processes.activity import _Families
from tests import ROOT
from tests.support.helpers import channel, cli, eventually, free_port, is_gone


def health(address, service=""):
    with channel(address) as opened:
        request = health_pb2.HealthCheckRequest(service=service)
        return health_pb2_grpc.HealthStub(opened).Check(request, timeout=5).status == 1


@pytest.mark.parametrize("name", ["sims:Counter", "sims:takes_config", "sims:Counter-v0", "sims.py:Counter"])
def test_ways_to_name_a_simulator(name, serve, closing):
    server = serve(name, "--init", "length=2", cwd=ROOT / "tests")
    assert server.address.startswith("127.0.0.1:")
    assert server.address in server.log()
    for init, length in (({}, 2), ({"length": 1}, 1)):
        env = closing(RemoteSimEnv(server.address, init=init))
        env.reset()
        assert [env.step(0)[2] for _ in range(length)] == [False] * (length - 1) + [True]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["nowhere:Sim"], "ModuleNotFoundError"),
        (["CartPol-v1"], "Did you mean: `CartPole`"),
        (["tests.sims:Puppet", '--init={"on_start": "raise"}'], "in misbehave"),
        (["tests.sims:Puppet", "--init=on_start=segfault"], "SIGSEGV"),
        (["local://CartPole-v1"], "takes just CartPole-v1"),
        (["tests/sims.py"], "as in tests/sims.py:MySimulator"),
        (["os:getpid"], "has no reset"),
    ],
)
def test_a_broken_simulator_stops_the_server_at_start(arguments, cause):
    done = cli("serve", *arguments, "--port=0")
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


def test_an_occupied_port_is_an_error(puppet_server):
    done = cli("serve", "CartPole-v1", f"--port={puppet_server.port}")
    assert done.returncode == 1
    assert "the port is in use" in done.stderr


def test_health_and_reflection(puppet_server):
    assert health(puppet_server.address)
    assert cli("health", f"--port={puppet_server.port}").returncode == 0
    request = reflection_pb2.ServerReflectionRequest(file_containing_symbol="sim_protocol.v1.Simulator")
    with channel(puppet_server.address) as opened:
        [answer] = reflection_pb2_grpc.ServerReflectionStub(opened).ServerReflectionInfo(iter([request]))
    assert b"Describe" in answer.file_descriptor_response.file_descriptor_proto[0]


def test_each_worker_has_surroundings_of_its_own(puppet_server, serve, closing):
    addresses = [puppet_server.address, serve("tests.sims:Puppet").address]
    env = closing(RemoteSimVectorEnv({"target": addresses, "num_envs": 4}))
    seen = env.call("surroundings")
    assert [len({own[key] for own in seen}) for key in ("number", "folder", "random")] == [4, 4, 4]
    assert all(own["is_main_thread"] for own in seen)
    env.close()
    assert not any(Path(own["folder"]).exists() for own in seen)


def test_packing_and_capacity(serve, closing):
    server = serve("tests.sims:Counter", "--per-process=2", "--capacity=5")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=5))
    assert len(set(env.reset()[1]["pid"])) == 3
    late = closing(RemoteSimEnv(server.address, connect_timeout_s=0.5))
    with pytest.raises(CapacityError, match=r"needed 1 instances .* but 0 are free"):
        late.reset()
    env.close()
    assert eventually(lambda: server.status().load.used == 0)
    assert closing(RemoteSimEnv(server.address)).reset()[0].shape == (4,)


@pytest.mark.parametrize("packing", [1, 2])
def test_recycling_replaces_the_process(packing, serve, closing):
    server = serve("tests.sims:Puppet", "--init=on_reset=once", "--recycle-after=1", f"--per-process={packing}")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=2))
    first, second = (set(env.reset()[1]["pid"]) for _ in range(2))
    assert not first & second
    assert eventually(lambda: all(map(is_gone, first)))


@pytest.mark.usefixtures("each_carrier")
def test_sigterm_lets_episodes_finish_and_starts_no_more(serve, closing):
    old, new = serve("tests.sims:Counter", "--init=length=3"), serve("tests.sims:Counter", "--capacity=1")
    env = closing(RemoteSimEnv({"target": [old.address, new.address]}))
    idle = closing(RemoteSimEnv(old.address))
    idle.call("fixed_length")
    pid = env.reset()[1]["pid"]
    assert old.status().load.used == 2
    old.process.terminate()
    assert eventually(lambda: not health(old.address))
    assert health(old.address, "liveness")
    assert [env.step(0)[2] for _ in range(3)] == [False, False, True]
    assert old.process.wait(20) == 0
    assert env.reset()[1]["pid"] != pid


def test_the_grace_period_ends_and_simulators_are_closed(serve, closing, tmp_path):
    server = serve("tests.sims:Puppet", "--grace=0.5")
    env = closing(RemoteSimEnv(server.address, init={"marker": str(tmp_path / "closed")}))
    env.reset()
    (tmp_path / "closed").unlink()
    server.process.terminate()
    assert server.process.wait(20) == 0
    assert (tmp_path / "closed").exists()


def test_a_killed_server_leaves_no_process_or_folder(serve, closing):
    server = serve("tests.sims:Puppet")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=2))
    env.reset(options={"fault": "deaf", "on": 2})
    env.call("leave_children")
    folder, family = Path(env.call("surroundings")[0]["folder"]), server.family()
    env.send([2, 0])
    env.recv()
    server.process.kill()
    assert eventually(lambda: all(is_gone(process.pid) for process in family))
    assert not folder.exists()


def test_a_local_server_ends_with_its_killed_owner_even_if_it_forked():
    script = """
import bridge, os, time
env = bridge.RemoteSimEnv("local://tests.sims:Puppet")
env.reset()
if child := os.fork():
    print(child, flush=True)
time.sleep(100)
"""
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as owner:
        fork = int(owner.stdout.readline())
        try:
            family = [p.pid for p in psutil.Process(owner.pid).children(recursive=True) if p.pid != fork]
            owner.kill()
            assert len(family) >= 3
            assert eventually(lambda: all(map(is_gone, family)))
        finally:
            os.kill(fork, signal.SIGKILL)


@pytest.mark.usefixtures("each_carrier")
def test_status_metrics_and_logs_name_what_happened(serve, closing):
    port = free_port()
    server = serve("tests.sims:Puppet", "--init=step_s=0.01", f"--metrics-port={port}")
    env = closing(RemoteSimEnv(server.address))
    env.reset(options={"fault": "raise", "at": 6})
    with pytest.raises(SimulatorError):
        for _ in range(6):
            env.step(0)
    [seen] = json.loads(cli("status", server.address, "--json").stdout)
    assert (seen["instances"], seen["steps"], seen["faults"], seen["recent_faults"][0]["cause"]) == (1, 5, 1, "raised")
    assert seen["step_ms"]["p50"] >= 10
    assert "ZeroDivisionError: the solver diverged" in cli("status", server.address).stdout
    assert f"instance {env.call('surroundings')['number']}: Traceback" in server.log()
    metrics = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert "remote_sim_steps_total 5.0" in metrics
    assert 'remote_sim_faults_total{cause="raised"} 1.0' in metrics
    partly = cli("status", f"{server.address},127.0.0.1:{free_port()}")
    assert (partly.returncode, "1/64" in partly.stdout, "refused" in partly.stdout) == (1, True, True)


def test_status_can_watch(puppet_server):
    command = [sys.executable, "-m", "sim_cli", "status", puppet_server.address, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        refreshes = [json.loads(watcher.stdout.readline()) for _ in range(2)]
        time.sleep(0.1)
        watcher.send_signal(signal.SIGINT)
    assert ([servers[0]["capacity"] for servers in refreshes], watcher.returncode) == ([64, 64], 0)


def test_many_slow_workers_share_one_scan_of_all_processes(monkeypatch):
    scans, list_pids = [], psutil.pids
    monkeypatch.setattr(psutil, "pids", lambda: scans.append(1) or list_pids() * 20)
    families = _Families()
    with ThreadPoolExecutor(30) as threads:
        list(threads.map(lambda _: families.family_of(os.getpid()), range(30)))
    assert len(scans) == 1
