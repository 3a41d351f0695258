"""Finding servers, and being let in."""

import socket

import psutil
import pytest
import trustme

from bridge import ConfigError, NoServerError, RemoteSimEnv, RemoteSimVectorEnv
from bridge.settings import Settings
from tests.integration.test_server import health
from tests.support.helpers import cli, eventually, free_port

TOKEN = "a-token-that-must-never-be-shown"


def test_instances_spread_by_free_capacity(serve, closing):
    small, large = serve("CartPole-v1", "--capacity=3"), serve("CartPole-v1", "--capacity=9")
    dead = f"127.0.0.1:{free_port()}"
    closing(RemoteSimVectorEnv(f" {small.address}, {dead},{large.address}, ", num_envs=8)).reset()
    assert [server.status().load.used for server in (small, large)] == [2, 6]


def test_dns_is_followed_as_it_changes(serve, closing, monkeypatch):
    port, known, real = free_port(), ["127.0.0.1"], socket.getaddrinfo
    servers = [serve("CartPole-v1", f"--host=127.0.0.{n}", port=port) for n in (1, 2)]
    env = closing(RemoteSimEnv(f"dns://localhost:{port}"))
    assert env.reset()[0].shape == (4,)
    env.close()
    monkeypatch.setattr("bridge.targets.dns.REFRESH_S", 0.1)
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: [r for host in known for r in real(host, *a, **k)])
    env = closing(RemoteSimEnv(f"dns://simulators.invalid:{port}"))
    env.reset()
    known[:] = ["127.0.0.2"]
    assert eventually(lambda: env.reset() and [server.status().load.used for server in servers] == [0, 1])


def test_no_server_names_the_address():
    address = f"127.0.0.1:{free_port()}"
    with pytest.raises(NoServerError, match=f"(?s){address}.*refused"):
        RemoteSimEnv(address, connect_timeout_s=0.5)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({}, "needs a `target`"),
        ({"target": "a:1", "step_timout_s": 1}, "did you mean 'step_timeout_s'"),
        ({"target": "a:1", "step_timeout_s": "5 min"}, "`step_timeout_s` must be a number of seconds"),
        ({"target": "a:1", "num_envs": 3, "max_instances": 2}, "`max_instances` allows 2"),
        ({"target": "a:1", "environment": {"LICENCE": "secret"}}, "without their values, not dict"),
        ({"target": "a:1", "crash_penalty": 10}, "write it as -10"),
        ({"target": "CartPole-v1"}, "write local://CartPole-v1"),
        ({"target": "localhost"}, "as in localhost:50051"),
        ({"target": "50051"}, "write localhost:50051"),
        ({"target": "a:1", "area": 2}, "the keys are .* go in `init`"),
        ({"target": "lokal://x"}, "did you mean 'local'"),
        ({"target": "local://x?per_proces=2"}, "did you mean 'per_process'"),
        ({"target": "local://x?per_process=0"}, "at least 1"),
        ({"target": "k8s://simulator"}, "k8s://namespace/service"),
    ],
)
def test_a_bad_config_names_its_cause(config, message):
    with pytest.raises(ConfigError, match=message):
        RemoteSimEnv(config)


def test_values_are_taken_as_people_type_them():
    typed = {"target": [" a:1 ", "b:2"], "step_timeout_s": "1e3", "num_envs": 4.0, "lockstep": "False", "init": None}
    assert Settings.parse(typed) == Settings(target="a:1,b:2", step_timeout_s=1000, num_envs=4)


def test_off_loopback_a_server_needs_access_control(serve):
    refused = cli("serve", "CartPole-v1", "--host=0.0.0.0", "--port=0")
    assert (refused.returncode, "REMOTE_SIM_TOKEN" in refused.stderr) == (1, True)
    assert health(f"127.0.0.1:{serve('CartPole-v1', '--host=0.0.0.0', '--insecure').port}")


def test_a_token_is_required_and_never_shown(serve, closing, tmp_path, monkeypatch):
    server = serve("tests.sims:Puppet", env={"REMOTE_SIM_TOKEN": TOKEN})
    assert health(server.address)
    with pytest.raises(ConfigError, match="it needs a token"):
        RemoteSimEnv(server.address)
    for wrong, message in ((TOKEN + "x", "the token is wrong"), (TOKEN + "\nx", "one line of ASCII")):
        monkeypatch.setenv("REMOTE_SIM_TOKEN", wrong)
        with pytest.raises(ConfigError, match=message) as caught:
            RemoteSimEnv(server.address)
        assert TOKEN not in str(caught.value) + cli("status", server.address).stderr
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf" + TOKEN.encode() + b"\r\n")
    env = closing(RemoteSimEnv(server.address, token_file=tmp_path / "token"))
    assert env.call("surroundings")["token"] is None
    assert TOKEN not in server.log()


def test_a_local_server_makes_its_own_token(closing):
    target = closing(RemoteSimEnv("local://CartPole-v1"))._blocking.pool.servers.target
    [(address, process)] = target._running.items()
    assert target.token not in " ".join(psutil.Process(process.pid).cmdline())
    with pytest.raises(ConfigError, match="it needs a token"):
        RemoteSimEnv(address)


def write_certificates(folder):
    authority = trustme.CA()
    issued = authority.issue_cert("simulator.test")
    files = {"tls_ca": authority.cert_pem, "tls_cert": issued.cert_chain_pems[0], "tls_key": issued.private_key_pem}
    for name, blob in files.items():
        blob.write_to_path(folder / name)
    return {**{name: str(folder / name) for name in files}, "tls_server_name": "simulator.test"}


def test_mutual_tls(serve, closing, tmp_path):
    tls, health_port = write_certificates(tmp_path), free_port()
    flags = [f"--tls-{name}={tls[f'tls_{name}']}" for name in ("ca", "cert", "key")]
    port = serve("CartPole-v1", "--host=0.0.0.0", f"--health-port={health_port}", *flags).port
    assert health(f"127.0.0.1:{health_port}")
    for target in (f"127.0.0.1:{port}", f"dns://localhost:{port}", "local://CartPole-v1"):
        assert closing(RemoteSimEnv(target, **tls)).reset()[0].shape == (4,)
    for lacking in ({}, {"tls_ca": tls["tls_ca"], "tls_server_name": "simulator.test"}):
        with pytest.raises(NoServerError):
            RemoteSimEnv(f"127.0.0.1:{port}", connect_timeout_s=0.5, **lacking)
