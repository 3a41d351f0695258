"""Scales the Deployment behind a Service, and puts it back.

The original count is kept in a ConfigMap, so it survives a killed trainer. An annotation would
take the right to patch the Deployment, and with it the right to run any image.
"""

from __future__ import annotations

import contextlib
import itertools
import logging
import threading
import time
import uuid
from typing import Any

from bridge.targets.k8s.api import Cluster
from sim_protocol.errors import ConfigError, RemoteSimError

log = logging.getLogger("bridge.autoconfigure")


_RENEW_S = 2.0
_RUN_PREFIX = "run."


class Scaler:
    def __init__(self, target: str) -> None:
        self._cluster, self._run = Cluster(target), _RUN_PREFIX + uuid.uuid4().hex
        self._deployment = _find_deployment(self._cluster)
        self._record = f"{self._cluster.service}-scale"
        self._write(**{"original": self._read().get("original", str(self._replicas())), self._run: "0"})
        self._done = threading.Event()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()

    def _renew(self) -> None:
        """A count that rises tells other runs that this one lives, whatever their clocks say."""
        for count in itertools.count(1):
            if self._done.wait(_RENEW_S):
                return
            with contextlib.suppress(RemoteSimError):
                self._write(**{self._run: str(count)})

    def raise_to(self, replicas: int) -> None:
        """Never lowers the count, since another run may be using the pods."""
        if replicas > (current := self._replicas()):
            log.info("scaling the Deployment %s from %d to %d pods", self._deployment, current, replicas)
            self._scale(replicas)

    def restore(self) -> None:
        """Scales back, unless another run is still alive."""
        self._done.set()
        self._renewer.join(15)
        try:
            self._write(**{self._run: None})
            record = self._read()
            if any(key.startswith(_RUN_PREFIX) for key in record):
                time.sleep(3 * _RENEW_S)
                if self._read().items() - record.items():
                    return
            if "original" in record:
                self._scale(int(record["original"]))
                self._write(**dict.fromkeys(record))
        except RemoteSimError as error:
            log.warning("the Deployment %s was not scaled back; the next run will do it: %s", self._deployment, error)

    def _replicas(self) -> int:
        return int(self._cluster.call("get", "deployments/scale", name=self._deployment)["spec"].get("replicas", 0))

    def _read(self) -> dict[str, str]:
        return self._cluster.call("get", "configmaps", name=self._record).get("data") or {}

    def _write(self, **data: Any) -> None:
        self._cluster.call("patch", "configmaps", name=self._record, body={"data": data})

    def _scale(self, replicas: int) -> None:
        self._cluster.call("patch", "deployments/scale", name=self._deployment, body={"spec": {"replicas": replicas}})


def _find_deployment(cluster: Cluster) -> str:
    selector = cluster.selector().items()
    names = [
        item["metadata"]["name"]
        for item in cluster.call("list", "deployments")["items"]
        if selector and selector <= (item["spec"]["template"]["metadata"].get("labels") or {}).items()
    ]
    if len(names) != 1:
        raise ConfigError(f"`max_replicas` needs one Deployment behind the Service {cluster.service}, not {names}")
    return str(names[0])


def scale_command(target: str, replicas: int) -> str:
    cluster = Cluster(target)
    try:
        name = _find_deployment(cluster)
    except RemoteSimError:  # Advice must not need more rights than training does.
        name = cluster.service
    return f"kubectl scale -n {cluster.namespace} deployment/{name} --replicas={replicas}"
