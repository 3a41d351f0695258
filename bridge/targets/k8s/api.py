"""The calls that remote-sim makes to a Kubernetes API server, as plain JSON, with errors that say why."""

from __future__ import annotations

import json
import os
import re
from typing import Iterator

import urllib3
from kubernetes import client, config
from kubernetes.watch.watch import iter_resp_lines

from bridge.targets.k8s.objects import Event, Resource
from sim_protocol.errors import ConfigError, NoServerError

_REQUEST_S = 5
_NAME = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"


class NotFoundError(NoServerError):
    """The API server knows no such object."""


class Cluster:
    """One Service, reached with the kubeconfig that KUBECONFIG names, the pod's credentials, or ~/.kube/config."""

    def __init__(self, target: str) -> None:
        text = target.rpartition("://")[2].strip().strip("/")
        if not re.fullmatch(f"{_NAME}/{_NAME}", text):
            raise ConfigError(f"write a Kubernetes target as k8s://namespace/service, not k8s://{text}")
        self.namespace, self.service = text.split("/")
        settings = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and "KUBECONFIG" not in os.environ:
                config.load_incluster_config(settings)
            else:
                config.load_kube_config(os.environ.get("KUBECONFIG"), client_configuration=settings)
        except (config.ConfigException, OSError) as error:
            raise ConfigError(f"there are no Kubernetes credentials: {error}") from None
        settings.retries = False
        self._client = client.ApiClient(settings)
        self._apis = {
            "": client.CoreV1Api(self._client),
            "apps": client.AppsV1Api(self._client),
            "discovery.k8s.io": client.DiscoveryV1Api(self._client),
        }

    def call(self, verb: str, resource: str, **arguments: object) -> Resource:
        """Makes one request in the Service's namespace."""
        response = self._request(verb, resource, **arguments, _request_timeout=_REQUEST_S)
        try:
            return json.loads(response.data)
        except (urllib3.exceptions.HTTPError, ValueError) as error:
            raise NoServerError(f"the Kubernetes API server broke off its answer: {error}") from None

    def watch(self, resource: str, seconds: int, **arguments: object) -> Iterator[Event]:
        """Ends after `seconds`, even if the connection has gone silent, or when the watch has expired."""
        response = self._request(
            "watch",
            resource,
            **arguments,
            watch=True,
            timeout_seconds=seconds,
            _request_timeout=(_REQUEST_S, seconds + 2),
        )
        try:
            for line in filter(None, iter_resp_lines(response)):
                event = json.loads(line)
                if event["type"] == "ERROR":
                    return
                yield event
        except (urllib3.exceptions.HTTPError, ValueError):
            return
        finally:
            response.close()

    def _request(self, verb: str, resource: str, **arguments: object) -> urllib3.HTTPResponse:
        group, method = _RESOURCES[resource]
        prefix = {"get": "read", "watch": "list"}.get(verb, verb)
        try:
            response = getattr(self._apis[group], f"{prefix}_namespaced_{method}")(
                namespace=self.namespace, **arguments, _preload_content=False
            )
            status = response.status
            body = b"" if 200 <= status < 300 else response.data
        except client.ApiException as error:
            status = error.status
            body = error.body
        except urllib3.exceptions.HTTPError as error:
            raise NoServerError(f"the Kubernetes API server cannot be reached: {error}") from None
        # Admission rules, such as a webhook or a policy, answer with 403 too.
        if status == 403 and f"cannot {verb} resource" in _message(body):
            raise ConfigError(
                f"these credentials lack an RBAC rule in the namespace {self.namespace}: "
                f'apiGroups: ["{group}"], resources: ["{resource}"], verbs: ["{verb}"]'
            )
        if status == 401:
            raise ConfigError("the Kubernetes API server does not accept these credentials")
        if status == 404:
            kind = "Service" if resource == "services" else method.replace("_", " ")
            raise NotFoundError(f"there is no {kind} {arguments.get('name')} in the namespace {self.namespace}")
        if not 200 <= status < 300:
            raise NoServerError(f"the Kubernetes API server answered {verb} {resource} with {status}: {_message(body)}")
        return response

    def selector(self) -> dict[str, str]:
        """The labels of the Service's pods."""
        return self.call("get", "services", name=self.service)["spec"].get("selector") or {}

    def pods(self, selector: dict[str, str]) -> list[Resource]:
        """The pods with those labels. An empty selector matches none, as in a Service."""
        return self.call("list", "pods", label_selector=selector_text(selector))["items"] if selector else []


def selector_text(selector: dict[str, str]) -> str:
    """Labels as `kubectl -l` takes them."""
    return ",".join(f"{key}={value}" for key, value in selector.items())


def _message(body: str | bytes | None) -> str:
    try:
        return str(json.loads(body or "")["message"])
    except (ValueError, KeyError, TypeError):
        return "no reason was given"


_RESOURCES = {
    "services": ("", "service"),
    "pods": ("", "pod"),
    "configmaps": ("", "config_map"),
    "deployments": ("apps", "deployment"),
    "deployments/scale": ("apps", "deployment_scale"),
    "endpointslices": ("discovery.k8s.io", "endpoint_slice"),
}
