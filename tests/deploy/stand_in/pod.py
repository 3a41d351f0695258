"""A pod's life, on a thread of its own: init containers, probes, restarts, and a graceful end."""

import contextlib
import math
import signal
import threading
import time

import docker
import urllib3
from kubernetes import client

from tests.deploy.stand_in.container import start_container
from tests.deploy.stand_in.probes import Probes

API_ERRORS = (client.ApiException, urllib3.exceptions.HTTPError)
_BACK_OFF_S = 10
# A Job waits ever longer after each failure, counted from this time. One long past spares tests those minutes.
_FINISHED_AT = "2020-01-01T00:00:00Z"


class _Removed(Exception):
    """The pod is gone from the API server."""


class Pod:
    def __init__(self, node, manifest):
        self.manifest = manifest
        self.name = manifest["metadata"]["name"]
        self.container = None
        self.address = None
        self.restarts = 0
        self._node = node
        self._place = self.name, manifest["metadata"]["namespace"]
        [self.spec] = manifest["spec"]["containers"]
        self._reported = None
        self._removed = threading.Event()
        self._thread = threading.Thread(target=self._live, daemon=True)
        self._thread.start()

    def log(self):
        return self.container.logs().decode() if self.container else ""

    def remove(self):
        self._removed.set()
        self._thread.join()
        self._remove_container()

    @property
    def _is_deleted(self):
        return "deletionTimestamp" in self.manifest["metadata"]

    def _live(self):
        with contextlib.suppress(_Removed):
            for spec in self.manifest["spec"].get("initContainers", []):
                while not self._is_deleted and (ended := self._run(spec)) and ended["exitCode"]:
                    self._back_off(ended)
            ended = self._run(self.spec)
            while self.manifest["spec"]["restartPolicy"] == "Always" and not self._is_deleted:
                self._back_off(ended)
                self.restarts += 1
                ended = self._run(self.spec) or ended
            ended = ended or {"exitCode": 137, "reason": "ContainerStatusUnknown", "finishedAt": _FINISHED_AT}
            while True:
                self._report("Failed" if ended["exitCode"] else "Succeeded", {"terminated": ended})
                if self._is_deleted:
                    with contextlib.suppress(*API_ERRORS):
                        api = self._node.api
                        api.delete_namespaced_pod(*self._place, grace_period_seconds=0, _preload_content=False).read()
                self._pause()

    def _run(self, spec):
        """Runs a container to its end, and says how it ended. Gives None if the pod is deleted before it starts."""
        if not self._start(spec):
            return None
        self.container.reload()
        self.address = self.container.attrs["NetworkSettings"]["Networks"][self._node.network.name]["IPAddress"]
        probes = Probes(spec, self.address)
        kill_at = math.inf
        while self.container.status == "running":
            probes.run_those_due()
            with contextlib.suppress(docker.errors.APIError):  # It may have ended meanwhile.
                if (self._is_deleted or probes.is_dead) and kill_at == math.inf:
                    usual_s = self.manifest["spec"]["terminationGracePeriodSeconds"]
                    kill_at = time.monotonic() + self.manifest["metadata"].get("deletionGracePeriodSeconds", usual_s)
                    self.container.kill("SIGTERM")
                elif time.monotonic() > kill_at:
                    self.container.kill()
            if spec is self.spec:
                self._report("Running", {"running": {}}, is_ready=probes.is_ready)
            else:
                self._report("Pending", {"waiting": {"reason": "PodInitializing"}})
            self._pause()
            self.container.reload()
        status = self.container.attrs["State"]["ExitCode"]
        # The engine's own flag for a lack of memory comes by a separate event, and may be late.
        is_oom = status == 128 + signal.SIGKILL and kill_at == math.inf
        reason = "OOMKilled" if is_oom else "Error" if status else "Completed"
        return {"exitCode": status, "reason": reason, "finishedAt": _FINISHED_AT}

    def _start(self, spec):
        while not self._is_deleted:
            self._remove_container()
            try:
                self.container = start_container(self._node, self.manifest, spec)
                return True
            except docker.errors.ImageNotFound:
                waiting = {"reason": "ImagePullBackOff", "message": f"Back-off pulling image {spec['image']}"}
            except (*API_ERRORS, docker.errors.APIError) as error:
                waiting = {"reason": "CreateContainerConfigError", "message": str(error)}
            self._report("Pending", {"waiting": waiting})
            self._pause()
        return False

    def _back_off(self, ended):
        until = time.monotonic() + _BACK_OFF_S
        while time.monotonic() < until and not self._is_deleted:
            self._report("Running", {"waiting": {"reason": "CrashLoopBackOff"}}, last_state={"terminated": ended})
            self._pause()

    def _report(self, phase, state, *, is_ready=False, last_state=None):
        own = {"name": self.spec["name"], "image": self.spec["image"], "imageID": "", "restartCount": self.restarts}
        status = {
            "phase": phase,
            "conditions": [{"type": "Ready", "status": str(is_ready)}],
            "containerStatuses": [{**own, "ready": is_ready, "state": state, "lastState": last_state or {}}],
        }
        if self.address:
            status.update(podIP=self.address, podIPs=[{"ip": self.address}, {"$patch": "replace"}])
        if status != self._reported:
            with contextlib.suppress(*API_ERRORS):
                api = self._node.api
                api.patch_namespaced_pod_status(*self._place, {"status": status}, _preload_content=False).read()
                self._reported = status

    def _pause(self):
        if self._removed.wait(0.3):
            raise _Removed

    def _remove_container(self):
        container, self.container = self.container, None
        if container:
            container.remove(force=True)
