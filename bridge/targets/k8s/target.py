"""`k8s://namespace/service`: the ready pods behind a Service, followed as they change."""

from __future__ import annotations

import contextlib
import logging
import os
import threading
from collections import Counter
from typing import Iterable

from bridge.settings import Settings
from bridge.targets.base import Target
from bridge.targets.k8s.api import Cluster, NotFoundError, selector_text
from bridge.targets.k8s.fleet import find_deployment, refusal
from bridge.targets.k8s.objects import Resource
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.transport.addresses import join_address

log = logging.getLogger(__name__)

WATCH_S = 15
_PORT_NAME = "grpc"
_ON_ITS_WAY = ("Pending", "ContainerCreating", "PodInitializing", "Running, not ready")


class K8sTarget(Target):
    """Follows a Service's EndpointSlices on a thread, and logs what keeps pods from it."""

    can_grow = True
    connect_timeout_s = 10.0

    def __init__(self, text: str, settings: Settings) -> None:
        super().__init__(settings)
        self._cluster = Cluster(text)
        self._addresses: list[str] = []
        self._has_listed = False
        self._is_starting = False
        self._problem: RemoteSimError | None = None
        self._diagnosis = ""
        self._shortfall = ""
        self._warn_of_problem = ThrottledLog(log, logging.WARNING, burst=1, period_s=300)
        self._warn_of_shortfall = ThrottledLog(log, logging.WARNING, burst=1, period_s=300)
        threading.Thread(target=self._follow, daemon=True).start()

    def addresses(self) -> list[str]:
        if isinstance(self._problem, (ConfigError, NotFoundError)) and not self._has_listed:
            raise self._problem
        return self._addresses

    def is_starting(self) -> bool:
        return self._is_starting and not self._addresses

    def explain(self) -> str:
        if not self._addresses:
            return str(self._problem or self._shortfall or self._diagnosis)
        if self._problem:
            return f"The list of pods may be out of date: {self._problem}"
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            if_silent = "check the NetworkPolicy against this pod's labels"
        else:
            if_silent = (
                "note that pod addresses are usually unreachable from outside the cluster: "
                "run the trainer in the cluster, or use `kubectl port-forward` and a host:port target"
            )
        return (
            f"These pods are ready. If they do not answer, {if_silent}. If they refuse the token, the Secret may have "
            "changed: a pod keeps the token that it started with, so restart the simulators and the trainer."
        )

    def _follow(self) -> None:
        """Lists anew after every watch, however it ended. Known pods stay in use meanwhile."""
        while not self._closed.is_set():
            try:
                self._list_and_watch()
            except RemoteSimError as error:
                self._problem = error
                self._is_starting = False
            except Exception as error:  # This thread must outlive whatever the client library raises.
                self._problem = RemoteSimError(f"the Kubernetes API cannot be read: {error!r}")
            if self._problem and self._has_listed and not self._closed.is_set():
                self._warn_of_problem(
                    f"new pods of {self._cluster.service} cannot be found, "
                    f"so only the {len(self._addresses)} known ones are used: {self._problem}"
                )
            self._closed.wait(1 if self._problem else 0.2)

    def _list_and_watch(self) -> None:
        cluster = self._cluster
        chosen = {"label_selector": f"kubernetes.io/service-name={cluster.service}"}
        listing = cluster.call("list", "endpointslices", **chosen)
        slices = {item["metadata"]["name"]: item for item in listing["items"]}
        self._addresses = ready_addresses(slices.values())
        if not self._addresses:
            self._diagnose()
        self._problem = None
        self._has_listed = True
        self._look_for_refusal()
        version = listing["metadata"]["resourceVersion"]
        seconds = WATCH_S if self._addresses else 2
        for event in cluster.watch("endpointslices", seconds, **chosen, resource_version=version):
            item = event["object"]
            if event["type"] == "DELETED":
                slices.pop(item["metadata"]["name"], None)
            elif event["type"] != "BOOKMARK":
                slices[item["metadata"]["name"]] = item
            self._addresses = ready_addresses(slices.values())
            if self._closed.is_set() or not self._addresses:
                return

    def _look_for_refusal(self) -> None:
        """A pod that the API server refuses, as for a quota, shows nowhere but in its Deployment."""
        shortfall = ""
        # Finding pods takes neither a Deployment nor the right to read one.
        with contextlib.suppress(RemoteSimError):
            deployment = find_deployment(self._cluster, self._cluster.selector())
            wanted = deployment["spec"].get("replicas", 0)
            missing = wanted - len(self._addresses)
            if missing > 0 and (reason := refusal(deployment)):
                shortfall = f"{missing} of {wanted} servers cannot be used: {reason}"
                self._warn_of_shortfall(shortfall)
        self._shortfall = shortfall

    def _diagnose(self) -> None:
        try:
            selector = self._cluster.selector()
            pods = self._cluster.pods(selector)
        except ConfigError as error:  # Pods may yet turn up, which takes no such rule.
            self._diagnosis = f"No pod is ready, and the reason cannot be read: {error}"
            return
        states = [pod_state(pod) for pod in pods]
        self._is_starting = any(state in _ON_ITS_WAY for state, _ in states)
        details = dict(states)
        found = [f"{n} x {state}{details[state]}" for state, n in Counter(state for state, _ in states).items()]
        if_none = f"none matches {selector_text(selector)}. Is it scaled to 0?"
        self._diagnosis = f"No pod is ready: {'; '.join(found) or if_none}"


def ready_addresses(slices: Iterable[Resource]) -> list[str]:
    """One address for each ready pod in those EndpointSlices."""
    by_pod: dict[str, str] = {}
    # A dual-stack pod stands in two slices. IPv4 sorts first, and is the one used.
    for item in sorted(slices, key=lambda item: item["addressType"] != "IPv4"):
        ports = item.get("ports") or []
        named = [port for port in ports if port.get("name") == _PORT_NAME]
        port = (named or ports)[0].get("port", 0) if ports else 0
        for endpoint in (item.get("endpoints") or []) if port else []:
            conditions = endpoint.get("conditions") or {}
            host = endpoint["addresses"][0]
            if conditions.get("ready") is not False and not conditions.get("terminating"):
                by_pod.setdefault((endpoint.get("targetRef") or {}).get("name", host), join_address(host, port))
    return sorted(set(by_pod.values()))


def pod_state(pod: Resource) -> tuple[str, str]:
    """The word that `kubectl get pods` would show, and the details."""
    status = pod.get("status") or {}
    name = pod["metadata"]["name"]
    if pod["metadata"].get("deletionTimestamp"):
        return "Terminating", ""
    for container in [*(status.get("initContainerStatuses") or []), *(status.get("containerStatuses") or [])]:
        state = container.get("state") or {}
        ended = state.get("terminated") or (container.get("lastState") or {}).get("terminated") or {}
        if ended.get("reason") == "OOMKilled":
            return "OOMKilled", " (raise its memory limit, or lower --capacity)"
        if waiting := state.get("waiting"):
            return waiting.get("reason", "Pending"), f" ({waiting.get('message') or 'no details'}; pod {name})"
        if ended.get("exitCode"):
            return ended.get("reason", "Error"), f" (exit status {ended['exitCode']}; see `kubectl logs {name}`)"
    if status.get("phase") == "Running":
        return "Running, not ready", ""
    message = next((c["message"] for c in status.get("conditions") or [] if c.get("message")), status.get("message"))
    return status.get("phase", "Pending"), f" ({message})" if message else ""
