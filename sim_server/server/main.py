"""A server's life: check the simulator, listen, drain on SIGTERM, and leave nothing behind."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sim_protocol.errors import ConfigError, SimulatorStartError
from sim_protocol.limits import MAX_STREAMS
from sim_protocol.transport.addresses import is_loopback, join_address
from sim_protocol.transport.auth import OWNER_VARIABLE, TOKEN_VARIABLE
from sim_protocol.transport.grpc_options import GRPC_OPTIONS, SERVICE, keep_large_buffers
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.options import Hosting, Listening
from sim_server.processes.worker_process import CLOSE_S, TERMINATE_S
from sim_server.server.service import Service

log = logging.getLogger(__name__)

LIVENESS_SERVICE = "liveness"
_START_S = 3600
_TICK_S = 0.1
_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second server would share an occupied port without an error.
    # gRPC answers pings without Python, so these find a vanished client but spare a busy one.
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
    # Accepts clients that send pings of their own.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
]


def serve(
    hosting: Hosting, listening: Listening, *, grace_s: float, is_owned: bool, on_ready: Callable[[str], None]
) -> None:
    """Runs until SIGTERM has drained it, or until Ctrl-C or its owner's end stops it at once."""
    _check_access(listening)
    for secret in (TOKEN_VARIABLE, OWNER_VARIABLE):
        os.environ.pop(secret, None)  # Simulators have no use for these, and might print them.
    _raise_descriptor_limit()
    keep_large_buffers()
    service = Service(hosting, listening.token)
    stop_at = float("inf")

    def stop_after(seconds: float) -> None:
        """Runs as a signal handler, so it takes no lock: the thread that it interrupts may hold that one."""
        nonlocal stop_at
        stop_at = min(stop_at, time.monotonic() + seconds)
        service.seats.draining = True

    signal.signal(signal.SIGTERM, lambda *_: stop_after(grace_s))
    signal.signal(signal.SIGINT, lambda *_: stop_after(0))
    if is_owned:
        threading.Thread(target=_await_end_of_input, args=(lambda: stop_after(0),), daemon=True).start()

    with contextlib.ExitStack() as cleanup:
        cleanup.callback(service.launcher.janitor.finish)
        # An owner asks for the description at once, with the `init` that the simulator may need.
        if not is_owned:
            log.info("building one %s, to check it and to read its spaces", hosting.simulator)
            deadline = time.monotonic() + _START_S
            try:
                service.describer.describe(
                    pb.Setup(), lambda: not service.seats.draining and time.monotonic() < deadline
                )
            except SimulatorStartError as error:
                if service.seats.draining:
                    return
                raise SimulatorStartError(f"{hosting.simulator} cannot start:\n{error}") from None
        healthy = health.HealthServicer()
        for name in ("", SERVICE, LIVENESS_SERVICE):
            healthy.set(name, health_pb2.HealthCheckResponse.SERVING)
        address = _listen(service, healthy, listening, cleanup)
        log.info("serving %s on %s, capacity %d", hosting.simulator, address, hosting.capacity)
        on_ready(address)

        while not service.seats.draining:
            time.sleep(_TICK_S)
            service.stats.tick()
            _reap_orphans()
        for name in ("", SERVICE):
            healthy.set(name, health_pb2.HealthCheckResponse.NOT_SERVING)
        log.info("stopping; %d instances may finish their episodes", service.seats.used)
        _wait_until(lambda: not service.seats.used or time.monotonic() >= stop_at)
        service.end_sessions()
        deadline = time.monotonic() + CLOSE_S + TERMINATE_S + 1
        _wait_until(lambda: not service.seats.used or time.monotonic() >= deadline)


def _check_access(listening: Listening) -> None:
    if bool(listening.tls_cert) != bool(listening.tls_key) or (listening.tls_ca and not listening.tls_cert):
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    if not (is_loopback(listening.host) or listening.token or listening.tls_ca or listening.insecure):
        raise ConfigError(
            f"anyone who reaches {listening.host} could use this simulator. Set {TOKEN_VARIABLE} or "
            "--token-file, require client certificates with --tls-ca, or pass --insecure"
        )


def _listen(service: Service, healthy: Any, listening: Listening, cleanup: contextlib.ExitStack) -> str:
    def start(port: int, handlers: list[Any], threads: int, credentials: Any) -> str:
        server = grpc.server(ThreadPoolExecutor(threads), handlers, options=_OPTIONS)
        health_pb2_grpc.add_HealthServicer_to_server(healthy, server)
        if handlers:
            reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], server)
        wanted = join_address(listening.host, port)
        try:
            port = server.add_secure_port(wanted, credentials) if credentials else server.add_insecure_port(wanted)
        except RuntimeError:
            more = ", or the TLS files are not a matching PEM certificate and key" if credentials else ""
            raise ConfigError(
                f"cannot listen on {wanted}: the port is in use, or the host is not this one{more}"
            ) from None
        service.port = port if handlers else service.port
        server.start()
        cleanup.callback(lambda: server.stop(0.5).wait(5))
        return join_address(listening.host, port)

    credentials = None
    if listening.tls_cert and listening.tls_key:
        pairs = [(listening.tls_key, listening.tls_cert)]
        credentials = grpc.ssl_server_credentials(pairs, listening.tls_ca, bool(listening.tls_ca))
    if listening.metrics_port is not None:
        registry = prometheus_client.CollectorRegistry()
        registry.register(service.stats)
        try:
            prometheus_client.start_http_server(listening.metrics_port, listening.host.strip("[]"), registry)
        except OSError as error:
            raise ConfigError(f"cannot serve metrics on port {listening.metrics_port}: {error.strerror}") from None
    address = start(listening.port, [service.handler()], MAX_STREAMS + 32, credentials)
    if listening.health_port is not None:
        start(listening.health_port, [], 4, None)  # Kubernetes' gRPC probes cannot speak TLS.
    return address


def _await_end_of_input(then: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 1024):
            pass
    then()


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.02)


def _reap_orphans() -> None:
    """As a container's first process, the server inherits whatever its simulators leave behind."""
    if sys.platform != "win32" and os.getpid() == 1:
        with contextlib.suppress(ChildProcessError):
            while os.waitpid(-1, os.WNOHANG)[0]:
                pass


def _raise_descriptor_limit() -> None:
    """Each worker takes five descriptors, and the usual soft limit is 1,024."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 65_536)), hard))
