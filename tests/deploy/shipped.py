"""The folder `deploy/`, made from the templates of `remote-sim init`.

After changing a template, write it anew with `python -m tests.deploy.shipped`.
"""

from sim_cli.scaffold import render
from sim_cli.scaffold.project import Build, Image, Label, Names, Project
from tests import ROOT

# The names of release 0.1.0: a Deployment's selector cannot be changed, and users' trainers rely on the rest.
PROJECT = Project(
    simulator="CartPole-v1",
    names=Names(
        name="simulator",
        namespace="rl",
        trainer="trainer",
        job="trainer",
        run_suffix="",
        secret="remote-sim",
        volume="runs",
        simulator_label=Label("app.kubernetes.io/name", "simulator"),
        trainer_label=Label("remote-sim/role", "trainer"),
    ),
    image=Image("remote-sim", "latest"),
    build=Build(
        context="../..",
        dockerfile="deploy/docker/Dockerfile",
        trainer_dockerfile="deploy/docker/Dockerfile",
        base_image="python:3.12-slim",
        trainer_base_image="python:3.12-slim",
        package=".",
    ),
    stop="--stop-return=400",
    kustomized=("namespace.yaml", "overlays/runs", "base"),
)
_HOW_TO_BUILD = f"""\
# From the top of the checkout:
#   docker build -f deploy/docker/Dockerfile -t remote-sim .
#   docker build -f deploy/docker/Dockerfile -t remote-sim-trainer --build-arg EXTRAS={render.TRAINER_EXTRAS} .
"""


def shipped_files():
    return {
        "docker/Dockerfile": _HOW_TO_BUILD + render.server_dockerfile(PROJECT),
        "docker/compose.yaml": render.compose_file(PROJECT),
        **render.manifests(PROJECT),
    }


if __name__ == "__main__":
    for name, text in shipped_files().items():
        file = ROOT / "deploy" / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
        file.chmod(0o755 if text.startswith("#!") else 0o644)
