"""Builds the shipped Dockerfile, and images on top of it, with no registry."""

import functools
import subprocess
import sys

from filelock import FileLock

from tests import ONLINE, ROOT
from tests.support.helpers import require, require_programs

SERVER = "remote-sim-test"


def docker(*arguments, **options):
    return subprocess.run(
        ["docker", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@functools.lru_cache(maxsize=None)
def server_image():
    require_programs("docker", "mmdebstrap")
    require(subprocess.run(["docker", "info"], capture_output=True).returncode == 0, "a running Docker engine")
    (ROOT / "build").mkdir(exist_ok=True)
    with FileLock(ROOT / "build/images.lock"):
        subprocess.run([ROOT / "tests/deploy/build-base-image"], check=True, env={**ONLINE, "PYTHON": sys.executable})
        docker(
            "build", "-qf", "deploy/docker/Dockerfile", "--build-arg=BASE_IMAGE=remote-sim-test-base", "-t", SERVER, "."
        )
    return SERVER


@functools.lru_cache(maxsize=None)
def example_image():
    recipe = (ROOT / "examples/Dockerfile").read_text().replace("FROM remote-sim", f"FROM {server_image()}")
    docker("build", "-qf-", "-t", f"{SERVER}-boiler", "examples", input=recipe)
    return f"{SERVER}-boiler"


@functools.lru_cache(maxsize=None)
def puppet_image(command='["sims:Puppet"]', suffix="puppet"):
    docker(
        "build",
        "-qf-",
        "-t",
        f"{SERVER}-{suffix}",
        "tests",
        input=f"FROM {server_image()}\nCOPY sims.py .\nCMD {command}",
    )
    return f"{SERVER}-{suffix}"
