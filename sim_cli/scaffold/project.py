"""What the written files are made from."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple


class Label(NamedTuple):
    """A Kubernetes label."""

    key: str
    value: str


@dataclass(frozen=True)
class Names:
    """The names and labels of one simulator's objects."""

    name: str
    namespace: str
    trainer: str
    job: str
    run_suffix: str
    secret: str
    volume: str
    simulator_label: Label
    trainer_label: Label

    @classmethod
    def of(cls, name: str, namespace: str) -> Names:
        """Names that no other simulator in the namespace has, and labels that no other software uses."""
        return cls(
            name=name,
            namespace=namespace,
            trainer=f"{name}-trainer",
            job=name,
            run_suffix="-first",
            secret=f"{name}-token",
            volume=f"{name}-runs",
            simulator_label=Label("remote-sim/simulator", name),
            trainer_label=Label("remote-sim/trainer-of", name),
        )


class Image(NamedTuple):
    """A container image's repository and tag."""

    repository: str
    tag: str

    def __str__(self) -> str:
        return f"{self.repository}:{self.tag}"

    def for_trainer(self) -> Image:
        """The trainer's image, which stands beside the simulator's."""
        return Image(f"{self.repository}-trainer", self.tag)


@dataclass(frozen=True)
class Resources:
    """What one simulator's pod or container gets, and the trainer's GPUs. None leaves the default."""

    cpus: float | None = None
    memory_bytes: int | None = None
    gpus: int = 0
    capacity: int | None = None
    trainer_gpus: int = 0


@dataclass(frozen=True)
class Build:
    """How the images are built. `context` is relative to the Compose file, and other paths to the context."""

    context: str
    dockerfile: str
    trainer_dockerfile: str
    base_image: str
    trainer_base_image: str
    # A wheel of remote-sim, or its checkout.
    package: str
    requirements: str | None = None
    sources: tuple[str, ...] = ()


@dataclass(frozen=True)
class Project:
    """One simulator, and all that is needed to train on it in containers."""

    simulator: str
    names: Names
    image: Image
    build: Build
    resources: Resources = Resources()
    stop: str = "--stop-seconds=3600"
    # What `kubectl apply -k k8s` makes, and so what `kubectl delete -k k8s` deletes.
    kustomized: tuple[str, ...] = ("base",)
