"""Scales the Deployment behind a Service, keeps it there, and puts it back.

The original count is kept in a ConfigMap, so it survives a killed trainer. An annotation would
take the right to patch the Deployment, and with it the right to run any image.
"""

from __future__ import annotations

import itertools
import logging
import threading
import time
import uuid
from typing import Mapping

from bridge.targets.k8s.api import Cluster
from bridge.targets.k8s.fleet import find_deployment, read_fleet
from bridge.targets.k8s.room import Room
from sim_protocol.errors import RemoteSimError
from sim_protocol.log_throttle import ThrottledLog

log = logging.getLogger("bridge.autoconfigure")

_RENEW_S = 2.0
# Each review lists the pods, which is dearer than a renewal.
_RENEWALS_PER_REVIEW = 3
# The keys of the ConfigMap.
_ORIGINAL = "original"
_LIMIT = "limit"
_RUN_PREFIX = "run."


class Scaler:
    """One run's hold on a Deployment's size, until `restore`."""

    def __init__(self, target: str) -> None:
        self._cluster = Cluster(target)
        self._run = _RUN_PREFIX + uuid.uuid4().hex
        self._deployment = _deployment_name(self._cluster)
        self._record = f"{self._cluster.service}-scale"
        self._wanted = 0
        self._room = Room()
        self._lock = threading.Lock()
        self._warn = ThrottledLog(log, logging.WARNING, burst=1, period_s=300)
        self._write({_ORIGINAL: self._read().get(_ORIGINAL, str(self._replicas())), self._run: "0"})
        self._done = threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    def raise_to(self, replicas: int) -> None:
        """Asks for that many pods, or as many as there is room for. More may stay, for another run."""
        with self._lock:
            self._wanted = replicas
            self._raise(self._read(), logging.INFO)

    def restore(self) -> None:
        """Scales back, unless another run is still alive."""
        self._done.set()
        self._keeper.join(15)
        try:
            self._write({self._run: None})
            record = self._read()
            if any(key.startswith(_RUN_PREFIX) for key in record):
                time.sleep(3 * _RENEW_S)
                if self._read().items() - record.items():
                    return
            if _ORIGINAL in record:
                self._scale(int(record[_ORIGINAL]))
                self._write(dict.fromkeys(record))
        except RemoteSimError as error:
            log.warning("the Deployment %s was not scaled back; the next run will do it: %s", self._deployment, error)

    def _keep(self) -> None:
        for count in itertools.count(1):
            if self._done.wait(_RENEW_S):
                return
            try:
                # A count that rises tells other runs that this one lives, whatever their clocks say.
                self._write({self._run: str(count)})
                if count % _RENEWALS_PER_REVIEW == 0:
                    with self._lock:
                        self._review()
            except RemoteSimError as error:
                self._warn(f"the Deployment {self._deployment} cannot be kept at {self._wanted} pods: {error}")

    def _review(self) -> None:
        """Gives up pods that have no room, and asks again for those that were taken away."""
        record = self._read()
        fleet = read_fleet(self._cluster)
        limit = int(record[_LIMIT]) if _LIMIT in record else None
        new_limit = self._room.next_limit(limit, fleet, time.monotonic())
        if new_limit == limit:
            self._raise(record, logging.WARNING)
        elif new_limit is None:
            self._write({_LIMIT: None})
            self._raise({}, logging.INFO)
        # The pods that the user had asked for are not this run's to give up.
        elif (kept := max(new_limit, int(record.get(_ORIGINAL, 0)), 1)) < fleet.replicas:
            self._write({_LIMIT: str(kept)})
            self._scale(kept)
            given_up = fleet.replicas - kept
            log.warning(
                "%d of %d servers cannot be used, and are given up for now: %s",
                given_up,
                fleet.replicas,
                fleet.obstacle,
            )

    def _raise(self, record: Mapping[str, str], level: int) -> None:
        replicas = min(self._wanted, int(record.get(_LIMIT, self._wanted)))
        if replicas > (current := self._replicas()) and not self._done.is_set():
            log.log(level, "scaling the Deployment %s from %d to %d pods", self._deployment, current, replicas)
            self._scale(replicas)

    def _replicas(self) -> int:
        return self._cluster.call("get", "deployments/scale", name=self._deployment)["spec"].get("replicas", 0)

    def _read(self) -> dict[str, str]:
        return self._cluster.call("get", "configmaps", name=self._record).get("data") or {}

    def _write(self, data: Mapping[str, str | None]) -> None:
        self._cluster.call("patch", "configmaps", name=self._record, body={"data": data})

    def _scale(self, replicas: int) -> None:
        self._cluster.call("patch", "deployments/scale", name=self._deployment, body={"spec": {"replicas": replicas}})


def _deployment_name(cluster: Cluster) -> str:
    return find_deployment(cluster, cluster.selector())["metadata"]["name"]


def scale_command(target: str, replicas: int) -> str:
    """The command by which a user would scale the target's Deployment."""
    cluster = Cluster(target)
    try:
        name = _deployment_name(cluster)
    except RemoteSimError:  # Advice must not need more rights than training does.
        name = cluster.service
    return f"kubectl scale -n {cluster.namespace} deployment/{name} --replicas={replicas}"
