"""Reads how the Deployment behind a Service and its pods are doing."""

from __future__ import annotations

from typing import NamedTuple

from bridge.targets.k8s.api import Cluster
from bridge.targets.k8s.objects import Resource
from sim_protocol.errors import ConfigError


class Fleet(NamedTuple):
    """A Deployment's pods at one moment."""

    replicas: int
    # Pods that have a node, and those among them that are on their way out.
    placed: int
    leaving: int
    # Why the API server or the scheduler takes no more pods. It is empty if nothing is held up.
    obstacle: str
    is_refused: bool = False


def find_deployment(cluster: Cluster, selector: dict[str, str]) -> Resource:
    """The Deployment whose pods a Service's selector matches.

    Raises:
        ConfigError: unless there is exactly one.
    """
    found = [
        item
        for item in cluster.call("list", "deployments")["items"]
        if selector and selector.items() <= (item["spec"]["template"]["metadata"].get("labels") or {}).items()
    ]
    if len(found) != 1:
        names = [item["metadata"]["name"] for item in found]
        raise ConfigError(f"`max_replicas` needs one Deployment behind the Service {cluster.service}, not {names}")
    return found[0]


def read_fleet(cluster: Cluster) -> Fleet:
    """Asks the API server."""
    selector = cluster.selector()
    deployment = find_deployment(cluster, selector)
    pods = [pod for pod in cluster.pods(selector) if pod["status"].get("phase") not in ("Failed", "Succeeded")]
    placed = [pod for pod in pods if pod["spec"].get("nodeName")]
    obstacles = [refusal(deployment), *(_message(pod, "PodScheduled", "False") for pod in pods)]
    return Fleet(
        replicas=deployment["spec"].get("replicas", 0),
        placed=len(placed),
        leaving=sum("deletionTimestamp" in pod["metadata"] for pod in placed),
        obstacle=next(filter(None, obstacles), ""),
        is_refused=bool(refusal(deployment)),
    )


def refusal(deployment: Resource) -> str:
    """Why the API server refuses to make the Deployment's pods, as for a quota, or an empty text."""
    return _message(deployment, "ReplicaFailure", "True")


def _message(resource: Resource, kind: str, status: str) -> str:
    for condition in (resource.get("status") or {}).get("conditions") or ():
        if (condition["type"], condition["status"]) == (kind, status):
            return condition.get("message") or condition.get("reason", kind)
    return ""
