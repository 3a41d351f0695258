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
CONNECT_S = 3.0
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


class Probe:
    """The search for a way to one server's data port. `route` is the first that has worked, if any has."""

    def __init__(self) -> None:
        self.route: Route | None = None
        self._outcomes: queue.SimpleQueue[bool] = queue.SimpleQueue()

    def run(self, routes: list[Route], ticket: bytes) -> None:
        """Tries each route in turn, but gives one that stays silent only a head start on the next.

        An attempt that succeeds after this has returned still counts: this process may merely have been busy.
        """
        deadline = time.monotonic() + PROBE_S
        untried = list(routes)
        unanswered = 0
        while untried or (unanswered and time.monotonic() < deadline):
            if untried:
                threading.Thread(target=self._attempt, args=(untried.pop(0), ticket), daemon=True).start()
                unanswered += 1
            with contextlib.suppress(queue.Empty):
                if self._outcomes.get(timeout=_BETTER_ROUTE_S if untried else max(deadline - time.monotonic(), 0)):
                    return
                unanswered -= 1

    def _attempt(self, route: Route, ticket: bytes) -> None:
        if connection := connect(route, ticket, CONNECT_S):
            connection.close()
            self.route = route
        self._outcomes.put(connection is not None)


_known: dict[tuple[str, str], Probe] = {}


def probe(address: str, data_port: pb.DataPort, tcp: list[tuple[str, int]], *, is_near: bool) -> Probe:
    """Looks for a way to the data port of the server at `address`, unless this process already has."""
    key = address, data_port.key
    found = _known.get(key)
    if found is None:
        routes = [Route(Carrier.TCP, host, port) for host, port in tcp]
        if routes and is_near and sys.platform == "linux" and (name := unix_address(data_port.key)):
            routes.insert(0, Route(Carrier.UNIX, name))
        if len(_known) >= _REMEMBERED_SERVERS:
            _known.clear()
        found = _known[key] = Probe()
        found.run(routes, data_port.ticket)
    return found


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
