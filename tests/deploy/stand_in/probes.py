"""A container's gRPC probes."""

import time

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.helpers import channel


class Probe:
    """Keeps to a probe's period, timeout and threshold. A probe that the container lacks passes."""

    def __init__(self, spec, host):
        self._spec = spec
        self._host = host
        self._due = 0.0
        self._failures = 0
        self.has_passed = spec is None

    @property
    def has_failed(self):
        return self._spec is not None and self._failures >= self._spec["failureThreshold"]

    def run_if_due(self):
        if self._spec is None or time.monotonic() < self._due:
            return
        self._due = time.monotonic() + self._spec["periodSeconds"]
        if self._is_serving():
            self._failures = 0
            self.has_passed = True
        else:
            self._failures += 1

    def _is_serving(self):
        request = health_pb2.HealthCheckRequest(service=self._spec["grpc"].get("service"))
        with channel(f"{self._host}:{self._spec['grpc']['port']}", ("grpc.use_local_subchannel_pool", 1)) as opened:
            try:
                answer = health_pb2_grpc.HealthStub(opened).Check(request, timeout=self._spec["timeoutSeconds"])
            except grpc.RpcError:
                return False
        return answer.status == answer.SERVING


class Probes:
    def __init__(self, container_spec, host):
        self._startup, self._readiness, self._liveness = (
            Probe(container_spec.get(f"{kind}Probe"), host) for kind in ("startup", "readiness", "liveness")
        )

    def run_those_due(self):
        if not self._startup.has_passed:
            self._startup.run_if_due()
        if self._startup.has_passed:
            self._readiness.run_if_due()
            self._liveness.run_if_due()

    @property
    def is_ready(self):
        return self._startup.has_passed and self._readiness.has_passed and not self._readiness.has_failed

    @property
    def is_dead(self):
        return self._startup.has_failed or self._liveness.has_failed
