"""Faults of the stream, a constructor or `close()`, in which no step travels, so one carrier is enough."""

import subprocess
import sys

import pytest

from benchmarks.proxy import Proxy
from bridge import InstanceLostError, RemoteSimEnv, SimulatorStartError
from tests.integration.test_faults import assert_recovers
from tests.support.helpers import eventually, is_gone


def test_a_silent_network_is_noticed_by_both_sides(serve, closing, cleanup):
    server = serve("tests.sims:Puppet", "--insecure")
    proxy = cleanup.enter_context(Proxy(server.address, round_trip_s=0.05))
    env = closing(RemoteSimEnv(proxy.address, heartbeat_timeout_s=2))
    assert_recovers(env)
    proxy.is_dropping = True
    with pytest.raises(InstanceLostError, match="no heartbeat"):
        env.step(0)
    assert eventually(lambda: server.status().load.used == 0, 30)
    proxy.is_dropping = False
    assert_recovers(env)


def test_a_hung_close_frees_its_capacity(serve, closing):
    server = serve("tests.sims:Puppet")
    env = closing(RemoteSimEnv(server.address))
    pid = env.reset()[1]["pid"]
    env.call("set_wrapper_attr", "on_close", "deaf")
    env.close()
    assert eventually(lambda: is_gone(pid) and server.status().load.used == 0)


def test_a_hung_constructor_is_stopped(serve):
    server = serve("tests.sims:Puppet")
    for key in ("start_timeout_s", "max_call_s"):
        with pytest.raises(SimulatorStartError, match="did not start within 1 s"):
            RemoteSimEnv(server.address, init={"on_start": "sleep"}, **{key: 1})
    assert eventually(lambda: server.status().load.used == 0)


def test_a_killed_client_frees_its_capacity(serve):
    server = serve("tests.sims:Puppet")
    script = (
        f"import bridge; e = bridge.RemoteSimVectorEnv('{server.address}', num_envs=3); e.reset(); print(); input()"
    )
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as client:
        client.stdout.readline()
        assert server.status().load.used == 3
        client.kill()
    assert eventually(lambda: server.status().load.used == 0, 30)
