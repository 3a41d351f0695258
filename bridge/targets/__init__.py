"""One module for each way to find servers."""

from __future__ import annotations

import os
import threading

from bridge.extras import import_with_extra
from bridge.settings import Settings, unknown_key
from bridge.targets.base import Target
from bridge.targets.dns import DnsTarget
from bridge.targets.local import LocalTarget
from bridge.targets.static import StaticTarget
from sim_protocol.transport.auth import read_token

_in_use: dict[tuple[object, ...], Target] = {}
_lock = threading.RLock()


def open_target(settings: Settings) -> Target:
    """Envs in one process share a target, and so its servers. Pair with `release_target`."""
    access = (read_token(settings.token_file), settings.tls_cert)
    key = (os.getpid(), settings.target, settings.environment, settings.mounts, settings.simulator_log, access)
    with _lock:
        if key not in _in_use:
            _in_use[key] = _create(settings)
        _in_use[key].users += 1
        return _in_use[key]


def release_target(target: Target) -> None:
    with _lock:
        target.users -= 1
        if target.users:
            return
        del _in_use[next(key for key, known in _in_use.items() if known is target)]
    target.close()


def _create(settings: Settings) -> Target:
    scheme, separator, rest = settings.target.partition("://")
    if not separator:
        return StaticTarget(settings.target, settings)
    kinds = {
        "local": lambda: LocalTarget,
        "dns": lambda: DnsTarget,
        "docker": lambda: import_with_extra("bridge.targets.docker", "docker").DockerTarget,
        "k8s": lambda: import_with_extra("bridge.targets.k8s.target", "k8s").K8sTarget,
    }
    if scheme.lower() not in kinds:
        raise unknown_key(scheme, kinds, "the scheme of the target (write a running server as host:port)")
    return kinds[scheme.lower()]()(rest, settings)
