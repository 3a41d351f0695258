"""Where a benchmark's servers run: beside the client, or, as root, in a network namespace or a container."""

import contextlib
import os
import subprocess
import sys
from typing import NamedTuple

from benchmarks.harness import ROOT


class Place(NamedTuple):
    host: str
    prefix: tuple = ()  # of a command that is to run there


@contextlib.contextmanager
def here():
    yield Place("127.0.0.1")


@contextlib.contextmanager
def namespace(rate=None):
    """Behind a virtual Ethernet pair, as a pod is. `rate` limits the link, as in "1gbit"."""
    name, network = f"rsim{os.getpid()}", f"10.231.{os.getpid() % 256}"
    host = f"{network}.2"
    steps = [
        f"ip link add {name} type veth peer name inner netns {name}",
        f"ip addr add {network}.1/30 dev {name}",
        f"ip link set {name} up",
        f"ip -n {name} addr add {host}/30 dev inner",
        f"ip -n {name} link set inner up",
        f"ip -n {name} link set lo up",
        *([f"tc -n {name} qdisc add dev inner root tbf rate {rate} burst 128kb latency 50ms"] if rate else []),
    ]
    subprocess.run(["ip", "netns", "add", name], check=True)
    try:
        for step in steps:
            subprocess.run(step.split(), check=True)
        yield _reachable(Place(host, ("ip", "netns", "exec", name)))
    finally:
        subprocess.run(["ip", "link", "delete", name], capture_output=True)
        subprocess.run(["ip", "netns", "delete", name], check=True)


@contextlib.contextmanager
def container():
    """On Docker's default bridge. It borrows this Python and its packages, so every contestant runs the same code."""
    from tests.deploy.images import base_image, docker

    folders = {os.path.realpath(folder) for folder in (sys.base_prefix, sys.prefix, ROOT)} - {"/usr"}
    mounts = [f"--volume={folder}:{folder}:ro" for folder in folders]
    name = docker("run", "--detach", "--rm", "--init", *mounts, base_image(), "sleep", "infinity").strip()
    try:
        host = docker("inspect", "-f", "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}", name).strip()
        yield _reachable(Place(host, ("docker", "exec", f"--workdir={ROOT}", name)))
    finally:
        docker("rm", "--force", name)


def _reachable(place):
    os.environ["no_proxy"] = f"{os.environ.get('no_proxy', '')},{place.host}"
    return place


PLACES = {"here": here, "namespace": namespace, "container": container}
