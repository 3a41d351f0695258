"""Scales a Kubernetes Deployment for a run, if `max_replicas` allows it, and back afterwards."""

from __future__ import annotations

import atexit
import logging
import uuid
from typing import TYPE_CHECKING

from bridge.extras import import_with_extra
from bridge.settings import Settings
from sim_protocol.errors import ConfigError

if TYPE_CHECKING:
    from bridge.targets.k8s.scaler import Scaler

log = logging.getLogger("bridge.autoconfigure")

_scalers: dict[str, Scaler] = {}


def is_kubernetes(settings: Settings) -> bool:
    """Whether the target is a `k8s://` one."""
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
    """Asks for the pods that training can use, or says how to if `max_replicas` is not set."""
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
    """Ends a run's scaling. A ticket that is unknown, or already used, is ignored."""
    if scaler := _scalers.pop(ticket, None):
        scaler.restore()
