"""Asks a target's servers what their simulator is like."""

from __future__ import annotations

import contextlib
import logging
import random
import re
import time

import grpc

from bridge.connections.dialing import read_outcome
from bridge.connections.server_connection import ServerConnection
from bridge.connections.server_set import ServerSet
from sim_protocol.errors import ConfigError, NoServerError, ProtocolError, RemoteSimError, SimulatorStartError
from sim_protocol.limits import PROTOCOL_VERSION
from sim_protocol.transport.grpc_call import CallFailedError
from sim_protocol.v1 import simulator_pb2 as pb

log = logging.getLogger(__name__)

_STATUS_S = 2.0
_MOST_TRIED = 3
_SAY_WAITING_S = 10.0


def short_name(simulator: str) -> str:
    """What stays the same however a simulator is named: `sims/boiler.py:Boiler` and `sims.boiler:Boiler` give one."""
    module, _, attribute = simulator.rpartition(":")
    if not attribute.replace(".", "_").isidentifier():  # A Gymnasium id means the same whichever module registers it.
        return attribute
    return f"{re.split(r'[./]', re.sub(r'[.]py$', '', module))[-1]}:{attribute}"


def describe(servers: ServerSet) -> pb.Description:
    """Connects, and asks the emptiest server, or the others if it cannot tell."""
    usable = servers.connect()
    if len(usable) > 1:
        _refuse_mixed_simulators(servers, usable)
    errors: list[RemoteSimError] = []
    for server in sorted(usable, key=lambda each: (-each.free, random.SystemRandom().random()))[:_MOST_TRIED]:
        try:
            description = _describe_at(servers, server)
        except (NoServerError, SimulatorStartError) as error:
            errors.append(error)
            continue
        if description.protocol_version != PROTOCOL_VERSION:
            theirs = description.protocol_version
            raise ProtocolError(f"{server.address} speaks protocol version {theirs}, not {PROTOCOL_VERSION}")
        return description
    raise errors[0]


def _refuse_mixed_simulators(servers: ServerSet, usable: list[ServerConnection]) -> None:
    """Their spaces may well be equal, and then nothing else would show it."""
    statuses = servers.dialer.statuses([server.address for server in usable], _STATUS_S)
    # A server that does not say is checked when its first instance opens.
    names = {address: status.name for address, status in statuses.items() if isinstance(status, pb.Status)}
    if len({short_name(name) for name in names.values() if name}) > 1:
        listed = ", ".join(f"{name} on {address}" for address, name in names.items())
        raise ConfigError(f"the servers of one target must all run one simulator, but there are {listed}")


def _describe_at(servers: ServerSet, server: ServerConnection) -> pb.Description:
    settings = servers.settings
    address = server.address
    limit_s = settings.start_timeout_s or settings.max_call_s
    say_at = time.monotonic() + _SAY_WAITING_S
    with contextlib.closing(servers.dialer.ask(address, "Describe", servers.setup, limit_s)) as question:
        while (outcome := question.outcome(0.25)) is None:
            servers.tick(time.monotonic())
            if server.silent_s > settings.heartbeat_timeout_s:
                raise NoServerError(f"{address}: its heartbeats stopped")
            if time.monotonic() > say_at:
                say_at += settings.hang_timeout_s
                log.warning("waiting for the simulator on %s to start, for up to %g s", address, limit_s)
    if isinstance(outcome, CallFailedError) and outcome.args[0] is grpc.StatusCode.DEADLINE_EXCEEDED:
        raise SimulatorStartError(f"the simulator on {address} did not start within {limit_s:g} s (`start_timeout_s`)")
    description = read_outcome(outcome, pb.Description, address)
    if isinstance(description, RemoteSimError):
        raise description
    return description
