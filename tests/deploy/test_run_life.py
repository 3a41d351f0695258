"""A user's whole way, from a wheel and a simulator's file to fetched results, by the commands that `init` prints.

The tests are the chapters of one story, and need their order.
"""

import contextlib
import csv
import json
import os
import shutil
import signal
import site
import subprocess
import sys
import urllib.request

import pytest

from bridge import RemoteSimEnv
from tests import ONLINE, ROOT
from tests.deploy.control_plane import ControlPlane
from tests.deploy.images import BORROWED, CPU_TORCH_INDEX, OFFLINE, docker, trainer_base_image, vendor_image
from tests.deploy.stand_in.node import Node
from tests.support.helpers import eventually, free_port, require_programs

NAMESPACE = "rl"
IMAGE = "remote-sim-test-tank"
K8S = "deploy/tank/k8s"
SETTINGS = "seed: 7\nlr: 0.00123\ntrain_batch_size_per_learner: 128\nminibatch_size: 64\nnum_epochs: 1\n"
STOP = "--stop-return=200"
# Far more than anything takes. These waits end as soon as their condition holds.
WAIT_S = 240
# The first test also waits for four images to be built.
pytestmark = pytest.mark.timeout(1500)


class User:
    """Someone with a folder of their own, the installed wheel, and a cluster."""

    def __init__(self, home, cleanup):
        self.folder = shutil.copytree(ROOT / "tests/deploy/user_folder", home / "work")
        (self.folder / ".env").write_text("PASSWORD=private")
        self.variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        self.variables["PATH"] = f"{_install_wheel(home)}:{os.environ['PATH']}"
        self.variables["KUBECACHEDIR"] = str(home / "kube-cache")
        (home / "cluster").mkdir()
        self.cluster = ControlPlane(home / "cluster", cleanup)
        self.variables["KUBECONFIG"] = self.cluster.admin
        self.node = Node(self.cluster, cleanup)

    def run(self, script, *, check=True):
        done = subprocess.run(
            ["sh", "-ec", script], cwd=self.folder, env=self.variables, capture_output=True, text=True, timeout=1200
        )
        assert not (check and done.returncode), f"{script}\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
        return done

    def edit(self, name, old, new):
        file = self.folder / name
        assert old in file.read_text()
        file.write_text(file.read_text().replace(old, new))

    def trainers(self, job):
        """The Job's pods that have not ended."""
        pods = self.cluster.get("pods", "-l", f"job-name={job}")["items"]
        return [pod["metadata"]["name"] for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]

    def await_trainer(self, job, text, *, after=None):
        """The Job's pod that follows `after`, once its log has that text."""

        def says_it():
            names = self.trainers(job)
            assert len(names) <= 1, "two trainers overlap"
            assert "Failed" not in self.conditions(job), [pod.log() for pod in list(self.node.pods.values())]
            pods = [pod for pod in list(self.node.pods.values()) if pod.name in names and pod is not after]
            return next((pod for pod in pods if pod.container and text in pod.log()), None)

        return eventually(says_it, WAIT_S)

    def conditions(self, job):
        status = self.cluster.get(f"job/{job}")["status"]
        return {condition["type"]: condition.get("reason") for condition in status.get("conditions", [])}

    def await_end(self, job):
        return eventually(lambda: {"Complete", "Failed"} & self.conditions(job).keys(), WAIT_S).pop()

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod.name}}
        path = f"/api/v1/namespaces/{NAMESPACE}/pods/{pod.name}/eviction"
        self.cluster.kubectl("create", "--raw", path, "-f", "-", given=eviction)

    def replicas(self):
        return self.cluster.get("deployment/tank")["spec"]["replicas"]

    def simulators(self, name="tank"):
        return self.cluster.get("pods", "-l", f"remote-sim/simulator={name}")["items"]

    def touch_in_simulators(self, path):
        for pod in self.simulators():
            if pod["status"]["phase"] == "Running":  # It may still be gone by now.
                self.run(f"kubectl exec {pod['metadata']['name']} -c simulator -- touch {path}", check=False)

    def add_run(self, name, settings):
        shutil.copytree(self.folder / K8S / "overlays/job", self.folder / K8S / "overlays" / name)
        self.edit(f"{K8S}/overlays/{name}/kustomization.yaml", "-first", f"-{name}")
        self.edit(f"{K8S}/overlays/{name}/job.yaml", STOP, "--stop-iterations=1")
        (self.folder / K8S / "overlays" / name / "settings.yaml").write_text(settings)
        self.run(f"kubectl apply -k {K8S}/overlays/{name}")


def _install_wheel(home):
    """Installs the wheel alone, deletes it, and returns the folder of its command."""
    subprocess.run([sys.executable, "-m", "build", "--wheel", "-o", home / "dist", ROOT], check=True, env=ONLINE)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home / "venv"], check=True)
    pip = [sys.executable, "-m", "pip", "--python", home / "venv/bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-deps", *(home / "dist").iterdir()], check=True, env=ONLINE)
    shutil.rmtree(home / "dist")
    [packages] = home.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return home / "venv/bin"


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    vendor, trainer_base = vendor_image(), trainer_base_image()
    with contextlib.ExitStack() as cleanup:
        user = User(tmp_path_factory.mktemp("user"), cleanup)
        steps = user.run(
            f"remote-sim init tank:Tank --name tank --image {IMAGE} --namespace {NAMESPACE} --out deploy/tank "
            f"--base-image {vendor} --requirements requirements.txt --include data --memory 1Gi"
        ).stdout
        user.edit(f"{K8S}/overlays/job/job.yaml", "--stop-seconds=3600", STOP)
        user.edit(f"{K8S}/overlays/job/job.yaml", "max_replicas=50", "max_replicas=3")
        (user.folder / K8S / "overlays/job/settings.yaml").write_text(SETTINGS)
        offline = f"--build-arg BASE_IMAGE={trainer_base} --build-arg TORCH_INDEX={CPU_TORCH_INDEX}"
        start, _, user.last_steps = steps.partition("# Follow the run")
        user.run(start.replace("trainer.Dockerfile", f"trainer.Dockerfile {offline}"))

        other = user.run("remote-sim init CartPole-v1 --name pole --image never-built --out deploy/pole").stdout
        user.run("\n".join(line for line in other.splitlines() if "kubectl" in line and "job" not in line))
        yield user


def test_the_images_hold_what_they_need_and_no_more(user):
    assert docker("run", "--rm", "--entrypoint=ls", IMAGE, "-A").split() == ["data", "physics", "tank.py"]
    installed = docker(
        "run", "--rm", "--entrypoint=ls", f"{IMAGE}-trainer", "/opt/remote-sim/lib/python3.11/site-packages"
    )
    assert [name for name in installed.split() if name.startswith("torch-") and "+cpu" in name]


def test_two_simulators_select_only_their_own_pods(user):
    for name in ("tank", "pole"):
        eventually(lambda name=name: user.simulators(name))
    selectors = {
        (item["kind"], item["metadata"]["name"]): item["spec"].get("selector") or item["spec"]["podSelector"]
        for item in user.cluster.get("services,deployments,poddisruptionbudgets,networkpolicies")["items"]
    }
    assert len(selectors) == 8
    for (_, name), selector in selectors.items():
        labels = ",".join(map("=".join, selector.get("matchLabels", selector).items()))
        chosen = user.cluster.get("pods", "-l", labels)["items"]
        assert {pod["metadata"]["ownerReferences"][0]["name"].rpartition("-")[0] for pod in chosen} == {name}
    with pytest.raises(RuntimeError, match=r"^$"):
        as_other = f"--as=system:serviceaccount:{NAMESPACE}:pole-trainer"
        user.cluster.kubectl("auth", "can-i", "patch", "deployments/tank", "--subresource=scale", as_other)


def test_the_job_trains_on_pods_that_have_a_read_only_root(user):
    user.await_trainer("tank-first", "iteration 2 ")
    slices = user.cluster.get("endpointslices", "-l", "kubernetes.io/service-name=tank")["items"]
    endpoints = [endpoint for item in slices for endpoint in item["endpoints"] or ()]
    pod = next(endpoint["targetRef"]["name"] for endpoint in endpoints if endpoint["conditions"]["ready"])
    seen = user.run(f"kubectl exec {pod} -c simulator -- sh -c 'id -u; ls; touch /opt/remote-sim/x'", check=False)
    assert seen.stdout.startswith("10001") and ".log" in seen.stdout
    assert "Read-only file system" in seen.stderr
    user.touch_in_simulators("/tmp/overflow")
    user.await_trainer("tank-first", "the tank ran over")


def test_applying_again_changes_nothing(user):
    trainer = user.await_trainer("tank-first", "iteration 2 ")
    user.run(f"kubectl apply -k {K8S}; kubectl apply -k {K8S}/overlays/job")
    assert user.replicas() == 3
    assert trainer.log().count("scaling the Deployment") == 1, "the count fell, and the trainer put it back"
    assert user.trainers("tank-first") == [trainer.name]


def test_six_evictions_do_not_count(user):
    trainer = user.await_trainer("tank-first", "iteration 2 ")
    for _ in range(6):
        user.evict(trainer)
        trainer = user.await_trainer(
            "tank-first", "resuming the run in /runs/tank-first from checkpoint", after=trainer
        )
    assert not user.cluster.get("job/tank-first")["status"].get("failed")


def test_a_killed_trainer_comes_back_on_a_full_cluster(user):
    trainer = user.await_trainer("tank-first", "steps/s")
    trainer.container.kill("SIGSTOP")  # So that it cannot give up the waiting pods before it is killed.
    user.node.set_cpus(6)  # Two for the trainer, and one for each of three tanks and the pole.
    user.run("kubectl scale deployment/tank --replicas=5")
    eventually(lambda: "Insufficient cpu" in json.dumps(user.simulators()), WAIT_S)
    # Holds the next trainer back until waiting simulators have taken its place, as the Job's delay would.
    user.run("kubectl create quota hold --hard=count/pods=1")
    eventually(lambda: user.cluster.get("quota/hold")["status"])
    trainer.container.kill()
    eventually(lambda: all(pod["spec"].get("nodeName") for pod in user.simulators()), WAIT_S)
    user.run("kubectl delete quota/hold")
    user.await_trainer("tank-first", "steps/s", after=trainer)
    assert "Preempted" in user.cluster.kubectl("get", "events")


def test_the_run_finishes_and_is_fetched_and_played(user):
    def has_ended():
        user.touch_in_simulators("/tmp/solved")
        return {"Complete", "Failed"} & user.conditions("tank-first").keys()

    assert eventually(has_ended, WAIT_S) == {"Complete"}
    assert user.replicas() == 1
    user.run("#" + user.last_steps)
    run = user.folder / "runs/tank-first"
    with (run / "progress.csv").open() as file:
        iterations = [int(row["iteration"]) for row in csv.DictReader(file)]
    assert iterations[:3] == [1, 2, 3] and iterations.count(2) == 1, "the run began anew"
    assert "0.00123" in (run / "run.json").read_text()
    assert list(run.glob("faults/*.fault"))
    assert "return" in user.run(f"remote-sim play runs/tank-first docker://{IMAGE} --episodes 1").stdout

    assert "exists" in user.run(f"{K8S}/results fetch tank-first", check=False).stderr
    assert "The volume holds: tank-first" in user.run(f"{K8S}/results fetch tank-frist", check=False).stderr
    assert [path.name for path in run.parent.iterdir()] == ["tank-first"]


def test_a_second_run_has_its_own_job_folder_and_settings(user):
    user.add_run("second", SETTINGS.replace("0.00123", "0.00456"))
    assert user.await_end("tank-second") == "Complete"
    assert "resuming" not in user.run("kubectl logs job/tank-second").stdout


def test_a_usage_error_is_not_retried(user):
    user.add_run("mistyped", "lr: [")
    assert user.await_end("tank-mistyped") == "Failed"
    assert user.conditions("tank-mistyped")["Failed"] == "PodFailurePolicy"
    assert len(user.cluster.get("pods", "-l", "job-name=tank-mistyped")["items"]) == 1


def test_deleting_trainers_and_simulators_keeps_every_checkpoint(user):
    user.run("; ".join(f"kubectl delete -k {K8S}/overlays/{name}" for name in ("job", "second", "mistyped")))
    assert not user.cluster.get("jobs")["items"]
    assert user.replicas() == 1
    user.run(f"kubectl delete -k {K8S}")
    assert [item["metadata"]["name"] for item in user.cluster.get("deployments")["items"]] == ["pole"]

    assert user.run(f"{K8S}/results list").stdout.split() == ["tank-first", "tank-second"]
    user.run(f"{K8S}/results fetch tank-first again; diff -r again runs/tank-first; {K8S}/results fetch tank-second")
    second = user.folder / "runs/tank-second"
    assert "0.00456" in (second / "run.json").read_text()
    assert (second / (second / "latest").read_text().strip()).is_dir()


def test_tensorboard_shows_both_runs(user):
    port = free_port()

    def shown_runs():
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/data/runs") as answer:
            return sorted(json.load(answer))

    command = [f"{K8S}/results", "tensorboard", str(port)]
    with subprocess.Popen(command, cwd=user.folder, env=user.variables, start_new_session=True) as script:
        try:
            assert eventually(lambda: shown_runs() == ["tank-first/tensorboard", "tank-second/tensorboard"], WAIT_S)
        finally:
            os.killpg(script.pid, signal.SIGINT)
    assert eventually(lambda: not user.cluster.get("pods", "-l", "remote-sim/volume")["items"])


def test_under_docker_it_writes_as_any_user(user, tmp_path):
    os.chown(tmp_path, os.getuid() or 4321, -1)
    with RemoteSimEnv(f"docker://{IMAGE}", mounts=[f"{tmp_path}:/out"]) as env:
        assert env.reset()[0].tolist() == [0]


def test_under_compose_training_outlives_a_simulator_and_is_fetched(user, cleanup):
    require_programs("docker-compose")
    user.edit("deploy/tank/compose.yaml", "--stop-seconds=3600", f"{STOP}, --config=/settings.yaml")
    settings = f"{user.folder}/{K8S}/overlays/job/settings.yaml:/settings.yaml"
    mounts = [settings, *(f"{source}:{target}:ro" for source, target in BORROWED.items())]
    changes = {
        "services": {"tank-trainer": {"volumes": mounts, "environment": OFFLINE}},
        "networks": {"default": {"internal": True}},
    }
    (user.folder / "deploy/tank/offline.yaml").write_text(json.dumps(changes))
    user.variables["REMOTE_SIM_TOKEN"] = "for-this-test"
    compose = f"docker-compose -f deploy/tank/compose.yaml -f deploy/tank/offline.yaml -p tank{os.getpid()}"
    cleanup.callback(user.run, f"{compose} down --volumes --timeout 0")
    trainer = user.run(f"{compose} run -d tank-trainer").stdout.strip()
    eventually(lambda: "steps/s" in docker("logs", trainer), WAIT_S)

    stopped, *others = simulators = user.run(f"{compose} ps -q tank").stdout.split()
    assert len(others) == 2
    docker("exec", stopped, "sh", "-c", "kill 1")
    eventually(lambda: docker("inspect", "-f", "{{.RestartCount}} {{.State.Status}}", stopped) == "1 running\n", WAIT_S)
    for simulator in simulators:
        docker("exec", simulator, "touch", "/tmp/solved")
    assert docker("wait", trainer, timeout=WAIT_S) == "0\n"
    fetch = f"{compose} run --rm -T --no-deps --entrypoint tar tank-trainer -cf - runs"
    user.run(f"mkdir composed; {fetch} | tar -C composed -xkf -")
    assert list(user.folder.glob("composed/runs/*/latest"))
