"""Fills in the templates. Values that stand in them unquoted have been checked by `remote-sim init`."""

from __future__ import annotations

import json
import math
import posixpath
import string
from pathlib import Path

from sim_cli.scaffold.project import Build, Label, Project

TEMPLATES = Path(__file__).parent / "templates"
TRAINER_EXTRAS = "rllib,k8s,kuberay"
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
_MIB = 1 << 20
_DEFAULT_MEMORY_LIMIT = 2048 * _MIB
_DEFAULT_MEMORY_REQUEST = 512 * _MIB
_INSTANCES_PER_CPU = 2
_COMPOSE_CAPACITY = 4


class _Template(string.Template):
    delimiter = "@"  # Shells, Docker, Kubernetes and Grafana all use the dollar sign.


def server_dockerfile(project: Project) -> str:
    """The Dockerfile of the simulator's image."""
    parts = [
        _install(project, project.build.base_image, extras=""),
        _own_files(project.build),
        _fill("docker/server.txt", server_arguments=_quoted([project.simulator])),
    ]
    return "\n".join(filter(None, parts))


def trainer_dockerfile(project: Project) -> str:
    """The Dockerfile of the trainer's image, which holds nothing of the simulator."""
    return _install(project, project.build.trainer_base_image, TRAINER_EXTRAS) + "\n" + _fill("docker/trainer.txt")


def compose_file(project: Project) -> str:
    """The Compose file."""
    resources = project.resources
    limits = {"cpus": resources.cpus and f"{resources.cpus:g}", "memory": resources.memory_bytes}
    given = {key: str(value) for key, value in limits.items() if value}
    return _fill(
        "docker/compose.yaml",
        **_common_values(project),
        image=project.image,
        context=_quoted(project.build.context),
        dockerfile=_quoted(project.build.dockerfile),
        trainer_dockerfile=_quoted(project.build.trainer_dockerfile),
        compose_capacity=resources.capacity or _COMPOSE_CAPACITY,
        memory_bytes=resources.memory_bytes or _DEFAULT_MEMORY_LIMIT,
        compose_resources=_compose_resources(given, resources.gpus),
        compose_trainer_resources=_compose_resources({}, resources.trainer_gpus),
    )


def manifests(project: Project) -> dict[str, str]:
    """The files of the `k8s` folder, by their paths."""
    names = project.names
    resources = project.resources
    cpus = resources.cpus or 1
    values = {
        **_common_values(project),
        "top_resources": f"[{', '.join(project.kustomized)}]",
        "image_name": project.image.repository,
        "image_tag": project.image.tag,
        "simulator_label": _label(names.simulator_label),
        "simulator_selector": "=".join(names.simulator_label),
        "trainer_label": _label(names.trainer_label),
        "capacity": resources.capacity or math.ceil(_INSTANCES_PER_CPU * cpus),
        "cpus": f"{cpus:g}",
        "memory": _mebibytes(resources.memory_bytes or _DEFAULT_MEMORY_LIMIT),
        "memory_request": _mebibytes(resources.memory_bytes or _DEFAULT_MEMORY_REQUEST),
        "gpu_limit": _gpu_limit(resources.gpus),
        "trainer_gpu_limit": _gpu_limit(resources.trainer_gpus),
        "gpu_settings": _gpu_settings(resources.trainer_gpus),
    }
    paths = sorted(file.relative_to(TEMPLATES).as_posix() for file in TEMPLATES.glob("k8s/**/*") if file.is_file())
    files = {path: _fill(path, **values) for path in paths}
    files["k8s/overlays/rayjob/settings.yaml"] = files["k8s/overlays/job/settings.yaml"]
    return files


def _fill(template: str, **values: object) -> str:
    return _Template((TEMPLATES / template).read_text("utf-8")).substitute(values)


def _common_values(project: Project) -> dict[str, object]:
    return {**vars(project.names), "trainer_image": project.image.for_trainer(), "stop": project.stop}


def _install(project: Project, base_image: str, extras: str) -> str:
    package = project.build.package
    inside = posixpath.normpath(f"/opt/remote-sim-source/{posixpath.basename(package)}")
    return _fill(
        "docker/install.txt",
        base_image=base_image,
        extras=extras,
        torch_index="" if project.resources.trainer_gpus else CPU_TORCH_INDEX,
        package_copy=_quoted([package, inside]),
        package=inside,
    )


def _own_files(build: Build) -> str:
    """The lines that install the simulator's requirements, and copy its files."""
    lines = []
    if build.requirements:
        lines.append(_copy(build.requirements, "/opt/remote-sim/requirements.txt"))
        lines.append("RUN pip install --no-cache-dir -r /opt/remote-sim/requirements.txt")
    if build.sources:
        lines.append("# Add a line for each other file or folder that the simulator reads.")
        lines += [_copy(source, f"/sim/{source}") for source in build.sources]
        lines.append("# With a writable mount, docker:// runs the simulator as another user of this group.")
        lines.append("RUN find /sim ! -type l ! -perm -g+rw -exec chmod g=u {} +")
    return "".join(f"{line}\n" for line in lines)


def _copy(source: str, destination: str) -> str:
    return f"COPY --chown=10001:10001 {_quoted([source, destination])}"


def _quoted(value: object) -> str:
    """JSON, which both YAML and Dockerfiles read as plain text."""
    return json.dumps(value, ensure_ascii=False)


def _label(label: Label) -> str:
    return f'{label.key}: "{label.value}"'


def _mebibytes(size: int) -> str:
    return f"{math.ceil(size / _MIB)}Mi"


def _gpu_limit(gpus: int) -> str:
    return f", nvidia.com/gpu: {gpus}" if gpus else ""


def _gpu_settings(gpus: int) -> str:
    if not gpus:
        return ""
    learners = f"\nnum_learners: {gpus}" if gpus > 1 else ""
    return f"{learners}\nnum_gpus_per_learner: 1"


def _compose_resources(limits: dict[str, str], gpus: int) -> str:
    resources: dict[str, object] = {"limits": limits} if limits else {}
    if gpus:
        resources["reservations"] = {"devices": [{"driver": "nvidia", "count": gpus, "capabilities": ["gpu"]}]}
    return _quoted(resources)
