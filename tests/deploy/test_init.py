"""`remote-sim init`, as far as it needs neither Docker nor a cluster."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from ruamel.yaml import YAML

from sim_cli import main
from sim_cli.scaffold.render import CPU_TORCH_INDEX
from tests import ROOT
from tests.deploy.shipped import shipped_files
from tests.support.helpers import require_programs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/deploy/user_folder", tmp_path / "work"))


def init(*arguments):
    return CliRunner().invoke(main, ["init", *map(str, arguments)], catch_exceptions=False)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def kustomized(folder):
    require_programs("kubectl")
    text = subprocess.check_output(["kubectl", "kustomize", folder], text=True)
    return {item["kind"]: item for item in YAML(typ="safe").load_all(text)}


def copied(dockerfile):
    lines = [line for line in Path(dockerfile).read_text().splitlines() if line.startswith("COPY --chown")]
    return [json.loads(line.split(" ", 2)[2])[0] for line in lines]


def test_deploy_comes_from_the_templates():
    found = {path.relative_to(ROOT / "deploy").as_posix(): text for path, text in contents(ROOT / "deploy").items()}
    expected = {name: text.encode() for name, text in shipped_files().items()}
    assert {name: text for name, text in found.items() if text} == expected, "run: python -m tests.deploy.shipped"


def test_resources_reach_every_file():
    sizes = ["--cpus=2500m", "--memory=1.5G", "--gpus=1", "--trainer-gpus=1"]
    assert init("tank:Tank", "--image=localhost:5000/team/tank:1.10", *sizes).exit_code == 0
    [container] = kustomized("deploy/tank/k8s")["Deployment"]["spec"]["template"]["spec"]["containers"]
    assert container["image"] == "localhost:5000/team/tank:1.10"
    assert container["resources"] == {
        "requests": {"cpu": "2.5", "memory": "1536Mi"},
        "limits": {"memory": "1536Mi", "nvidia.com/gpu": 1},
    }
    assert {"name": "REMOTE_SIM_CAPACITY", "value": "5"} in container["env"]
    run = kustomized("deploy/tank/k8s/overlays/job")
    [trainer] = run["Job"]["spec"]["template"]["spec"]["containers"]
    assert trainer["image"] == "localhost:5000/team/tank-trainer:1.10"
    assert trainer["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert "num_gpus_per_learner: 1" in run["ConfigMap"]["data"]["settings.yaml"]
    assert "ARG TORCH_INDEX=\n" in Path("deploy/tank/trainer.Dockerfile").read_text()
    resources = YAML(typ="safe").load(Path("deploy/tank/compose.yaml"))["services"]["tank"]["deploy"]["resources"]
    assert resources["limits"] == {"cpus": "2.5", "memory": str(1536 << 20)}
    assert resources["reservations"]["devices"][0]["count"] == 1


def test_a_simulators_gpu_leaves_the_trainer_with_torch_for_cpus():
    init("tank:Tank", "--gpus=1")
    assert f"ARG TORCH_INDEX={CPU_TORCH_INDEX}\n" in Path("deploy/tank/trainer.Dockerfile").read_text()


def test_the_trainer_outwaits_the_startup_probe():
    init("tank:Tank")
    probe = kustomized("deploy/tank/k8s")["Deployment"]["spec"]["template"]["spec"]["containers"][0]["startupProbe"]
    for overlay in ("job", "rayjob"):
        text = Path(f"deploy/tank/k8s/overlays/{overlay}/{overlay}.yaml").read_text()
        assert int(text.split("server_wait_s=")[1].split()[0]) > probe["periodSeconds"] * probe["failureThreshold"]


def test_trainers_are_admitted_to_both_ports_and_only_to_their_own_simulator():
    init("tank:Tank")
    init("CartPole-v1", "--name=pole")
    [rule, _] = kustomized("deploy/tank/k8s")["NetworkPolicy"]["spec"]["ingress"]
    assert rule["ports"] == [{"port": "grpc"}, {"port": "data"}]
    for name in ("tank", "pole"):
        labels = kustomized(f"deploy/{name}/k8s/overlays/job")["Job"]["spec"]["template"]["metadata"]["labels"]
        assert (rule["from"][0]["podSelector"]["matchLabels"].items() <= labels.items()) == (name == "tank")


def test_what_yaml_would_take_for_a_flag_or_a_number_stays_text():
    init("tank:Tank", "--name=no", "--namespace=123", "--image=null:1e3")
    objects = kustomized("deploy/no/k8s")
    assert objects["Service"]["metadata"] == {"name": "no", "namespace": "123"}
    assert objects["Service"]["spec"]["selector"] == {"remote-sim/simulator": "no"}
    assert objects["Deployment"]["spec"]["template"]["spec"]["containers"][0]["image"] == "null:1e3"


@pytest.mark.parametrize("simulator", ["tank:Tank", "tank.py:Tank", "./tank.py:Tank", "{here}/tank.py:Tank"])
def test_the_image_takes_what_is_imported_or_named(simulator):
    Path("unrelated.py").touch()
    Path("my notes.txt").touch()
    init(simulator.format(here=Path.cwd()), "--include=my notes.txt", "--requirements=requirements.txt")
    assert copied("deploy/tank/Dockerfile") == ["requirements.txt", "my notes.txt", "physics", "tank.py"]
    assert str(Path.cwd()) not in Path("deploy/tank/Dockerfile").read_text()


def test_a_folder_elsewhere_gets_copies_and_commands_that_a_shell_reads(tmp_path):
    out = tmp_path / "it's $HOME"
    result = init("tank:Tank", "--out", out, "--include=data", "--requirements=requirements.txt")
    assert "edit the copies" in result.stderr
    assert all((out / source).exists() for source in copied(out / "Dockerfile"))
    assert (out / "data/length.txt").read_text() == "5\n"
    commands = [shlex.split(line, comments=True) for line in result.stdout.splitlines()]
    assert ["docker", "build", "-f", f"{out}/Dockerfile", "-t", "tank:latest", str(out)] in commands


@pytest.mark.parametrize(("image", "is_pushed"), [("tank", False), ("team/tank", False), ("localhost:5000/tank", True)])
def test_only_an_image_that_names_a_registry_is_pushed(image, is_pushed):
    assert ("docker push" in init("tank:Tank", "--image", image).stdout) == is_pushed


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        (["tank:Tank", "--name=My_Tank"], "--name"),
        (["tank:Tank", "--name=" + "a" * 33], "at most 32"),
        (["tank:Tank", "--namespace=a\nkind: Secret"], "--namespace"),
        (["tank:Tank", "--image=Tank"], "--image"),
        (["tank:Tank", "--base-image=debian\nRUN id"], "--base-image"),
        (["tank:Tank", "--memory=512"], "with its unit"),
        (["tank:Tank", "--memory=2m"], "128Mi"),
        (["tank:Tank", "--cpus=nan"], "number of CPUs"),
        (["tank:Tank", "--requirements=none.txt"], "does not exist"),
        (["tank:Tank", "--include=.."], "not inside the current folder"),
        (["tank:Tank", "--out=$HOME"], "a Dockerfile cannot name"),
        (["tank:Tank", "--out=tank.py/deploy"], "nothing was written"),
        (["tnak:Tank"], "would lack tnak"),
        (["tnak.py:Tank"], "no file tnak.py"),
        (["tank.py"], "tank.py:MySimulator"),
        (["local://tank:Tank"], "is a target"),
        (['tank:Tank"]\nRUN id'], "is not a Gymnasium id"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(arguments, error):
    before = contents(".")
    result = init(*arguments)
    assert result.exit_code and error in result.stderr
    assert contents(".") == before


@pytest.mark.parametrize("obstacle", ["k8s/overlays/job/settings.yaml", "k8s/overlays", "link"])
def test_nothing_is_overwritten(obstacle):
    Path("out/k8s").mkdir(parents=True)
    if obstacle == "link":
        os.symlink("../nowhere", "out/compose.yaml")
    else:
        Path("out", obstacle).parent.mkdir(parents=True, exist_ok=True)
        Path("out", obstacle).write_text("mine")
    before = contents(".")
    result = init("tank:Tank", "--out=out")
    assert result.exit_code and "nothing was written" in result.stderr.lower()
    assert contents(".") == before


def test_it_does_without_the_client_which_needs_a_newer_gymnasium_than_a_server():
    script = "import sys, sim_cli.init; sys.exit('bridge' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
