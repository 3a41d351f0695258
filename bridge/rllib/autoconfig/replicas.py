"""Scales a Kubernetes Deployment for a run, if `max_replicas` allows it, and back afterwards."""

from __future__ import annotations

import atexit
import logging
import uuid
from typing import Any

from bridge.extras import import_with_extra
from bridge.settings import Settings
from sim_protocol.errors import ConfigError

log = logging.getLogger("bridge.autoconfigure")

_scalers: dict[str, Any] = {}


def is_kubernetes(settings: Settings) -> bool:
    return settings.target.lower().startswith("k8s://")


def begin(settings: Settings) -> str:
    """Makes sure of one pod, and returns a ticket for the calls below."""
    if not settings.max_replicas:
        return ""
    if not is_kubernetes(settings):
        raise ConfigError("`max_replicas` needs a k8s:// target")
    ticket = uuid.uuid4().hex
    _scalers[ticket] = import_with_extra("bridge.targets.k8s.scaler", "k8s").Scaler(settings.target)
    atexit.register(scale_back, ticket)
    _scalers[ticket].raise_to(1)
    return ticket


def fit_replicas(ticket: str, settings: Settings, replicas: int, ready_pods: int) -> None:
    if settings.max_replicas:
        _scalers[ticket].raise_to(min(replicas, settings.max_replicas))
    elif replicas > ready_pods:
        command = import_with_extra("bridge.targets.k8s.scaler", "k8s").scale_command(settings.target, replicas)
        log.info(
            "training could use %d pods, and %d are ready. Set `max_replicas`, or run: %s",
            replicas,
            ready_pods,
            command,
        )


def scale_back(ticket: str) -> None:
    if scaler := _scalers.pop(ticket, None):
        scaler.restore()
