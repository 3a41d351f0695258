"""`remote-sim init`."""

from __future__ import annotations

import re
import sys
from pathlib import Path

import click

from sim_cli.scaffold import render
from sim_cli.scaffold.context import Context
from sim_cli.scaffold.next_steps import next_steps
from sim_cli.scaffold.project import Build, Image, Names, Project, Resources
from sim_cli.scaffold.sources import find_sources
from sim_cli.scaffold.wheel import pack_wheel
from sim_cli.scaffold.writing import write_new_files
from sim_protocol.errors import ConfigError
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.sizes import SIZE_EXAMPLE, size_in_bytes

# KubeRay allows 47 characters for a name with its run's suffix.
_NAME = r"[a-z]([-a-z0-9]{0,30}[a-z0-9])?"
_NAMESPACE = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_PATH_PART = r"[a-z0-9]+([._-]{1,2}[a-z0-9]+)*"
_IMAGE = rf"(?P<repository>([a-zA-Z0-9][-.a-zA-Z0-9]*(:\d+)?/)?{_PATH_PART}(/{_PATH_PART})*)(:(?P<tag>\w[-.\w]*))?"
_BASE_IMAGE = rf"{_IMAGE}(@sha256:[0-9a-f]{{64}})?"
_OLDEST_PYTHON_FOR_RAY = (3, 10)
_LEAST_MEMORY = 128 << 20


def _checked(text: str, pattern: str, option: str, expected: str) -> re.Match[str]:
    if not (found := re.fullmatch(pattern, text.strip(), re.ASCII)):
        raise click.BadParameter(f"{text!r} is not {expected}", param_hint=option)
    return found


def _cpus(text: str) -> float:
    try:
        cpus = float(text[:-1]) / 1000 if text.endswith("m") else float(text)
    except ValueError:
        cpus = 0
    if not 0.01 <= cpus <= 10_000:
        raise click.BadParameter(f"{text!r} is not a number of CPUs, such as 2, 0.5 or 500m")
    return round(cpus, 3)


def _memory(text: str) -> int:
    try:
        size = size_in_bytes(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None
    if size < _LEAST_MEMORY:
        raise click.BadParameter(f"{text} is less than the 128Mi that a server needs")
    return size


@click.command()
@click.argument("simulator")
@click.option("--name", help="Of the Service, and the start of every other name.  [default: from SIMULATOR]")
@click.option("--image", help="The simulator's image, to be built. The trainer's adds -trainer.  [default: NAME]")
@click.option("--namespace", default="rl", help="Where in Kubernetes it all runs.")
@click.option("--out", type=click.Path(file_okay=False), help="The folder to write to.  [default: deploy/NAME]")
@click.option("--requirements", type=click.Path(exists=True, dir_okay=False), help="The simulator's pip requirements.")
@click.option("--include", multiple=True, type=click.Path(exists=True), help="A file or folder that it reads.")
@click.option("--base-image", help="What its image is built on.  [default: the slim image of this Python]")
@click.option("--cpus", type=_cpus, metavar="NUMBER", help="For each pod.  [default: 1]")
@click.option("--memory", type=_memory, metavar="SIZE", help=f"For each pod: {SIZE_EXAMPLE}.  [default: up to 2Gi]")
@click.option("--gpus", default=0, type=click.IntRange(0), help="For each pod.")
@click.option("--capacity", type=click.IntRange(1, MAX_INSTANCES), help="Instances in a pod.  [default: 2 for a CPU]")
@click.option("--trainer-gpus", default=0, type=click.IntRange(0), help="With 0, the trainer gets torch for CPUs.")
def init(
    simulator: str,
    name: str | None,
    image: str | None,
    namespace: str,
    out: str | None,
    requirements: str | None,
    include: tuple[str, ...],
    base_image: str | None,
    cpus: float | None,
    memory: int | None,
    gpus: int,
    capacity: int | None,
    trainer_gpus: int,
) -> None:
    """Write Dockerfiles, a Compose file and Kubernetes manifests for SIMULATOR, and print the next steps.

    SIMULATOR is named as for `serve`, from the current folder. No file is overwritten.
    """
    simulator = _simulator_name(simulator)
    names = _names(simulator, name, namespace)
    tagged = _checked(image or names.name, _IMAGE, "--image", "an image's name, such as team/boiler:1")
    if base_image:
        base_image = _checked(base_image, _BASE_IMAGE, "--base-image", "an image's name")[0]
    sources = find_sources(simulator, Path.cwd())
    if not (sources or requirements or base_image):
        _refuse_missing_module(simulator)
    folder = Path(out or f"deploy/{names.name}").expanduser().resolve()
    context = Context(folder)
    wheel_name, wheel = pack_wheel()
    build = Build(
        context=context.seen_from_out(),
        dockerfile=context.written("Dockerfile"),
        trainer_dockerfile=context.written("trainer.Dockerfile"),
        base_image=base_image or _python_image(sys.version_info[:2]),
        trainer_base_image=_python_image(max(sys.version_info[:2], _OLDEST_PYTHON_FOR_RAY)),
        package=context.written(wheel_name),
        requirements=context.add_requirements(Path(requirements)) if requirements else None,
        sources=tuple(sorted({context.add_source(path) for path in (*sources, *map(Path, include))})),
    )
    resources = Resources(cpus, memory, gpus, capacity, trainer_gpus)
    project = Project(simulator, names, Image(tagged["repository"], tagged["tag"] or "latest"), build, resources)
    files = {wheel_name: wheel, **_rendered(project)}
    if clashes := sorted(files.keys() & context.copies.keys()):
        raise ConfigError(
            f"the simulator's {clashes[0]} has the name of a written file; choose an --out in this folder"
        )
    write_new_files(folder, {**files, **context.copies})
    _report(project, folder, context)


def _simulator_name(text: str) -> str:
    simulator = text.strip()
    if "://" in simulator:
        raise click.UsageError(f"{simulator} is a target. Name just the simulator, as in module:MySimulator")
    if simulator.endswith(".py"):
        raise click.UsageError(f"name the class or function in that file too, as in {simulator}:MySimulator")
    module, _, attribute = simulator.rpartition(":")
    is_file = module.endswith(".py")
    is_module = not module or all(word.isidentifier() for word in module.split("."))
    if not (re.fullmatch(r"\w[-./\w]*", attribute) and (is_file or is_module)):
        raise click.UsageError(f"{text!r} is not a Gymnasium id, module:factory or file.py:factory")
    if is_file and Path.cwd() in Path(module).parents:  # The image has the file under its relative path.
        return f"{Path(module).relative_to(Path.cwd()).as_posix()}:{attribute}"
    return simulator


def _names(simulator: str, name: str | None, namespace: str) -> Names:
    name = name or re.sub(r"[^a-z0-9]+", "-", simulator.rpartition(":")[2].lower()).strip("-")
    rule = "lowercase letters, digits and hyphens"
    return Names.of(
        _checked(name, _NAME, "--name", f"a name of at most 32 {rule} that starts with a letter")[0],
        _checked(namespace, _NAMESPACE, "--namespace", f"a name of at most 63 {rule}")[0],
    )


def _refuse_missing_module(simulator: str) -> None:
    package = simulator.rpartition(":")[0].partition(".")[0]
    if package not in ("", "gymnasium"):
        raise ConfigError(
            f"the image would lack {package}, which is not in {Path.cwd()}. "
            "Run init from the folder that holds it, or give --requirements or a --base-image that provides it"
        )


def _python_image(version: tuple[int, int]) -> str:
    """The user's own Python is the one that the simulator is known to run on, and that will open the checkpoints."""
    return f"python:{version[0]}.{version[1]}-slim"


def _rendered(project: Project) -> dict[str, bytes]:
    texts = {
        "Dockerfile": render.server_dockerfile(project),
        "trainer.Dockerfile": render.trainer_dockerfile(project),
        "compose.yaml": render.compose_file(project),
        **render.manifests(project),
    }
    return {name: text.encode() for name, text in texts.items()}


def _report(project: Project, folder: Path, context: Context) -> None:
    """Only the commands go to standard output."""
    notes = [f"Wrote {folder}."]
    if project.build.sources:
        notes.append(f"The image takes {', '.join(project.build.sources)}.")
    if context.copies:
        notes.append(f"Docker builds from {context.folder}, so edit the copies that were put there from now on.")
    if not project.build.requirements:
        notes.append("It installs only remote-sim, Gymnasium and NumPy; --requirements adds more.")
    click.echo("\n".join(notes) + "\n", err=True)
    click.echo(next_steps(project, folder, context.folder), nl=False)
