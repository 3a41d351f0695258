import json
import os
import socket
import subprocess
import sys

import pytest

from bridge import ConfigError, InstanceLostError, NoServerError, RemoteSimEnv, RemoteSimVectorEnv, autoconfigure
from bridge.testing import sim_server  # noqa: F401
from tests import ROOT
from tests.deploy.images import docker, example_image, puppet_image, server_image
from tests.integration.test_targets import write_certificates
from tests.support.helpers import eventually, require_programs


def containers(pid=None):
    return docker("ps", "-aq", f"--filter=label=remote-sim.owner={socket.gethostname()}:{pid or os.getpid()}").split()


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
    [details] = json.loads(docker("inspect", container))
    assert [binding["HostIp"] for binding in details["NetworkSettings"]["Ports"]["50051/tcp"]] == ["127.0.0.1"]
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
