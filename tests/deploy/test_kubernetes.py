"""The shipped manifests on a real control plane, with only the shipped ServiceAccount's rights."""

import contextlib
import gzip
import json
import os
import re
import subprocess
import sys
import time
import urllib.parse
import urllib.request
from collections import Counter
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from benchmarks.proxy import Proxy
from bridge import ConfigError, NoServerError, RemoteSimEnv, autoconfigure
from bridge.settings import Settings
from bridge.targets.k8s import target as k8s
from bridge.targets.k8s.scaler import Scaler
from tests import ROOT
from tests.deploy.control_plane import ControlPlane
from tests.deploy.images import puppet_image
from tests.deploy.stand_in.node import Node
from tests.rllib.common import assert_replays, base_config
from tests.rllib.test_algorithms import keep_samples, kept
from tests.support.helpers import cli, eventually, free_port, require, require_programs

TARGET, TOKEN = "k8s://rl/simulator", "only-for-this-test"
ARGUMENTS = ["sims:Counter", "--init=step_s=0.05"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    image = puppet_image()
    with contextlib.ExitStack() as cleanup:
        plane = ControlPlane(tmp_path_factory.mktemp("cluster"), cleanup)
        plane.kubectl("apply", "-k", ROOT / "deploy/k8s", "--warnings-as-errors")
        plane.kubectl("create", "secret", "generic", "remote-sim", f"--from-literal=token={TOKEN}")
        change_pods(plane, args=ARGUMENTS)
        plane.node = Node(plane, cleanup, {"remote-sim:latest": image})
        scale(plane, 2)
        plane.trainer_token = plane.kubectl("create", "token", "trainer").strip()
        patch = cleanup.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("KUBECONFIG", plane.kubeconfig("trainer", plane.trainer_token))
        patch.setenv("REMOTE_SIM_TOKEN", TOKEN)
        yield plane


@pytest.fixture(scope="module")
def ray_beside(cluster, request):
    return request.getfixturevalue("ray_cluster")  # After the cluster, so that runners inherit its variables.


def change_pods(cluster, **container):
    patch = {"spec": {"template": {"spec": {"containers": [{"name": "simulator", **container}]}}}}
    cluster.kubectl("patch", "deployment/simulator", "-p", json.dumps(patch))


def pods(cluster):
    return json.loads(cluster.kubectl("get", "pods", "-l", "app.kubernetes.io/name=simulator", "-o", "json"))["items"]


def is_settled(cluster, count):
    found = pods(cluster)
    is_ready = [
        p["status"].get("containerStatuses", [{}])[0].get("ready") and "deletionTimestamp" not in p["metadata"]
        for p in found
    ]
    return len(found) == count and all(is_ready)


def scale(cluster, count):
    cluster.kubectl("scale", "deployment/simulator", f"--replicas={count}")


def settle_at(cluster, count):
    """Scales, without the grace period of the pods that go."""
    scale(cluster, count)

    def is_done():
        leaving = [pod["metadata"]["name"] for pod in pods(cluster) if "deletionTimestamp" in pod["metadata"]]
        if leaving:
            cluster.kubectl("delete", "pods", *leaving, "--force", "--ignore-not-found")
        return is_settled(cluster, count)

    eventually(is_done, 90)


def replicas(cluster):
    return int(cluster.kubectl("get", "deployment/simulator", "-o", "jsonpath={.spec.replicas}"))


def steps_by_pod():
    return Counter({pod["address"]: pod["steps"] for pod in json.loads(cli("status", TARGET, "--json").stdout)})


def test_training_follows_scaling_a_rolling_update_and_a_deleted_pod(cluster, ray_beside, cleanup, caplog):
    eventually(lambda: is_settled(cluster, 2), 90)
    config = base_config(TARGET).training(train_batch_size_per_learner=192, minibatch_size=64)
    algorithm = autoconfigure(config.env_runners(num_env_runners=2).callbacks(on_sample_end=keep_samples)).build_algo()
    cleanup.callback(algorithm.stop)
    assert "kubectl scale -n rl deployment/simulator --replicas=6" in caplog.text
    assert replicas(cluster) == 2
    results = []

    def train_until_settled(count):
        deadline, settled = time.monotonic() + 120, 0
        while settled < 2:
            assert time.monotonic() < deadline
            settled = settled + 1 if is_settled(cluster, count) else 0
            results.append(algorithm.train()["env_runners"])
        held = algorithm.env_runner_group.foreach_env_runner(lambda runner: runner._pool.held, local_env_runner=False)
        assert held == [count, count]

    def speed_in_pods():
        """Every step sleeps as long, so a batch takes as long as its busiest pod. Counting needs no clock."""
        before = steps_by_pod()
        results.append(algorithm.train()["env_runners"])
        steps = steps_by_pod() - before
        return steps.total() / max(steps.values())

    for count in (2, 6, 1):
        scale(cluster, count)
        train_until_settled(count)
        assert eventually(lambda count=count: speed_in_pods() > 0.7 * count, 90)

    old = pods(cluster)[0]["metadata"]["name"]
    cluster.kubectl("rollout", "restart", "deployment/simulator")
    train_until_settled(1)
    assert pods(cluster)[0]["metadata"]["name"] != old
    assert results[-1]["remote_sim"]["episodes_lost_lifetime"] == 0
    cluster.kubectl("delete", "pod", pods(cluster)[0]["metadata"]["name"], "--force", "--grace-period=0")
    train_until_settled(1)
    assert all(192 <= result["num_env_steps_sampled"] <= 211 for result in results)
    assert_replays(kept(algorithm))


def test_max_replicas_scales_up_and_back_even_after_a_killed_trainer(cluster, ray_beside):
    scale(cluster, 0)
    script = f"from bridge.targets.k8s.scaler import Scaler; Scaler('{TARGET}').raise_to(2)"
    script += "; import os; os.kill(os.getpid(), 9)"
    subprocess.run([sys.executable, "-c", script])
    assert replicas(cluster) == 2
    algorithm = autoconfigure(base_config(TARGET, max_replicas=3).env_runners(num_env_runners=0)).build_algo()
    try:
        assert replicas(cluster) == 3
        Scaler(TARGET).restore()  # A shorter run comes and goes.
        assert replicas(cluster) == 3
        assert algorithm.train()["env_runners"]["num_env_steps_sampled"] == 200
    finally:
        algorithm.stop()
    assert replicas(cluster) == 0
    assert cluster.kubectl("get", "configmap/simulator-scale", "-o", "jsonpath={.data}") in ("", "{}")


@pytest.fixture
def scaler(cluster, monkeypatch):
    """A run's scaler with little patience, on a Deployment of one pod."""
    monkeypatch.setattr("bridge.targets.k8s.room.PATIENCE_S", 1)
    monkeypatch.setattr("bridge.targets.k8s.room.REFUSED_PATIENCE_S", 1)
    monkeypatch.setattr("bridge.targets.k8s.scaler._RENEW_S", 0.1)
    settle_at(cluster, 1)
    scaler = Scaler(TARGET)
    yield scaler
    scaler.restore()
    assert replicas(cluster) == 1


def test_pods_without_room_are_given_up_and_do_not_stall_an_update(cluster, scaler, cleanup, caplog):
    cluster.node.set_cpus(2)
    cleanup.callback(cluster.node.set_cpus, 100)
    scaler.raise_to(6)
    eventually(lambda: re.search("4 of 6 servers cannot be used.*Insufficient cpu", caplog.text), 90)
    eventually(lambda: is_settled(cluster, 2), 90)
    other_run = Scaler(TARGET)
    other_run.raise_to(6)
    other_run.restore()
    assert replicas(cluster) == 2
    cluster.kubectl("rollout", "restart", "deployment/simulator")
    cluster.kubectl("rollout", "status", "deployment/simulator", "--timeout=120s")


def test_a_quota_is_named_and_a_lowered_count_is_put_back(cluster, scaler, cleanup, caplog):
    cluster.kubectl("create", "quota", "small", "--hard=count/pods=2")
    cleanup.callback(cluster.kubectl, "delete", "quota/small")
    eventually(lambda: cluster.get("quota/small")["status"])
    scaler.raise_to(4)
    eventually(lambda: re.search("2 of 4 servers cannot be used.*exceeded quota: small", caplog.text), 90)
    assert replicas(cluster) == 2
    scale(cluster, 1)
    eventually(lambda: replicas(cluster) == 2)
    assert "from 1 to 2 pods" in caplog.text


def test_a_quota_is_named_without_max_replicas_too(cluster, cleanup, closing, caplog):
    settle_at(cluster, 0)
    cluster.kubectl("create", "quota", "none", "--hard=count/pods=0")
    cleanup.callback(cluster.kubectl, "delete", "quota/none")
    eventually(lambda: cluster.get("quota/none")["status"])
    scale(cluster, 2)
    target = closing(k8s.K8sTarget("rl/simulator", Settings(target=TARGET)))
    eventually(lambda: re.search("2 of 2 servers cannot be used.*exceeded quota: none", target.explain()))
    assert target.explain() in caplog.text


def test_an_api_server_that_begins_to_refuse_is_logged(cluster, scaler, closing, caplog, monkeypatch):
    monkeypatch.setattr(k8s, "WATCH_S", 1)
    target = closing(k8s.K8sTarget("rl/simulator", Settings(target=TARGET)))
    eventually(target.addresses, 90)
    cluster.kubectl("delete", "rolebinding/trainer")
    try:
        eventually(lambda: re.search("new pods of simulator cannot be found.*lack an RBAC rule", caplog.text))
        eventually(lambda: re.search("simulator cannot be kept at .*lack an RBAC rule", caplog.text))
        assert target.addresses() and "lack an RBAC rule" in target.explain()
    finally:
        cluster.kubectl("create", "rolebinding", "trainer", "--role=trainer", "--serviceaccount=rl:trainer")
    eventually(lambda: "RBAC" not in target.explain())


def test_pods_take_steps_directly_and_a_changed_secret_is_logged(cluster, cleanup, closing, caplog, monkeypatch):
    def set_token(token):
        cluster.kubectl("patch", "secret/remote-sim", "-p", json.dumps({"stringData": {"token": token}}))

    monkeypatch.setattr("bridge.connections.direct.PROBE_S", 60)
    settle_at(cluster, 1)
    env = closing(RemoteSimEnv(TARGET, init={"length": 10**6}))
    env.reset()
    assert [server.carrier for server in env._blocking.pool.servers.connections.values()] == ["tcp"]
    set_token("another")
    cleanup.callback(settle_at, cluster, 0)
    cleanup.callback(set_token, TOKEN)
    scale(cluster, 2)
    assert eventually(lambda: env.step(0) and re.search("(?s)1 of 2 servers cannot be used.*token", caplog.text), 90)


def test_prometheus_finds_the_pods_and_answers_the_boards_queries(cluster, cleanup, closing, tmp_path):
    require_programs("prometheus")
    settle_at(cluster, 1)
    folder = ROOT / "deploy/k8s/overlays/monitoring"
    settings = YAML(typ="safe").load(folder / "prometheus.yaml")
    [job] = settings["scrape_configs"]
    job["scrape_interval"] = "1s"
    job["kubernetes_sd_configs"][0]["kubeconfig_file"] = cluster.admin  # This Prometheus is not in a pod.
    (tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    address = f"127.0.0.1:{free_port()}"
    prometheus = subprocess.Popen(["prometheus", f"--web.listen-address={address}"], cwd=tmp_path)
    cleanup.callback(prometheus.wait)
    cleanup.callback(prometheus.kill)
    env = closing(RemoteSimEnv(TARGET, init={"length": 10**6}))
    env.reset()

    def values(query):
        env.step(0)
        text = urllib.parse.urlencode({"query": query.replace("$__rate_interval", "1m")})
        with contextlib.suppress(OSError), urllib.request.urlopen(f"http://{address}/api/v1/query?{text}") as answer:
            return [float(series["value"][1]) for series in json.load(answer)["data"]["result"]]

    queries = {
        query["legendFormat"]: query["expr"]
        for panel in json.loads((folder / "dashboard.json").read_text())["panels"]
        for query in panel["targets"]
    }
    expected = {
        "pods": lambda found: found == [1],
        "capacity": lambda found: found == [2],
        "running": lambda found: found == [1],
        "steps": lambda found: 0 < found[0] <= 20,
        "busy": lambda found: 0 < found[0] <= 1,
        "p{{percentile}}": lambda found: len(found) == 3 and min(found) >= 0.05,
        "{{cause}}": lambda found: set(found) == {0},
    }
    assert queries.keys() == expected.keys()
    for name, query in queries.items():
        assert eventually(lambda name=name, query=query: (found := values(query)) and expected[name](found), 60)


def test_the_stand_in_stops_a_pod_that_fails_its_liveness_probe(cluster):
    settle_at(cluster, 1)
    pod = cluster.node.pod_named(pods(cluster)[0]["metadata"]["name"])
    pod.spec["livenessProbe"].update(grpc={"port": 50052, "service": "unknown"}, failureThreshold=1)
    assert eventually(lambda: "CrashLoopBackOff" in json.dumps(pods(cluster)), 90)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (None, "scaled to 0"),
        ({"image": "nowhere:1"}, "1 x ImagePullBackOff"),
        ({"args": ["nowhere:Sim"]}, "1 x CrashLoopBackOff"),
        ({"resources": {"requests": {"cpu": "1000"}}}, "1 x Pending .*Insufficient cpu"),
        ({"command": ["python3", "-c", "b'x' * 10**9"], "resources": {"limits": {"memory": "512Mi"}}}, "1 x OOMKilled"),
    ],
)
def test_the_error_says_why_no_pod_is_usable(change, reason, cluster, cleanup):
    settle_at(cluster, 0)
    if change:
        change_pods(cluster, **change)
        cleanup.callback(cluster.kubectl, "rollout", "undo", "deployment/simulator")
        scale(cluster, 1)
        cleanup.callback(scale, cluster, 0)

    def says_why():
        with pytest.raises(NoServerError) as caught:
            RemoteSimEnv(TARGET, connect_timeout_s=1)
        return re.search(reason, str(caught.value))

    assert eventually(says_why, 60)


def test_a_missing_service_or_rule_is_named(cluster, monkeypatch):
    with pytest.raises(NoServerError, match="no Service simulatr in the namespace rl"):
        RemoteSimEnv("k8s://rl/simulatr")
    monkeypatch.setenv(
        "KUBECONFIG", cluster.kubeconfig("nobody", cluster.kubectl("create", "token", "default").strip())
    )
    with pytest.raises(ConfigError, match=r'resources: \["endpointslices"\], verbs: \["list"\]'):
        RemoteSimEnv(TARGET)


@pytest.mark.parametrize("right", ["get secrets", "patch deployments", "create pods", "delete pods"])
def test_the_trainer_has_no_more_rights_than_it_needs(right, cluster):
    with pytest.raises(RuntimeError, match=r"^$"):
        cluster.kubectl("auth", "can-i", *right.split(), "--as=system:serviceaccount:rl:trainer")


def put_slice(cluster, service, name, *endpoints, family="IPv4"):
    cluster.kubectl("apply", "-f", "-", given={
        "apiVersion": "discovery.k8s.io/v1", "kind": "EndpointSlice", "addressType": family,
        "metadata": {"name": name, "labels": {"kubernetes.io/service-name": service}},
        "ports": [{"name": "metrics", "port": 9090}, {"name": "grpc", "port": 9}],
        "endpoints": [{"addresses": [a], "conditions": c, "targetRef": {"name": pod}} for pod, a, c in endpoints],
    })  # fmt: skip


def test_unreachable_pods_are_explained(cluster):
    put_slice(cluster, "far", "far", ("a", cluster.node.gateway, {}))
    with pytest.raises(NoServerError, match="unreachable from outside the cluster"):
        RemoteSimEnv("k8s://rl/far", connect_timeout_s=1)


def test_in_cluster_credentials(cluster, monkeypatch, closing):
    from kubernetes.config import incluster_config

    (cluster.folder / "mounted-token").write_text(cluster.trainer_token)
    monkeypatch.setattr(incluster_config, "SERVICE_TOKEN_FILENAME", str(cluster.folder / "mounted-token"))
    monkeypatch.setattr(incluster_config, "SERVICE_CERT_FILENAME", str(cluster.folder / "apiserver.crt"))
    monkeypatch.delenv("KUBECONFIG")
    for name, value in zip(("HOST", "PORT"), cluster.address.split(":")):
        monkeypatch.setenv(f"KUBERNETES_SERVICE_{name}", value)
    put_slice(cluster, "inside", "inside", ("a", "192.0.2.1", {}))
    assert eventually(closing(k8s.K8sTarget("rl/inside", Settings(target=TARGET))).addresses) == ["192.0.2.1:9"]


def test_the_overlays_pass_the_restricted_level(cluster):
    cluster.kubectl("apply", "-k", ROOT / "deploy/k8s/overlays/job", "--dry-run=server", "--warnings-as-errors")
    crd = Path(os.environ.get("RAYJOB_CRD", ""))
    require(crd.is_file(), "KubeRay's RayJob CRD, gzipped, at the path in RAYJOB_CRD")
    (cluster.folder / "crd.yaml").write_bytes(gzip.decompress(crd.read_bytes()))
    cluster.kubectl("apply", "--server-side", "-f", cluster.folder / "crd.yaml")
    eventually(lambda: "rayjobs" in cluster.kubectl("api-resources", "--api-group=ray.io"))
    applied = cluster.kubectl(
        "apply", "-k", ROOT / "deploy/k8s/overlays/rayjob", "--dry-run=server", "--validate=strict", "-o", "json"
    )
    objects = {item["kind"]: item for item in json.loads(applied)["items"]}
    job = objects["RayJob"]["spec"]
    ray = job["rayClusterSpec"]
    head = ray["headGroupSpec"]["template"]
    submitter = job["submitterPodTemplate"]
    for template in (submitter, head, *(group["template"] for group in ray["workerGroupSpecs"])):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, "spec": template["spec"]}
        assert "created" in cluster.kubectl("create", "--dry-run=server", "-f", "-", given=pod)
        guarded = objects["NetworkPolicy"]["spec"]["podSelector"]["matchLabels"]
        assert guarded.items() <= template["metadata"]["labels"].items()
    assert submitter["spec"]["containers"][0]["env"] == [{"name": "RUN", "value": "trainer-ray"}]
    assert head["spec"]["volumes"][1]["configMap"]["name"] == objects["ConfigMap"]["metadata"]["name"]
    # From Ray 2.53 on, KubeRay probes over HTTP.
    assert tuple(map(int, ray["rayVersion"].split("."))) >= (2, 53)
    assert (ray["authOptions"]["mode"], job["submissionMode"]) == ("token", "K8sJobMode")
    assert job["backoffLimit"] and "--auto-resume" in job["entrypoint"]


def test_the_watch_survives_expiry_silence_and_an_absent_api_server(cluster, cleanup, closing, monkeypatch):
    """These addresses are only listed, never dialled."""
    proxy = cleanup.enter_context(Proxy(cluster.address))
    monkeypatch.setenv("KUBECONFIG", cluster.kubeconfig("proxied", cluster.trainer_token, proxy.address))
    monkeypatch.setattr(k8s, "WATCH_S", 2)
    unusable = ("b", "192.0.2.2", {"ready": False}), ("c", "192.0.2.3", {"ready": True, "terminating": True})
    put_slice(cluster, "many", "one", ("a", "192.0.2.1", {"ready": True}), *unusable)
    put_slice(cluster, "many", "two", ("a", "2001:db8::1", {}), ("d", "2001:db8::4", {}), family="IPv6")
    target = closing(k8s.K8sTarget("rl/many", Settings(target=TARGET)))
    assert eventually(target.addresses) == ["192.0.2.1:9", "[2001:db8::4]:9"]

    proxy.is_dropping = True
    cluster.kubectl("delete", "endpointslice/two")
    proxy.is_dropping = False
    assert eventually(lambda: target.addresses() == ["192.0.2.1:9"])

    cluster.api_server.kill()
    eventually(lambda: target._problem)
    assert target.addresses() == ["192.0.2.1:9"]
    cluster.start_api_server()

    watch, expired = target._cluster.watch, []

    def watch_from_long_ago(resource, seconds, **arguments):
        target._cluster.watch = watch
        began = time.monotonic()
        yield from watch(resource, 60, **{**arguments, "resource_version": "1"})
        expired.append(time.monotonic() - began < 50)

    target._cluster.watch = watch_from_long_ago
    assert eventually(lambda: expired) == [True]
    put_slice(cluster, "many", "three", ("e", "192.0.2.5", {}))
    assert eventually(lambda: target.addresses() == ["192.0.2.1:9", "192.0.2.5:9"])
