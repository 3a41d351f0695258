"""Finds out whether a server's data port can be reached, and connects to it."""

from __future__ import annotations

import contextlib
import enum
import hmac
import os
import queue
import socket
import sys
import threading
import time
from typing import NamedTuple

from sim_protocol.transport.tickets import HALF, TICKET_BYTES, unix_address
from sim_protocol.v1 import simulator_pb2 as pb

# Where packets are dropped, this is all that is lost, once for each server.
PROBE_S = 0.7
_BETTER_ROUTE_S = 0.1
_REMEMBERED_SERVERS = 4096


class Carrier(str, enum.Enum):
    """What carries the steps to a server's workers."""

    UNIX = "unix"
    TCP = "tcp"
    RELAY = "relay"


class Route(NamedTuple):
    """A way to a data port."""

    carrier: Carrier
    host: str  # or the name of a Unix socket
    port: int = 0


_known: dict[tuple[str, str], Route | None] = {}


def find_route(address: str, data_port: pb.DataPort, tcp: list[tuple[str, int]], *, is_near: bool) -> Route | None:
    """The best way that works to the data port of the server at `address`, or None. It is tried once in a process."""
    key = address, data_port.key
    if key not in _known:
        routes = [Route(Carrier.TCP, host, port) for host, port in tcp]
        if routes and is_near and sys.platform == "linux" and (name := unix_address(data_port.key)):
            routes.insert(0, Route(Carrier.UNIX, name))
        if len(_known) >= _REMEMBERED_SERVERS:
            _known.clear()
        _known[key] = _probe(routes, data_port.ticket)
    return _known.get(key)


def _probe(routes: list[Route], ticket: bytes) -> Route | None:
    """Tries each route in turn, but gives one that stays silent only a head start on the next."""
    outcomes: queue.SimpleQueue[Route | None] = queue.SimpleQueue()

    def attempt(route: Route) -> None:
        connection = connect(route, ticket, PROBE_S)
        if connection:
            connection.close()
        outcomes.put(route if connection else None)

    deadline = time.monotonic() + PROBE_S
    untried = list(routes)
    unanswered = 0
    while (untried or unanswered) and (left_s := deadline - time.monotonic()) > 0:
        if untried:
            threading.Thread(target=attempt, args=(untried.pop(0),), daemon=True).start()
            unanswered += 1
        with contextlib.suppress(queue.Empty):
            if route := outcomes.get(timeout=min(_BETTER_ROUTE_S, left_s) if untried else left_s):
                return route
            unanswered -= 1
    return None


def connect(route: Route, ticket: bytes, timeout_s: float) -> socket.socket | None:
    """A connection on which that ticket's issuer has answered. None if there is none, or if descriptors are scarce."""
    if len(ticket) != TICKET_BYTES:
        return None
    with contextlib.suppress(OSError, OverflowError, UnicodeError), contextlib.ExitStack() as on_failure:
        if route.carrier is Carrier.UNIX:
            connection = on_failure.enter_context(socket.socket(socket.AF_UNIX))
            connection.settimeout(timeout_s)
            connection.connect(route.host)
        else:
            connection = on_failure.enter_context(socket.create_connection((route.host, route.port), timeout_s))
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # Half of the descriptors are left to the program that this runs in.
        if hasattr(os, "sysconf") and connection.fileno() >= os.sysconf("SC_OPEN_MAX") // 2:
            return None
        connection.sendall(ticket[:HALF])
        answer = b""
        while len(answer) < HALF and (more := connection.recv(HALF - len(answer))):
            answer += more
        if hmac.compare_digest(answer, ticket[HALF:]):
            on_failure.pop_all()
            return connection
    return None
