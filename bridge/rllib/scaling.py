"""Scales a Kubernetes Deployment for a run, if `max_replicas` allows it, and back afterwards."""

from __future__ import annotations

import atexit
import logging
import math
from typing import Any

from bridge.extras import import_with_extra
from bridge.settings import Settings
from sim_protocol.errors import ConfigError

log = logging.getLogger("bridge.autoconfigure")

_scalers: dict[str, Any] = {}


def is_kubernetes(settings: Settings) -> bool:
    return settings.target.lower().startswith("k8s://")


def scale_up(settings: Settings, replicas: int) -> None:
    if not settings.max_replicas:
        return
    if not is_kubernetes(settings):
        raise ConfigError("`max_replicas` needs a k8s:// target")
    if settings.target not in _scalers:
        _scalers[settings.target] = import_with_extra("bridge.targets.k8s_scaler", "k8s").Scaler(settings.target)
        atexit.register(scale_back, settings.target)
    _scalers[settings.target].raise_to(min(replicas, settings.max_replicas))


def fit_replicas(settings: Settings, instances: int, per_pod: int, ready_pods: int) -> int:
    replicas = math.ceil(instances / per_pod)
    scale_up(settings, replicas)
    if not settings.max_replicas and replicas > ready_pods:
        command = import_with_extra("bridge.targets.k8s_scaler", "k8s").scale_command(settings.target, replicas)
        log.info(
            "training could use %d pods, and %d are ready. Set `max_replicas`, or run: %s",
            replicas,
            ready_pods,
            command,
        )
    return replicas


def scale_back(target: Any) -> None:
    if scaler := _scalers.pop(str(target).strip(), None):
        scaler.restore()
