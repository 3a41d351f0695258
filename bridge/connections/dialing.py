"""Makes a client's gRPC calls, and turns their failures into errors that name the server."""

from __future__ import annotations

import contextlib
import queue
import threading
from typing import Iterator, TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from bridge.connections import direct
from bridge.settings import Settings
from bridge.targets.base import Target
from sim_protocol.errors import (
    CapacityError,
    ConfigError,
    NoServerError,
    ProtocolError,
    RemoteSimError,
    SimulatorStartError,
)
from sim_protocol.files import read_file
from sim_protocol.transport.addresses import is_loopback
from sim_protocol.transport.auth import find_token
from sim_protocol.transport.grpc_call import Call, CallFailedError, CallSpec, open_channel, start_call
from sim_protocol.transport.grpc_options import GRPC_OPTIONS, SERVICE, keep_large_buffers
from sim_protocol.v1 import simulator_pb2 as pb

Reply = TypeVar("Reply", bound=Message)

_OPTIONS: list[tuple[str, int | str]] = [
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


class Question:
    """A unary call that is under way."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._outcome: queue.SimpleQueue[bytes | CallFailedError] = queue.SimpleQueue()
        threading.Thread(target=self._await_reply, daemon=True).start()

    def _await_reply(self) -> None:
        with contextlib.closing(self._call):
            try:
                self._outcome.put(b"".join(self._call.replies()))
            except CallFailedError as failure:
                self._outcome.put(failure)

    def outcome(self, timeout_s: float | None = None) -> bytes | CallFailedError | None:
        """The serialized reply, or how the call failed. None if it is still under way by then."""
        with contextlib.suppress(queue.Empty):
            return self._outcome.get(timeout=timeout_s)
        return None

    def close(self) -> None:
        self._call.cancel()


class Dialer:
    """Holds the credentials for a target's servers."""

    def __init__(self, settings: Settings, target: Target | None) -> None:
        keep_large_buffers()
        self.silence_s = settings.heartbeat_timeout_s
        self._target = target
        self._has_token_file = bool(settings.token_file)
        # A data connection is not encrypted.
        self._may_go_direct = not (settings.grpc_only or settings.tls_ca)
        self._options = list(_OPTIONS)
        self._tls = None
        if settings.tls_ca:
            files = {name: getattr(settings, name) for name in ("tls_ca", "tls_key", "tls_cert")}
            self._tls = tuple(read_file(path, name) if path else None for name, path in files.items())
        if settings.tls_server_name:
            self._options.append(("grpc.ssl_target_name_override", settings.tls_server_name))

    def channel(self, address: str) -> grpc.Channel:
        return open_channel(self._spec(address, "", None))

    def _spec(self, address: str, method: str, timeout_s: float | None) -> CallSpec:
        return CallSpec(address, f"/{SERVICE}/{method}", self._options, self._tls, self._metadata(address), timeout_s)

    def _metadata(self, address: str) -> tuple[tuple[str, str], ...]:
        """The token for that server. One that the server made itself wins over one from the environment."""
        token = self._target.token if self._target else None
        if self._target and not (self._has_token_file or self._target.is_owned):
            token = find_token(address) or token
        return (("authorization", f"Bearer {token}"),) if token else ()

    def run(self, address: str, requests: Iterator[bytes]) -> Call:
        """Opens the stream."""
        return start_call(self._spec(address, "Run", None), requests)

    def ask(self, address: str, method: str, request: Message, timeout_s: float) -> Question:
        """Starts a unary call."""
        return Question(start_call(self._spec(address, method, timeout_s), iter([request.SerializeToString()])))

    def statuses(self, addresses: list[str], timeout_s: float) -> dict[str, pb.Status | RemoteSimError]:
        """Asks all those servers for their status at once."""
        questions = {address: self.ask(address, "GetStatus", pb.StatusRequest(), timeout_s) for address in addresses}
        return {address: read_outcome(each.outcome(), pb.Status, address) for address, each in questions.items()}

    def probe(self, address: str, greeting: pb.Heartbeat) -> direct.Probe | None:
        """Looks for a direct way to a server's workers, if it offers one and that may be used."""
        if not (self._may_go_direct and self._target and greeting.HasField("data_port")):
            return None
        tcp = self._target.data_addresses(address, greeting.port, greeting.data_port.port)
        return direct.probe(address, greeting.data_port, tcp, is_near=is_loopback(address.rpartition(":")[0]))


def read_outcome(outcome: bytes | CallFailedError | None, kind: type[Reply], address: str) -> Reply | RemoteSimError:
    """A question's reply as a message of that kind, or the error that its failure stands for."""
    if isinstance(outcome, CallFailedError):
        return error_from_call(outcome, address)
    try:
        return kind.FromString(outcome or b"")
    except DecodeError as error:
        return ProtocolError(f"{address}: a reply is unreadable: {error}")


def error_from_call(failure: CallFailedError, address: str) -> RemoteSimError:
    """The error that a failed call stands for."""
    code, details = failure.args
    kind = _ERRORS.get(code, NoServerError)
    details = details or code.name
    if kind is SimulatorStartError:
        return kind(f"the simulator on {address} cannot start:\n{details}")
    if code is grpc.StatusCode.UNIMPLEMENTED:
        details = f"this server does not offer that ({details})"
    details = details.rpartition("last error: ")[2]
    if "Socket closed" in details or "end of" in details.lower():
        details += " (it has stopped, or it expects TLS: see `tls_ca`)"
    return kind(f"{address}: {details}")
