import json
import os
import socket
import subprocess
import sys

import pytest

from bridge import ConfigError, InstanceLostError, NoServerError, RemoteSimEnv, RemoteSimVectorEnv, autoconfigure
from bridge.settings import Settings
from bridge.survey import survey_target
from bridge.targets.docker_container import ServerContainer
from bridge.testing import sim_server  # noqa: F401
from tests import ROOT
from tests.deploy.images import SERVER, docker, example_image, puppet_image, server_image
from tests.integration.test_targets import write_certificates
from tests.support.helpers import CLI, eventually, require, require_programs


def containers(pid=None):
    return docker("ps", "-aq", f"--filter=label=remote-sim.owner={socket.gethostname()}:{pid or os.getpid()}").split()


def routes(env):
    return [server._route for server in env._blocking.pool.servers.connections.values()]


def test_ppo_trains_on_containers_of_the_example(ray_cluster):
    from tests.rllib.common import base_config

    config = base_config(f"docker://{example_image()}?containers=2&capacity=2").env_runners(num_env_runners=1)
    algorithm = autoconfigure(config).build_algo()
    try:
        results = [algorithm.train()["env_runners"] for _ in range(3)]
        [pid] = algorithm.env_runner_group.foreach_env_runner(lambda _: os.getpid(), local_env_runner=False)
        assert len(containers(pid)) == 2
    finally:
        algorithm.stop()
    assert [(result["num_env_steps_sampled"], result["remote_sim"]["faults"]) for result in results] == [(200, 0)] * 3
    assert eventually(lambda: not containers(pid) and not containers())


def test_a_container_is_private_healthy_and_gets_what_is_named(closing, monkeypatch, tmp_path):
    monkeypatch.setenv("LICENCE", "seat-7")
    monkeypatch.setenv("UNRELATED", "private")
    (tmp_path / "models").mkdir(0o755)
    (tmp_path / "models/plant").write_text("model")
    config = {"environment": ["LICENCE"], "mounts": [f"{tmp_path}/models:/models:ro"], **write_certificates(tmp_path)}
    env = closing(RemoteSimEnv(f"docker://{puppet_image()}", **config))
    env.reset()
    [container] = containers()
    seen = docker("exec", container, "sh", "-c", "id -u; echo $LICENCE$UNRELATED; cat /models/plant; remote-sim health")
    assert seen.split() == ["10001", "seat-7", "model"]
    assert "PRIVATE KEY" not in docker("inspect", container) + in_container("cat /run/remote-sim/* /proc/1/environ")
    [details] = json.loads(docker("inspect", container))
    for port in ("50051/tcp", "50053/tcp"):
        assert [binding["HostIp"] for binding in details["NetworkSettings"]["Ports"][port]] == ["127.0.0.1"]
    assert details["Config"]["Healthcheck"]["Test"] == ["CMD", "remote-sim", "health"]

    docker("kill", container)
    with pytest.raises(InstanceLostError):
        env.step(0)
    assert env.reset()[0].shape == (4,)
    env.close()
    assert containers() == []


def test_containers_go_with_their_killed_owner():
    script = (
        f"import bridge; e = bridge.RemoteSimEnv('docker://{server_image()}?containers=2'); e.reset(); print(); input()"
    )
    with subprocess.Popen([sys.executable, "-uc", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        owner.stdout.readline()
        assert len(containers(owner.pid)) == 2
        owner.kill()
    assert eventually(lambda: not containers(owner.pid))


def test_errors_say_what_is_wrong(monkeypatch, tmp_path):
    broken = puppet_image('["sims:Puppet", "--no-such-option"]', "broken")
    with pytest.raises(NoServerError, match=r"(?s)exited at start.*No such option"):
        RemoteSimEnv(f"docker://{broken}")
    with pytest.raises(NoServerError, match="image no-such-image:1 is not here"):
        RemoteSimEnv("docker://no-such-image:1")
    with pytest.raises(ConfigError, match="NO_SUCH_LICENCE, which is not set"):
        RemoteSimEnv(f"docker://{broken}", environment="NO_SUCH_LICENCE")
    assert containers() == []
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/none.sock")
    with pytest.raises(NoServerError, match="Docker engine cannot be reached"):
        RemoteSimEnv(f"docker://{broken}")


def test_the_fixture_for_users(sim_server, closing):  # noqa: F811
    assert closing(RemoteSimEnv(sim_server(f"docker://{example_image()}"))).reset()[0].shape == (2,)


def test_the_compose_files_simulators_serve(cleanup, closing, monkeypatch):
    monkeypatch.setattr("bridge.connections.direct.PROBE_S", 60)
    require_programs("docker-compose")
    monkeypatch.setenv("REMOTE_SIM_TOKEN", "for-this-test")
    variables = {**os.environ, "SIMULATOR_IMAGE": server_image()}

    def compose(*arguments):
        command = ["docker-compose", "-f", ROOT / "deploy/docker/compose.yaml", "-p", f"test{os.getpid()}", *arguments]
        return subprocess.run(command, env=variables, check=True, stdout=subprocess.PIPE, text=True).stdout

    cleanup.callback(compose, "down", "--volumes")
    compose("up", "-d", "--no-build", "simulator")
    addresses = docker(
        "inspect", "-f", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}:50051", *compose("ps", "-q").split()
    )
    env = closing(RemoteSimVectorEnv({"target": addresses.split(), "num_envs": 12, "connect_timeout_s": 60}))
    assert env.reset()[0].shape == (12, 4)
    assert [(route.carrier, route.port) for route in routes(env)] == [("tcp", 50053)] * 3


def in_container(script):
    [container] = containers()
    return docker("exec", container, "sh", "-ec", script)


@pytest.mark.parametrize("is_own_address_reachable", [True, False])
def test_steps_take_the_data_port(is_own_address_reachable, closing, monkeypatch):
    monkeypatch.setattr("bridge.connections.direct.PROBE_S", 60)
    monkeypatch.setattr("bridge.connections.direct._BETTER_ROUTE_S", 30)
    if not is_own_address_reachable:  # As on Docker Desktop.
        monkeypatch.setattr(ServerContainer, "own_hosts", lambda _: [])
    env = closing(RemoteSimEnv(f"docker://{server_image()}"))
    env.reset()
    assert env.step(0)[1] == 1
    [route] = routes(env)
    assert route.carrier == "tcp"
    assert (route.host != "127.0.0.1", route.port == 50053) == (is_own_address_reachable,) * 2


def test_the_options_limit_the_container(closing):
    closing(RemoteSimEnv(f"docker://{server_image()}?memory=600m&cpus=0.9&shm-size=1Gi&user=1234:1235"))
    [details] = json.loads(docker("inspect", *containers()))
    limits = [details["HostConfig"][key] for key in ("Memory", "NanoCpus", "ShmSize")]
    assert limits == [600 << 20, 900_000_000, 1 << 30]
    assert in_container("touch here ~/home; id -u; id -g").split() == ["1234", "1235"]


@pytest.mark.parametrize("option", ["memory=512", "memory=lots", "cpus=0", "gpus=-1", "shm_size=0g", "user=a b"])
def test_a_bad_option_is_named(option):
    with pytest.raises(ConfigError, match=f"`{option.partition('=')[0]}` must be"):
        RemoteSimEnv(f"docker://any?{option}")


def test_a_gpu_that_is_not_there_is_the_engines_refusal():
    with pytest.raises(NoServerError, match=r"(?si)engine cannot start.*nvidia"):
        RemoteSimEnv(f"docker://{server_image()}?gpus=device=no-such-gpu")
    assert containers() == []


def test_shared_memory_and_a_writable_mount_work_without_options(closing, tmp_path):
    owner = os.getuid() or 4321
    os.chown(tmp_path, owner, -1)
    tmp_path.chmod(0o700)
    closing(RemoteSimEnv(f"docker://{server_image()}", mounts=[f"{tmp_path}:/out"]))
    in_container("head -c 100M /dev/zero > /dev/shm/frames; touch /out/result here ~/home")
    assert (tmp_path / "result").stat().st_uid == owner


@pytest.mark.parametrize(("options", "capacity"), [("", 2), ("?capacity=3", 3)])
def test_the_images_capacity_is_kept(options, capacity):
    docker("build", "-qt", f"{SERVER}-seats", "-", input=f"FROM {server_image()}\nENV REMOTE_SIM_CAPACITY=2")
    survey = survey_target(Settings(target=f"docker://{SERVER}-seats{options}"), probe=False)
    assert survey.description.load.capacity == capacity


def test_ports_out_of_reach_are_not_blamed_on_the_image():
    """A network of its own, with the engine's socket, is what a dev container has."""
    require(subprocess.run(["unshare", "--net", "true"]).returncode == 0, "the right to make a network namespace")
    # It would wait for ten minutes if it did not notice.
    done = subprocess.run(
        ["unshare", "--net", *CLI, "check", f"docker://{server_image()}"], capture_output=True, text=True, timeout=120
    )
    assert "the Docker engine's ports are out of reach" in done.stdout + done.stderr


def test_a_server_on_another_port_or_certificate_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("bridge.targets.docker._REACH_S", 0)
    with pytest.raises(NoServerError, match=r"listens on 0.0.0.0:7000, not on 0.0.0.0:50051"):
        RemoteSimEnv("docker://" + puppet_image('["sims:Puppet", "--port=7000"]', "moved"))
    with pytest.raises(NoServerError, match="TLS handshake fails"):
        RemoteSimEnv(f"docker://{server_image()}", **{**write_certificates(tmp_path), "tls_server_name": "other.test"})
