"""Installs as a user would, outside the checkout."""

import os
import shutil
import site
import subprocess
import sys

import gymnasium as gym
import pytest

from bridge import RemoteSimEnv, SimulatorCrashError
from tests import ONLINE, ROOT
from tests.support.helpers import cli, require

OUTSIDE = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}


def install(folder, *what, python=sys.executable):
    subprocess.run([python, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", *what], check=True, env=ONLINE, cwd=folder)
    return folder / "bin/remote-sim"


def borrow_packages(folder):
    """Lets a venv use the packages that it lacks, since torch takes gigabytes. The editable install is not followed."""
    [packages] = folder.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return packages


def run(*command, cwd):
    return subprocess.run(command, cwd=cwd, env=OUTSIDE, capture_output=True, text=True)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", folder, ROOT], check=True, env=ONLINE)
    return next(folder.iterdir())


def test_the_base_install_is_small_and_serves(wheel, tmp_path):
    command = install(tmp_path, wheel)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*") if file.is_file()) < 200e6
    assert run(command, "check", "local://CartPole-v1", cwd=tmp_path).returncode == 0
    refused = run(command, "train", "local://CartPole-v1", cwd=tmp_path).stderr
    assert 'pip install "remote-sim[rllib]"' in refused and "Traceback" not in refused


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_trains_from_outside_the_checkout(source, wheel, tmp_path):
    command = install(tmp_path, "--no-deps", wheel if source == "wheel" else f"git+file://{ROOT}")
    packages = borrow_packages(tmp_path)
    assert run(tmp_path / "bin/python", "-c", "import bridge; print(bridge.__file__)", cwd=tmp_path).stdout.startswith(
        str(packages)
    )
    shutil.copy(ROOT / "examples/boiler.py", tmp_path)
    (tmp_path / "small.yaml").write_text("train_batch_size_per_learner: 200\nnum_epochs: 1")
    trained = run(command, "train", "local://boiler:Boiler", "--config=small.yaml", "--stop-iterations=1", cwd=tmp_path)
    assert "checkpoint: " in trained.stdout, trained.stderr


def test_training_runs_on_the_oldest_ray(tmp_path):
    install(tmp_path, "--no-deps", "ray==2.56.0")
    borrow_packages(tmp_path)
    python = tmp_path / "bin/python"
    assert run(python, "-c", "import ray; print(ray.__version__)", cwd=tmp_path).stdout == "2.56.0\n"
    chosen = "each_algorithm_takes or (masks_are_obeyed and method) or (flags_alone and True) or (reach_the and APPO)"
    tested = run(
        python, "-m", "pytest", "-q", "tests/rllib", "-k", f"{chosen} or (each_format and 1) or quick_batch", cwd=ROOT
    )
    assert tested.returncode == 0, tested.stdout[-5000:]


def test_the_server_runs_on_the_oldest_versions(wheel, tmp_path, serve, closing):
    python = os.environ.get("OLDEST_PYTHON")
    require(python, "Python 3.8 at the path in OLDEST_PYTHON")
    command = install(tmp_path, wheel, "-r", ROOT / "tests/oldest.txt", python=python)
    shutil.copy(ROOT / "tests/sims.py", tmp_path)

    def old_server(name):
        return serve(command=[command, "serve", name, "--port=0"], cwd=tmp_path, env={"PYTHONPATH": ""}).address

    address = old_server("CartPole-v1")
    assert (cli("check", address).returncode, cli("status", address).returncode) == (0, 0)
    assert closing(RemoteSimEnv(address)).reset(seed=1)[0].tolist() == gym.make("CartPole-v1").reset(seed=1)[0].tolist()
    assert closing(RemoteSimEnv(old_server("sims:Messy"))).reset(seed=1)[0]["big"].min() == 1
    env = closing(RemoteSimEnv(old_server("sims:Puppet")))
    env.reset(options={"fault": "segfault"})
    with pytest.raises(SimulatorCrashError, match="SIGSEGV"):
        env.step(0)
