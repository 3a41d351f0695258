"""Builds base images, the shipped Dockerfile, and images on top of it, with no registry."""

import functools
import hashlib
import json
import site
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from tests import ONLINE, ROOT
from tests.support.helpers import require, require_programs

SERVER = "remote-sim-test"
BASE = "remote-sim-test-base"
# Torch and Ray take gigabytes, so a trainer's container gets those of the tests as a mount.
BORROWED = {site.getsitepackages()[0]: "/borrowed"}
CPU_TORCH_INDEX = "file:///torch-for-cpus"
# Keeps Ray in a container from asking cloud metadata addresses.
OFFLINE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "http_proxy": "http://127.0.0.1:9",
    "https_proxy": "http://127.0.0.1:9",
    "no_proxy": "localhost,127.0.0.1,kubernetes.default.svc",
}


def docker(*arguments, **options):
    return subprocess.run(
        ["docker", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout


@functools.lru_cache(maxsize=None)
def base_image():
    require_programs("docker", "mmdebstrap")
    require(subprocess.run(["docker", "info"], capture_output=True).returncode == 0, "a running Docker engine")
    (ROOT / "build").mkdir(exist_ok=True)
    with FileLock(ROOT / "build/images.lock"):
        subprocess.run([ROOT / "tests/deploy/build-base-image"], check=True, env={**ONLINE, "PYTHON": sys.executable})
    return BASE


@functools.lru_cache(maxsize=None)
def server_image():
    base = base_image()
    with FileLock(ROOT / "build/images.lock"):
        docker("build", "-qf", "deploy/docker/Dockerfile", f"--build-arg=BASE_IMAGE={base}", "-t", SERVER, ".")
    return SERVER


def vendor_image():
    """A base as vendors make them: not root, with a package in a venv and one in a private home."""
    recipe = f"""
        FROM {base_image()}
        RUN useradd --create-home vendor && chmod 700 /home/vendor
        USER vendor
        RUN python3 -m venv --without-pip --system-site-packages ~/env \\
         && echo 'GAIN = 2' > ~/env/lib/python3.11/site-packages/vendor_solver.py \\
         && mkdir -p ~/.local/lib/python3.11/site-packages \\
         && echo 'SEATS = 3' > ~/.local/lib/python3.11/site-packages/vendor_licence.py
        ENV PATH=/home/vendor/env/bin:$PATH
    """
    docker("build", "-qt", f"{SERVER}-vendor", "-", input=recipe)
    return f"{SERVER}-vendor"


def trainer_base_image():
    """A base in which pip finds the BORROWED packages installed, torch excepted, and wheels of what they lack."""
    require(sys.version_info[:2] == (3, 11), "Python 3.11, as in the base image")
    borrowed = {
        f"{found.name.replace('-', '_')}-{found.version}": found.read_text("METADATA")
        for found in metadata.distributions(path=list(BORROWED))
        if found.name not in ("remote-sim", "pip")
    }
    base_id = docker("images", "-q", base_image())
    digest = hashlib.sha256(f"{base_id}{sorted(borrowed)}{Path(__file__).read_text()}".encode()).hexdigest()
    image = f"{SERVER}-trainer-base:{digest[:12]}"
    if docker("images", "-q", image):
        return image
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder, "root")
        for name, text in borrowed.items():
            if name.startswith("torch-"):
                _write_empty_torch(root / "torch-for-cpus/torch")
            else:
                _write(root / f"borrowed/{name}.dist-info/METADATA", text)
        _write(root / "usr/lib/python3/dist-packages/borrowed.pth", "/borrowed\n")
        _write(root / "etc/pip.conf", "[global]\nindex-url = file:///no-index\nfind-links = /wheels\n")
        pip = [sys.executable, "-m", "pip", "-q"]
        plan = subprocess.check_output(
            [*pip, "install", "--dry-run", "--report=-", "ray[default]", "tensorboard"], env=ONLINE
        )
        lacking = ["{name}=={version}".format(**item["metadata"]) for item in json.loads(plan)["install"]]
        if lacking:
            subprocess.run([*pip, "download", "--no-deps", "-d", root / "wheels", *lacking], check=True, env=ONLINE)
        docker("build", "-qf-", "-t", image, folder, input=f"FROM {BASE}\nCOPY root /")
    return image


def _write_empty_torch(folder):
    """A package index whose torch has a CPU build's version and no code, to show where pip took torch from."""
    version = metadata.version("torch").partition("+")[0] + "+cpu"
    name = f"torch-{version}-py3-none-any.whl"
    _write(folder / "index.html", f'<!DOCTYPE html><a href="{name}">{name}</a>')
    with zipfile.ZipFile(folder / name, "w") as wheel:
        info = f"torch-{version}.dist-info"
        wheel.writestr(f"{info}/METADATA", f"Metadata-Version: 2.1\nName: torch\nVersion: {version}\n")
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr(f"{info}/RECORD", "")


def _write(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, "utf-8")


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
