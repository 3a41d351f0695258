"""Opens gRPC channels, and turns their failures into errors that name the server."""

from __future__ import annotations

from typing import Any

import grpc

from bridge.settings import Settings
from sim_protocol.errors import (
    CapacityError,
    ConfigError,
    NoServerError,
    ProtocolError,
    RemoteSimError,
    SimulatorStartError,
)
from sim_protocol.files import read_file
from sim_protocol.transport.grpc_options import GRPC_OPTIONS, keep_large_buffers

_OPTIONS: list[tuple[str, Any]] = [
    *GRPC_OPTIONS,
    ("grpc.enable_retries", 0),  # A step must never be sent twice.
    ("grpc.enable_http_proxy", 0),
    ("grpc.use_local_subchannel_pool", 1),  # A new channel must not inherit an old one's back-off.
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.max_metadata_size", 64 << 10),
]
_ERRORS: dict[grpc.StatusCode, type[RemoteSimError]] = {
    grpc.StatusCode.UNAUTHENTICATED: ConfigError,
    grpc.StatusCode.FAILED_PRECONDITION: SimulatorStartError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: CapacityError,
    grpc.StatusCode.INVALID_ARGUMENT: ProtocolError,
    grpc.StatusCode.UNIMPLEMENTED: ProtocolError,
}


class Dialer:
    def __init__(self, settings: Settings, token: str | None) -> None:
        keep_large_buffers()
        self.is_grpc_only = settings.grpc_only
        self.metadata = (("authorization", f"Bearer {token}"),) if token else ()
        self._options, self._credentials = list(_OPTIONS), None
        if settings.tls_ca:
            files = {name: getattr(settings, name) for name in ("tls_ca", "tls_key", "tls_cert")}
            pems = [read_file(path, name) if path else None for name, path in files.items()]
            self._credentials = grpc.ssl_channel_credentials(*pems)
        if settings.tls_server_name:
            self._options.append(("grpc.ssl_target_name_override", settings.tls_server_name))

    def channel(self, address: str) -> grpc.Channel:
        # The scheme keeps a host that is called "unix" or "dns" from being read as one.
        if self._credentials:
            return grpc.secure_channel(f"dns:///{address}", self._credentials, self._options)
        return grpc.insecure_channel(f"dns:///{address}", self._options)


def error_from_rpc(error: Any, address: str) -> RemoteSimError:
    kind, details = _ERRORS.get(error.code(), NoServerError), error.details() or error.code().name
    if kind is SimulatorStartError:
        return kind(f"the simulator on {address} cannot start:\n{details}")
    details = details.rpartition("last error: ")[2]
    if "Socket closed" in details or "end of" in details.lower():
        details += " (it has stopped, or it expects TLS: see `tls_ca`)"
    return kind(f"{address}: {details}")
