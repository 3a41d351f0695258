"""Plays the kubelet's part: it runs each scheduled pod as a Docker container, and reports on it."""

import base64
import contextlib
import json
import os
import signal
import threading
import time

import docker
import grpc
import urllib3
from kubernetes import client, config
from kubernetes.utils import parse_quantity

from tests.integration.test_server import health

NAME = "test-node"


class Node:
    def __init__(self, kubeconfig, images):
        self._api, self._engine, self._images = (
            client.CoreV1Api(config.new_client_from_config(kubeconfig)),
            docker.from_env(),
            images,
        )
        self.network = self._engine.networks.create(f"remote-sim-pods-{os.getpid()}", internal=False)
        self._containers, self._reported, self._stopping, self._done = {}, {}, {}, threading.Event()
        room = {"cpu": "100", "memory": "200Gi", "pods": "100"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        self._api.create_node({"metadata": {"name": NAME}, "status": status})
        self._api.patch_node(NAME, {"spec": {"taints": []}})
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def close(self):
        self._done.set()
        self._thread.join()
        for container in self._containers.values():
            container.remove(force=True)
        self.network.remove()

    def _run(self):
        while not self._done.wait(0.3):
            with contextlib.suppress(client.ApiException, urllib3.exceptions.HTTPError):
                listing = self._api.list_pod_for_all_namespaces(
                    field_selector=f"spec.nodeName={NAME}", _preload_content=False
                )
                pods = {pod["metadata"]["uid"]: pod for pod in json.loads(listing.data)["items"]}
                for uid in self._containers.keys() - pods.keys():
                    self._containers.pop(uid).remove(force=True)
                for uid, pod in pods.items():
                    self._sync(uid, pod)

    def _sync(self, uid, pod):
        [spec], place = pod["spec"]["containers"], (pod["metadata"]["name"], pod["metadata"]["namespace"])
        container, is_deleted = self._containers.get(uid), "deletionTimestamp" in pod["metadata"]
        if container is None and spec["image"] in self._images and not is_deleted:
            container = self._containers[uid] = self._start(pod, spec)
        if container:
            container.reload()
        is_running = container is not None and container.status == "running"
        if is_deleted and not is_running:
            return self._api.delete_namespaced_pod(*place, grace_period_seconds=0, _preload_content=False).read()
        if is_deleted:
            with contextlib.suppress(docker.errors.APIError):
                if uid not in self._stopping:
                    self._stopping[uid] = time.monotonic() + pod["metadata"]["deletionGracePeriodSeconds"]
                    container.kill("SIGTERM")
                elif time.monotonic() > self._stopping[uid]:
                    container.kill()
        status = self._status(spec, container)
        if status != self._reported.get(uid):
            self._api.patch_namespaced_pod_status(*place, {"status": status}, _preload_content=False).read()
            self._reported[uid] = status

    def _start(self, pod, spec):
        def value(variable):
            if "value" in variable:
                return variable["value"]
            source = variable["valueFrom"]["secretKeyRef"]
            secret = self._api.read_namespaced_secret(source["name"], pod["metadata"]["namespace"])
            return base64.b64decode(secret.data[source["key"]]).decode()

        return self._engine.containers.run(
            self._images[spec["image"]],
            spec.get("args"),
            entrypoint=spec.get("command"),
            environment={variable["name"]: value(variable) for variable in spec["env"]},
            user=str(pod["spec"]["securityContext"]["runAsUser"]),
            read_only=spec["securityContext"]["readOnlyRootFilesystem"],
            cap_drop=spec["securityContext"]["capabilities"]["drop"],
            tmpfs={mount["mountPath"]: "" for mount in spec["volumeMounts"]},
            mem_limit=int(parse_quantity(spec["resources"]["limits"]["memory"])),
            healthcheck={"test": ["NONE"]},
            network=self.network.name,
            detach=True,
        )

    def _status(self, spec, container):
        own, is_ready = {"name": spec["name"], "image": spec["image"], "imageID": "", "restartCount": 0}, False
        status = {"phase": "Running" if container else "Pending"}
        if container is None:
            own["state"] = {
                "waiting": {"reason": "ImagePullBackOff", "message": f"Back-off pulling image {spec['image']}"}
            }
        elif container.status == "running":
            address = container.attrs["NetworkSettings"]["Networks"][self.network.name]["IPAddress"]
            with contextlib.suppress(grpc.RpcError):
                is_ready = health(f"{address}:{spec['readinessProbe']['grpc']['port']}")
            own["state"] = {"running": {}}
            status.update(podIP=address, podIPs=[{"ip": address}])
        else:
            ended = container.attrs["State"]
            # Nothing else kills a pod that is not deleted, and the engine's own flag comes by a separate event.
            reason = "OOMKilled" if ended["ExitCode"] == 128 + signal.SIGKILL else "Error"
            own["state"] = {"waiting": {"reason": "CrashLoopBackOff"}}
            own["lastState"] = {"terminated": {"reason": reason, "exitCode": ended["ExitCode"]}}
        conditions = [{"type": "Ready", "status": str(is_ready)}]
        return {**status, "conditions": conditions, "containerStatuses": [{**own, "ready": is_ready}]}
