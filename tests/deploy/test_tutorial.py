"""The tutorial's commands, as they stand on the page."""

import os
import re
import subprocess
import sys
import tempfile
from importlib import metadata

from tests import ONLINE, ROOT
from tests.deploy.control_plane import ControlPlane
from tests.deploy.images import BASE, base_image, docker

# These need a package index, a real cluster's nodes, or a trainer's pod that runs.
LEFT_OUT = ("pip install", "kind load", "results fetch")


def base_with_minigrid():
    """No index can be reached from a build, so the base brings the wheels."""
    image = f"{BASE}-minigrid"
    with tempfile.TemporaryDirectory() as folder:
        wanted = [f"{name}=={metadata.version(name)}" for name in ("minigrid", "pygame-ce")]
        download = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--python-version=3.11", "-d", folder]
        subprocess.run([*download, *wanted], check=True, env=ONLINE)
        docker("build", "-qf-", "-t", image, folder, input=f"FROM {base_image()}\nCOPY . /wheels/")
    return image


def test_the_tutorial(tmp_path, cleanup):
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)
    *on_one_machine, on_kubernetes = [block for block in blocks if not any(part in block for part in LEFT_OUT)]
    script = "".join(on_one_machine).replace(
        "docker build", f"docker build --build-arg BASE_IMAGE={base_with_minigrid()}"
    )
    work = tmp_path / "work"
    work.mkdir()
    variables = {**os.environ, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}

    def run(commands):
        done = subprocess.run(["sh", "-ec", commands], cwd=work, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout

    cleanup.callback(subprocess.run, ["docker", "rmi", "grid"], capture_output=True)
    assert run(script).count("checkpoint: ") == 2
    assert len((work / "results.csv").read_text().splitlines()) == 61
    variables.update(KUBECONFIG=ControlPlane(tmp_path, cleanup).admin, KUBECACHEDIR=str(tmp_path / "cache"))
    assert "job.batch/grid-first" in run(on_kubernetes).splitlines()[-1]
