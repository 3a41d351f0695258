"""Every example, and every Python block in the docs, runs."""

import re
import subprocess
import sys

import numpy as np
import pytest

from bridge import ConfigError, RemoteSimEnv
from tests import ROOT
from tests.rllib.common import base_config
from tests.support.helpers import cli, require_programs

EXAMPLES = ROOT / "examples"
BLOCKS = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
    for number, block in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
]


@pytest.fixture
def passes_and_trains(build):
    def verify(address):
        checked = cli("check", address, "--steps=10")
        assert (checked.returncode, "skip" in checked.stdout) == (0, False), checked.stdout
        result = build(base_config(address).env_runners(num_env_runners=0)).train()["env_runners"]
        assert (result["num_env_steps_sampled"], result["remote_sim"]["faults"]) == (200, 0)

    return verify


def test_the_cpp_server(serve, passes_and_trains, monkeypatch, closing):
    require_programs("g++", "protoc", "grpc_cpp_plugin")
    subprocess.run(["make", "-sC", EXAMPLES / "cpp"], check=True)
    assert len((EXAMPLES / "cpp/server.cc").read_text().splitlines()) < 300
    monkeypatch.setenv("REMOTE_SIM_TOKEN", "right")
    address = serve(command=[EXAMPLES / "cpp/build/server", "127.0.0.1:0"]).address
    passes_and_trains(address)
    env = closing(RemoteSimEnv(address))
    env.reset()
    assert env.step([1])[0][1] == pytest.approx(0.05)  # A list of ints became the float32 that it takes.
    monkeypatch.setenv("REMOTE_SIM_TOKEN", "wrong")
    env.close()
    with pytest.raises(ConfigError, match="token"):
        RemoteSimEnv(address)


def test_the_fmu(serve, passes_and_trains, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "pythonfmu", "build", "-f", EXAMPLES / "fmu/tank_model.py"], cwd=tmp_path, check=True
    )
    passes_and_trains(serve("tank:TankEnv", f"--init=fmu={tmp_path / 'Tank.fmu'}", cwd=EXAMPLES / "fmu").address)


@pytest.mark.parametrize(("folder", "name"), [("solver", "rod:RodEnv"), ("", "nim:Nim"), ("", "boiler:Boiler")])
def test_python_simulators(folder, name, serve, passes_and_trains):
    passes_and_trains(serve(name, cwd=EXAMPLES / folder).address)


def test_the_curriculum():
    done = subprocess.run([sys.executable, "curriculum.py"], cwd=EXAMPLES, capture_output=True, text=True)
    assert re.findall(r"setpoint (\d+)\.0: return -\d", done.stdout) == ["40", "60", "80"], done.stderr


def test_ppo_starts_from_a_cloned_controller(tmp_path):
    done = subprocess.run(
        [sys.executable, "clone_controller.py", tmp_path], cwd=EXAMPLES, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    returns = np.loadtxt(tmp_path / "results.csv", delimiter=",", skiprows=1, usecols=3)
    ppo, controller, random = returns.reshape(3, -1).mean(axis=1)
    assert ppo - random > 0.75 * (controller - random)


@pytest.mark.parametrize("block", BLOCKS)
def test_a_block_of_the_docs(block, ray_cluster, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    if "def test_" in block:
        (tmp_path / "test_block.py").write_text(block)
        subprocess.run([sys.executable, "-m", "pytest", "-q", tmp_path], cwd=EXAMPLES, check=True)
    else:
        exec(compile(block, "docs", "exec"), {"__name__": "docs"})
