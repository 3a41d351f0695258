"""The three ways for a step to travel, how one is chosen, and who gets in at the data port."""

import contextlib
import json
import multiprocessing
import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import threading

import numpy as np
import psutil
import pytest

from benchmarks import places
from benchmarks.proxy import Proxy
from bridge import ConfigError, InstanceLostError, RemoteSimEnv, RemoteSimVectorEnv
from bridge.connections import direct
from bridge.connections.data_connection import SocketConnection
from sim_protocol.transport.tickets import unix_address
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.server.data_port import MOST_WAITING
from tests.integration.test_faults import assert_recovers
from tests.integration.test_targets import write_certificates
from tests.support.helpers import CLI, assert_identical, cli, eventually, free_port, is_gone, require


def connections(env):
    return [slot.connection for slot in env._blocking.pool.slots]


def carriers(env):
    """What each instance's steps really take."""
    families = [each.framed.socket.family if isinstance(each, SocketConnection) else None for each in connections(env)]
    return [{None: "relay", socket.AF_UNIX: "unix"}.get(family, "tcp") for family in families]


@pytest.fixture
def only_tcp(monkeypatch):
    monkeypatch.setattr(direct, "_known", {})
    monkeypatch.setattr(direct, "unix_address", lambda key: None)


def lead_data_to(address, monkeypatch):
    host, port = address.rsplit(":", 1)
    monkeypatch.setattr("bridge.targets.base.Target.data_addresses", lambda *_: [(host, int(port))])


def test_each_carrier_is_really_taken_and_its_steps_are_counted(each_carrier, serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=2")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=3, heartbeat_timeout_s=60))
    env.reset()
    if each_carrier != "relay":
        server.process.send_signal(signal.SIGSTOP)
    assert [env.step([0, 1, 2]) for _ in range(30)][-1][0][:, 1].tolist() == [1, 1, 1]
    server.process.send_signal(signal.SIGCONT)
    assert carriers(env) == [each_carrier] * 3
    assert len(set(connections(env))) == (1 if each_carrier == "relay" else 2)
    assert server.status().steps == 90


def test_a_proxy_or_the_setting_forces_the_relay_and_status_shows_it(puppet_server, closing, cleanup):
    proxy = cleanup.enter_context(Proxy(puppet_server.address))
    for env in (RemoteSimEnv(proxy.address), RemoteSimEnv(puppet_server.address, grpc_only=True)):
        closing(env).reset()
        assert (carriers(env), env.step(0)[0][1]) == (["relay"], 1 / 30)
    shown = json.loads(cli("status", f"{puppet_server.address},{proxy.address}", "--json").stdout)
    assert [server["carrier"] for server in shown] == ["unix", "relay"]


def test_with_tls_there_is_no_data_port(serve, closing, tmp_path):
    tls = write_certificates(tmp_path)
    server = serve("tests.sims:Puppet", f"--tls-cert={tls['tls_cert']}", f"--tls-key={tls['tls_key']}")
    env = closing(RemoteSimEnv(server.address, tls_ca=tls["tls_ca"], tls_server_name=tls["tls_server_name"]))
    env.reset()
    listening = [c for c in psutil.Process(server.process.pid).net_connections() if c.status == "LISTEN"]
    assert (carriers(env), {c.laddr.port for c in listening}) == (["relay"], {server.port})


@pytest.mark.usefixtures("only_tcp")
def test_a_way_that_drops_packets_is_tried_once(puppet_server, closing, cleanup, monkeypatch):
    silent = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    lead_data_to(f"127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
    for _ in range(2):
        env = closing(RemoteSimVectorEnv(puppet_server.address, num_envs=2))
        env.reset()
        assert carriers(env) == ["relay"] * 2
    silent.setblocking(False)
    silent.accept()[0].close()
    with pytest.raises(BlockingIOError):
        silent.accept()
    assert direct.PROBE_S < 1


@pytest.mark.usefixtures("only_tcp")
def test_a_probe_that_answers_late_still_counts(serve, closing, cleanup, monkeypatch):
    port = free_port()
    server = serve("tests.sims:Puppet", f"--data-port={port}", "--recycle-after=1")
    proxy = cleanup.enter_context(Proxy(f"127.0.0.1:{port}", round_trip_s=1))
    lead_data_to(proxy.address, monkeypatch)
    env = closing(RemoteSimEnv(server.address))
    assert eventually(lambda: env.reset() and carriers(env) == ["tcp"])


@pytest.mark.usefixtures("only_tcp")
def test_another_servers_data_port_is_not_taken_for_the_right_one(puppet_server, serve, closing, monkeypatch):
    port = free_port()
    serve("tests.sims:Puppet", f"--data-port={port}")
    lead_data_to(f"127.0.0.1:{port}", monkeypatch)
    env = closing(RemoteSimEnv(puppet_server.address))
    assert_recovers(env)
    assert carriers(env) == ["relay"]


@pytest.mark.usefixtures("only_tcp")
def test_a_way_that_closes_costs_its_episodes_and_then_the_relay_is_used(serve, closing, monkeypatch):
    port = free_port()
    server = serve("tests.sims:Puppet", f"--data-port={port}")
    with Proxy(f"127.0.0.1:{port}") as proxy:
        lead_data_to(proxy.address, monkeypatch)
        env = closing(RemoteSimEnv(server.address, heartbeat_timeout_s=2))
        pid = env.reset()[1]["pid"]
        assert carriers(env) == ["tcp"]
    with pytest.raises(InstanceLostError, match="data connection"):
        env.step(0)
    assert_recovers(env)
    assert (carriers(env), is_gone(pid)) == (["relay"], True)


def test_a_firewall_that_drops_the_data_port_costs_one_episode(serve, closing, cleanup):
    require(os.geteuid() == 0 and shutil.which("ip"), "root and `ip`, for a network namespace")
    place = cleanup.enter_context(places.namespace())
    options = (f"--host={place.host}", "--data-port=50053", "--insecure")
    server = serve(command=[*place.prefix, *CLI, "serve", "tests.sims:Puppet", *options])
    env = closing(RemoteSimEnv(server.address, heartbeat_timeout_s=2))
    env.reset()
    assert carriers(env) == ["tcp"]
    subprocess.run([*place.prefix, "ip", "rule", "add", "sport", "50053", "blackhole"], check=True)
    with pytest.raises(InstanceLostError, match="data connection"):
        env.step(0)
    assert_recovers(env)
    assert carriers(env) == ["relay"]
    assert json.loads(cli("status", server.address, "--json").stdout)[0]["carrier"] == "relay"


def test_a_ticket_works_once_and_only_whole(serve, closing, monkeypatch):
    port, tickets, connect = free_port(), [], direct.connect
    monkeypatch.setattr(direct, "connect", lambda route, *more: tickets.append(more[0]) or connect(route, *more))
    env = closing(RemoteSimEnv(serve("tests.sims:Puppet", f"--data-port={port}").address))
    env.reset()
    route = direct.Route(direct.Carrier.TCP, "127.0.0.1", port)
    assert [connect(route, ticket, 5) for ticket in (*tickets, bytes(32))] == [None] * 3
    assert env.step(0)[0][1] == 1 / 30


@pytest.mark.usefixtures("only_tcp")
def test_junk_silence_and_a_flood_harm_no_client(serve, closing, cleanup):
    port = free_port()
    server = serve("tests.sims:Puppet", f"--data-port={port}")
    running = closing(RemoteSimEnv(server.address))
    running.reset()
    descriptors = psutil.Process(server.process.pid).num_fds()
    for number in range(600):
        stranger = cleanup.enter_context(socket.create_connection(("127.0.0.1", port)))
        with contextlib.suppress(OSError):
            stranger.send([b"", b"GET", os.urandom(5000)][number % 3])
    newcomer = closing(RemoteSimEnv(server.address))
    assert_recovers(newcomer)
    assert running.step(0)[0][1] == 1 / 30
    assert psutil.Process(server.process.pid).num_fds() < descriptors + MOST_WAITING + 20
    assert eventually(lambda: psutil.Process(server.process.pid).num_fds() < descriptors + 20)


@pytest.mark.parametrize(
    "message", [pb.Request(opens=[pb.Open(instance=9)]).SerializeToString(), b"\xff\xff\xff"], ids=["open", "junk"]
)
def test_a_data_connection_is_held_to_the_rules(message, puppet_server, closing):
    env, bystander = (closing(RemoteSimEnv(puppet_server.address)) for _ in range(2))
    env.reset()
    bystander.reset()
    connections(env)[0].send(message)
    with pytest.raises(InstanceLostError, match=r"belongs on the stream|unreadable"):
        env.step(0)
    assert bystander.step(0)[0][1] == 1 / 30


def test_a_server_cannot_name_any_other_socket():
    assert [unix_address(key) for key in ("", "../x", "a" * 31, "a" * 32 + "\n")] == [None] * 4


@pytest.mark.usefixtures("each_carrier")
def test_large_requests_and_results_arrive_whole(closing):
    env, action = closing(RemoteSimEnv("local://tests.sims:Messy")), [os.urandom(20_000_000)]
    env.reset()
    assert env.step(action)[0]["own"] == action
    env, result = closing(RemoteSimEnv("local://tests.sims:Puppet")), (np.ones(4), 0, 0, 0, {"a": np.arange(10**6)})
    env.reset(options={"result": pickle.dumps(result)})
    assert_identical(env.step(0), result)


@pytest.mark.usefixtures("each_carrier")
def test_a_full_socket_loses_and_repeats_nothing(serve, closing):
    server = serve("tests.sims:Puppet", "--per-process=1500", "--capacity=1500")
    env = closing(RemoteSimVectorEnv(server.address, num_envs=1500))
    env.reset(options={"fault": "sleep:1", "on": 2})
    for index in range(1500):  # One message each, while the worker reads none.
        env.send([0 if index else 2], [index])
    assert env.recv(1500)[1][:, 1].tolist() == [1 / 30] * 1500
    assert server.status().steps == 1500


@pytest.mark.usefixtures("only_tcp")
def test_a_large_action_may_wait_for_a_busy_worker(serve, closing):
    server = serve("tests.sims:Messy")
    env = closing(RemoteSimEnv(server.address, heartbeat_timeout_s=1.5))
    env.reset()
    worker = psutil.Process(env.call("process_id"))
    worker.suspend()
    threading.Timer(4, worker.resume).start()
    assert len(env.step([bytes(30_000_000)])[0]["own"][0]) == 30_000_000


@pytest.mark.parametrize("copy", [True, False])
def test_frames_cross_in_shared_memory_and_are_copied_unless_that_is_waived(copy, closing):
    env = closing(RemoteSimVectorEnv("local://tests.sims:Camera?recycle_after=1", num_envs=3, copy=copy))
    for _ in range(2):  # The second time, on replacements.
        env.reset()
        first = env.step([0] * 3)[0]
        assert (first.shape, np.unique(first[:, ::99]).tolist()) == ((3, 1080, 1920, 3), [1])
        third = [env.step([0] * 3) for _ in range(2)][-1][0]
        assert np.unique(third[:, ::99]).tolist() == [3]
        assert np.unique(first[:, ::99]).tolist() == [1 if copy else 3]


@pytest.mark.usefixtures("each_carrier")
def test_packed_frames_each_reach_their_own_env(closing):
    env = closing(RemoteSimVectorEnv("local://tests.sims:Camera?per_process=3", num_envs=3, init={"length": 9}))
    env.reset()
    for ids in ([1, 2], [2]):
        env.send([0] * len(ids), ids)
        env.recv(len(ids))
    frames = env.step([0] * 3)[0]
    assert [np.unique(frame[::99]).tolist() for frame in frames] == [[1], [2], [3]]


def test_a_final_frame_outlasts_its_instance(closing):
    target = "local://tests.sims:Camera?recycle_after=1"
    for length in (1, 2):  # It lies in either half of the region.
        env = closing(RemoteSimVectorEnv(target, init={"length": length}, autoreset_mode="same_step"))
        env.reset()
        observations, *_, info = [env.step([0]) for _ in range(length)][-1]
        assert (observations.max(), info["final_obs"][0].min()) == (0, length)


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


@pytest.mark.usefixtures("each_carrier")
def test_replaced_workers_leave_no_descriptor_open(serve, closing):
    server = serve("tests.sims:Camera", "--recycle-after=1")
    env = closing(RemoteSimEnv(server.address))

    def held():
        return [psutil.Process(pid).num_fds() for pid in (os.getpid(), server.process.pid)]

    env.reset()
    before = held()
    for _ in range(10):
        env.reset()
    assert eventually(lambda: all(now <= then + 1 for now, then in zip(held(), before)))


def test_data_connections_leave_half_of_the_descriptors_free(puppet_server):
    script = f"""
import bridge, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (48, 48))
env = bridge.RemoteSimVectorEnv("{puppet_server.address}", num_envs=40)
env.reset()
print(env.step([0] * 40)[0][:, 1].min() * 30, len([open("/dev/null") for _ in range(20)]))
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "1.0 20\n"
