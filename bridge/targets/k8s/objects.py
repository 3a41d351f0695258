"""The fields of Kubernetes objects that remote-sim reads, under the API's own names."""

from __future__ import annotations

from typing import TypedDict


class Metadata(TypedDict, total=False):
    name: str
    labels: dict[str, str]
    resourceVersion: str
    deletionTimestamp: str


class Condition(TypedDict, total=False):
    type: str
    status: str
    reason: str
    message: str


class StateDetails(TypedDict, total=False):
    reason: str
    message: str
    exitCode: int


class ContainerStatus(TypedDict, total=False):
    state: dict[str, StateDetails]
    lastState: dict[str, StateDetails]


class Status(TypedDict, total=False):
    phase: str
    message: str
    readyReplicas: int
    conditions: list[Condition]
    initContainerStatuses: list[ContainerStatus]
    containerStatuses: list[ContainerStatus]


class PodTemplate(TypedDict):
    metadata: Metadata


class Spec(TypedDict, total=False):
    replicas: int
    selector: dict[str, str]
    template: PodTemplate
    nodeName: str


class Port(TypedDict, total=False):
    name: str
    port: int


class Endpoint(TypedDict, total=False):
    addresses: list[str]
    conditions: dict[str, bool]
    targetRef: Metadata


class Resource(TypedDict, total=False):
    """A Pod, Service, Deployment, Scale, ConfigMap or EndpointSlice, or a list of them."""

    metadata: Metadata
    spec: Spec
    status: Status
    data: dict[str, str]
    addressType: str
    ports: list[Port]
    endpoints: list[Endpoint]
    items: list[Resource]


class Event(TypedDict):
    """One change that a watch reports."""

    type: str
    object: Resource
