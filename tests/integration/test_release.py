"""Simulator images outlive trainers, so this version and the release work with each other, and with what it stored."""

import subprocess
import sys
from pathlib import Path

import pytest

from bridge import RemoteSimEnv, RemoteSimVectorEnv, SimulatorCrashError
from bridge.tools.fault_file import load_fault, recorded_actions
from tests.integration.test_faults import assert_recovers
from tests.support.helpers import CLI, cli
from tests.support.released import released_tree

FAULT_FILE = Path(__file__).with_name("format-1.fault")


def test_a_released_server_serves_this_client(serve, closing):
    def released(*arguments):
        return serve(command=[*CLI, "serve", *arguments, "--port=0"], cwd=released_tree(), env={"PYTHONPATH": ""})

    server = released("tests.sims:Puppet", "--per-process=2")
    envs = closing(RemoteSimVectorEnv(server.address, num_envs=2))
    envs.reset(options={"fault": "segfault", "at": 2})
    assert envs.step([0, 1])[0][:, 1].tolist() == [1 / 30] * 2
    with pytest.raises(SimulatorCrashError, match="SIGSEGV"):
        envs.step([0, 1])
    assert_recovers(closing(RemoteSimEnv(server.address)))
    assert " relay " in cli("status", server.address).stdout
    camera = closing(RemoteSimEnv(released("tests.sims:Camera").address))
    assert (camera.reset()[0].max(), camera.step(0)[0].min()) == (0, 1)


def test_this_server_serves_a_released_client(serve):
    variables = {"REMOTE_SIM_TOKEN": "shared"}
    servers = [serve(f"tests.sims:{name}", env=variables).address for name in ("Puppet", "Camera", "Counter")]
    script = f"""
import bridge, os, pytest, sim_cli
assert "release" in bridge.__file__
env = bridge.RemoteSimEnv("{servers[0]}", hang_timeout_s=1)
for fault, error in (("segfault", bridge.SimulatorCrashError), ("sleep", bridge.SimulatorTimeoutError)):
    env.reset(options={{"fault": fault, "at": 2}})
    assert env.step(0)[0][1] == 1 / 30
    with pytest.raises(error):
        env.step(0)
camera = bridge.RemoteSimVectorEnv("{servers[1]}", num_envs=2)
assert (camera.reset()[0].max(), camera.step([0, 0])[0].min()) == (0, 1)
sim_cli.main(["check", "{servers[2]}"])
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=released_tree(), env=variables, capture_output=True)
    assert done.returncode == 0, done.stdout.decode() + done.stderr.decode()


def test_a_fault_file_of_format_1_opens_whole_and_replays():
    """The release wrote this file. Never write it again."""
    record = load_fault(str(FAULT_FILE))
    assert (record["seed"], record["options"], record["init"]) == (7, {"fault": "raise", "at": 3}, {"length": 9})
    assert [(type(action).__name__, action) for action in recorded_actions(record)] == [
        ("int64", 1), ("int64", 0), ("int", 2),
    ]  # fmt: skip
    replayed = cli("replay", FAULT_FILE, "local://tests.sims:Puppet")
    assert (replayed.returncode, "at step 3" in replayed.stderr, "diverged" in replayed.stderr) == (1, True, True)
