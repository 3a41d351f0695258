"""`remote-sim health`, for a container's health check."""

from __future__ import annotations

import click
import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc


@click.command()
@click.option("--port", default=50051, envvar=["REMOTE_SIM_HEALTH_PORT", "REMOTE_SIM_PORT"], help="A port without TLS.")
def health(port: int) -> None:
    """Exit with 0 if the server on this machine takes new episodes."""
    with grpc.insecure_channel(f"127.0.0.1:{port}", [("grpc.enable_http_proxy", 0)]) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
        except grpc.RpcError as error:
            raise click.ClickException(f"no answer on port {port}: {error.details()}") from None
    if answer.status != answer.SERVING:
        raise click.ClickException("the server is shutting down")
