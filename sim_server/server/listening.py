"""Opens a server's ports: gRPC, the data port, health checks and metrics."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import prometheus_client
from grpc_health.v1 import health, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from sim_protocol.errors import ConfigError
from sim_protocol.limits import MAX_STREAMS
from sim_protocol.transport.addresses import is_loopback, join_address
from sim_protocol.transport.auth import TOKEN_VARIABLE
from sim_protocol.transport.grpc_call import prepare_grpc
from sim_protocol.transport.grpc_options import GRPC_OPTIONS, SERVICE
from sim_server import platform
from sim_server.options import Listening
from sim_server.server.data_port import DataPort, bind_address
from sim_server.server.shared import Shared

log = logging.getLogger(__name__)

_OPTIONS = [
    *GRPC_OPTIONS,
    ("grpc.so_reuseport", 0),  # Or a second server would share an occupied port without an error.
    # Accepts clients that send pings of their own.
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 500),
    ("grpc.http2.max_ping_strikes", 0),
]
# gRPC answers pings without Python, so these find a vanished client but spare a busy one.
_PINGS = [
    ("grpc.keepalive_time_ms", 5_000),
    ("grpc.keepalive_timeout_ms", 15_000),
    ("grpc.http2.ping_timeout_ms", 15_000),
    ("grpc.http2.max_pings_without_data", 0),
]


def with_access_control(listening: Listening, *, is_owned: bool) -> Listening:
    """The options, with a new token if nothing else keeps strangers out. Raises a ConfigError for unsafe ones."""
    if bool(listening.tls_cert) != bool(listening.tls_key) or (listening.tls_ca and not listening.tls_cert):
        raise ConfigError("TLS needs both --tls-cert and --tls-key")
    is_exposed = not is_loopback(listening.host)
    if listening.token and is_exposed and not (listening.tls_cert or is_owned):
        log.warning("without TLS, the token and all steps cross the network in the clear; see --tls-cert")
    if listening.token or listening.tls_ca or listening.insecure:
        return listening
    if is_exposed:
        raise ConfigError(
            f"anyone who reaches {listening.host} could use this simulator. Set {TOKEN_VARIABLE} or "
            "--token-file, require client certificates with --tls-ca, or pass --insecure"
        )
    return dataclasses.replace(listening, token=secrets.token_urlsafe(32))


class Ports:
    """Binds every port at once, so that a mistake shows before anything is served. `start` begins to answer."""

    def __init__(
        self, listening: Listening, shared: Shared, handler: grpc.GenericRpcHandler, *, is_owned: bool
    ) -> None:
        prepare_grpc()
        self._host = listening.host
        self._servers: list[grpc.Server] = []
        self.health = health.HealthServicer()
        # Connections need no token, so they must not be able to take all descriptors.
        most_connections = ("grpc.max_allowed_incoming_connections", min(platform.open_files_limit() // 4, 1 << 14))
        # An owner's end shows on the standard input. Pings would only drop an owner that was suspended.
        self._options = [*_OPTIONS, most_connections, *([] if is_owned else _PINGS)]
        credentials = None
        if listening.tls_cert and listening.tls_key:
            pairs = [(listening.tls_key, listening.tls_cert)]
            credentials = grpc.ssl_server_credentials(pairs, listening.tls_ca, bool(listening.tls_ca))
        shared.port = self._bind(listening.port, [handler], MAX_STREAMS + 32, credentials)
        reflection.enable_server_reflection([SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._servers[0])
        self.address = join_address(listening.host, shared.port)
        if listening.health_port is not None:
            self._bind(listening.health_port, [], 4, None)  # Kubernetes' gRPC probes cannot speak TLS.
        if listening.metrics_port is not None:
            self._serve_metrics(listening.metrics_port, shared)
        # A TLS session cannot be handed to another process, and simulators must not hold the key.
        if credentials is None:
            shared.data_port = DataPort(listening.host, listening.data_port)

    def start(self, cleanup: contextlib.ExitStack) -> None:
        for server in self._servers:
            server.start()
            cleanup.callback(lambda started=server: started.stop(0.5).wait(5))  # type: ignore[misc]

    def _bind(
        self, port: int, handlers: list[grpc.GenericRpcHandler], threads: int, tls: grpc.ServerCredentials | None
    ) -> int:
        server = grpc.server(ThreadPoolExecutor(threads), handlers, options=self._options)
        health_pb2_grpc.add_HealthServicer_to_server(self.health, server)
        self._servers.append(server)
        wanted = join_address(self._host, port)
        try:
            return server.add_secure_port(wanted, tls) if tls else server.add_insecure_port(wanted)
        except RuntimeError:
            more = ", or the TLS files are not a matching PEM certificate and key" if tls else ""
            raise ConfigError(
                f"cannot listen on {wanted}: the port is in use, or the host is not this one{more}"
            ) from None

    def _serve_metrics(self, port: int, shared: Shared) -> None:
        registry = prometheus_client.CollectorRegistry()
        registry.register(shared.stats)
        try:
            prometheus_client.start_http_server(port, bind_address(self._host), registry)
        except OSError as error:
            raise ConfigError(f"cannot serve metrics on port {port}: {error.strerror}") from None
