"""The gRPC methods: who may call them, and which status each error becomes."""

from __future__ import annotations

import hmac
import threading
from typing import Iterator

import grpc

from sim_protocol.errors import CapacityError, ProtocolError, SimulatorStartError
from sim_protocol.limits import MAX_STREAMS
from sim_protocol.transport.auth import TOKEN_VARIABLE
from sim_protocol.transport.grpc_options import SERVICE
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server import platform
from sim_server.server.describe import Describer
from sim_server.server.session import Session
from sim_server.server.shared import Shared

# Status details travel in a header, percent-encoded; gRPC drops headers past 8 KiB.
_DETAILS_BYTES = 2400
# Kept free for the clients that are there.
_SPARE_DESCRIPTORS = 40


class Service:
    """The `Simulator` service of simulator.proto."""

    def __init__(self, shared: Shared, token: str | None) -> None:
        self._shared = shared
        self._credential = f"Bearer {token}".encode() if token else None
        self.describer = Describer(shared)
        self._sessions: dict[object, Session] = {}
        # Long calls are counted, so that threads are always left for health checks.
        self._long_calls = threading.Semaphore(MAX_STREAMS)

    def handler(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        methods: dict[str, grpc.RpcMethodHandler] = {
            "Describe": unary(self._describe, pb.Setup.FromString, pb.Description.SerializeToString),
            "GetStatus": unary(self._status, pb.StatusRequest.FromString, pb.Status.SerializeToString),
            "Run": grpc.stream_stream_rpc_method_handler(self._run),
        }
        return grpc.method_handlers_generic_handler(SERVICE, methods)

    def end_sessions(self) -> None:
        for session in list(self._sessions.values()):
            session.end()

    def _authorize(self, context: grpc.ServicerContext) -> None:
        shown = str(dict(context.invocation_metadata()).get("authorization", ""))
        if self._credential and not hmac.compare_digest(shown.encode(), self._credential):
            problem = "the token is wrong" if shown else "it needs a token"
            context.abort(grpc.StatusCode.UNAUTHENTICATED, f"{problem}; set {TOKEN_VARIABLE} or `token_file`")

    def _begin_long_call(self, context: grpc.ServicerContext) -> None:
        self._authorize(context)
        if platform.spare_descriptors() < _SPARE_DESCRIPTORS:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "it is at its limit of open files")
        if not self._long_calls.acquire(blocking=False):
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, f"it already serves its limit of {MAX_STREAMS} streams")

    def _describe(self, setup: pb.Setup, context: grpc.ServicerContext) -> pb.Description:
        self._begin_long_call(context)
        try:
            return self.describer.describe(setup, context.is_active)
        except SimulatorStartError as error:
            details = str(error).encode()[-_DETAILS_BYTES:].decode(errors="ignore")
            context.abort(grpc.StatusCode.FAILED_PRECONDITION, details)
        except CapacityError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        finally:
            self._long_calls.release()

    def _status(self, request: pb.StatusRequest, context: grpc.ServicerContext) -> pb.Status:
        self._authorize(context)
        return self._shared.stats.status()

    def _run(self, requests: Iterator[bytes], context: grpc.ServicerContext) -> Iterator[bytes]:
        self._begin_long_call(context)
        try:
            session = Session(self._shared, self._evict_for)
            self._sessions[session.instances] = session
            context.add_callback(session.end)
            try:
                yield from session.serve(requests)
            finally:
                del self._sessions[session.instances]
        except ProtocolError as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:_DETAILS_BYTES])
        finally:
            self._long_calls.release()

    def _evict_for(self, holder: object) -> None:
        if session := self._sessions.get(self._shared.capacity.who_must_yield_to(holder)):
            session.evict_one()
