"""The commands that remain after `remote-sim init`."""

from __future__ import annotations

import os
import shlex
from pathlib import Path

from sim_cli.scaffold.project import Image, Project


def next_steps(project: Project, out: Path, context: Path) -> str:
    """A shell script with comments, to be run from the current folder."""
    names = project.names
    trainer_image = project.image.for_trainer()
    run = names.job + names.run_suffix
    kubectl = f"kubectl -n {names.namespace}"
    k8s = out / "k8s"
    return f"""\
# Build the images, and put them where the cluster can pull them.
docker build -f {_word(out / "Dockerfile")} -t {project.image} {_word(context)}
docker build -f {_word(out / "trainer.Dockerfile")} -t {trainer_image} {_word(context)}
{_publishing(project.image)}

# Once: the namespace if it is new, a token, and the volume for runs.
{kubectl} get serviceaccount default >/dev/null 2>&1 || kubectl create -f {_word(k8s / "namespace.yaml")}
openssl rand -hex 32 | {kubectl} create secret generic {names.secret} --from-file=token=/dev/stdin
kubectl apply -k {_word(k8s / "overlays/runs")}

# Start the simulators and a run. Its settings and its stop condition are in overlays/job.
kubectl apply -k {_word(k8s)}
kubectl apply -k {_word(k8s / "overlays/job")}

# Follow the run, and fetch it.
{kubectl} logs -f --pod-running-timeout=10m job/{run}
{_word(k8s / "results")} fetch {run}
"""


def _publishing(image: Image) -> str:
    """An image that names no registry is not pushed, since it would go to a public one."""
    host, slash, _ = image.repository.partition("/")
    if slash and ("." in host or ":" in host or host == "localhost"):
        return f"docker push {image} && docker push {image.for_trainer()}"
    return f"# The name has no registry, so load them, as in: kind load docker-image {image} {image.for_trainer()}"


def _word(path: Path) -> str:
    """A path as one word of a shell command, which cannot be taken for an option."""
    text = os.path.relpath(path) if Path.cwd() in (path, *path.parents) else str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)
