"""`k8s://namespace/service`: the ready pods behind a Service, followed as they change."""

from __future__ import annotations

import os
import threading
from collections import Counter
from typing import Any, Iterable

from bridge.settings import Settings
from bridge.targets.base import Target
from bridge.targets.k8s.api import Cluster, NotFoundError
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.transport.addresses import join_address

WATCH_S = 15
_PORT_NAME = "grpc"
_ON_ITS_WAY = ("Pending", "ContainerCreating", "PodInitializing", "Running, not ready")


class K8sTarget(Target):
    can_grow = True
    connect_timeout_s = 10.0

    def __init__(self, text: str, settings: Settings) -> None:
        super().__init__(settings)
        self._cluster = Cluster(text)
        self._addresses: list[str] = []
        self._has_listed = self._is_starting = False
        self._problem: RemoteSimError | None = None
        self._diagnosis = ""
        threading.Thread(target=self._follow, daemon=True).start()

    def addresses(self) -> list[str]:
        if isinstance(self._problem, (ConfigError, NotFoundError)) and not self._has_listed:
            raise self._problem
        return self._addresses

    def is_starting(self) -> bool:
        return self._is_starting and not self._addresses

    def explain(self) -> str:
        if not self._addresses:
            return str(self._problem or self._diagnosis)
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            return "These pods are ready. If they do not answer, check the NetworkPolicy against this pod's labels."
        return (
            "These pods are ready, but pod addresses are usually unreachable from outside the cluster. "
            "Run the trainer in the cluster, or use `kubectl port-forward` and a host:port target."
        )

    def _follow(self) -> None:
        """Lists anew after every watch, however it ended. Known pods stay in use meanwhile."""
        while not self._closed.is_set():
            try:
                self._list_and_watch()
            except RemoteSimError as error:
                self._problem, self._is_starting = error, False
            except Exception as error:  # This thread must outlive whatever the client library raises.
                self._problem = RemoteSimError(f"the Kubernetes API cannot be read: {error!r}")
            self._closed.wait(1 if self._problem else 0.2)

    def _list_and_watch(self) -> None:
        cluster = self._cluster
        chosen = {"label_selector": f"kubernetes.io/service-name={cluster.service}"}
        listing = cluster.call("list", "endpointslices", **chosen)
        slices = {item["metadata"]["name"]: item for item in listing["items"]}
        self._addresses = ready_addresses(slices.values())
        if not self._addresses:
            self._diagnose()
        self._problem, self._has_listed = None, True
        version, seconds = listing["metadata"]["resourceVersion"], WATCH_S if self._addresses else 2
        for event in cluster.watch("endpointslices", seconds, **chosen, resource_version=version):
            item = event["object"]
            if event["type"] == "DELETED":
                slices.pop(item["metadata"]["name"], None)
            elif event["type"] != "BOOKMARK":
                slices[item["metadata"]["name"]] = item
            self._addresses = ready_addresses(slices.values())
            if self._closed.is_set() or not self._addresses:
                return

    def _diagnose(self) -> None:
        try:
            selector = ",".join(f"{key}={value}" for key, value in self._cluster.selector().items())
            pods = self._cluster.call("list", "pods", label_selector=selector)["items"] if selector else []
        except ConfigError as error:  # Pods may yet turn up, which takes no such rule.
            self._diagnosis = f"No pod is ready, and the reason cannot be read: {error}"
            return
        states = [pod_state(pod) for pod in pods]
        self._is_starting = any(state in _ON_ITS_WAY for state, _ in states)
        details = dict(states)
        found = [f"{n} x {state}{details[state]}" for state, n in Counter(state for state, _ in states).items()]
        self._diagnosis = "No pod is ready: " + ("; ".join(found) or f"none matches {selector}. Is it scaled to 0?")


def ready_addresses(slices: Iterable[Any]) -> list[str]:
    by_pod: dict[str, str] = {}
    # A dual-stack pod stands in two slices. IPv4 sorts first, and is the one used.
    for item in sorted(slices, key=lambda item: item["addressType"] != "IPv4"):
        ports = item.get("ports") or []
        named = [port for port in ports if port.get("name") == _PORT_NAME]
        port = (named or ports)[0].get("port", 0) if ports else 0
        for endpoint in (item.get("endpoints") or []) if port else []:
            conditions, host = endpoint.get("conditions") or {}, endpoint["addresses"][0]
            if conditions.get("ready") is not False and not conditions.get("terminating"):
                by_pod.setdefault((endpoint.get("targetRef") or {}).get("name", host), join_address(host, port))
    return sorted(set(by_pod.values()))


def pod_state(pod: Any) -> tuple[str, str]:
    """The word that `kubectl get pods` would show, and the details."""
    status, name = pod.get("status") or {}, pod["metadata"]["name"]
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
