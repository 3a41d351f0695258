"""Keeps one live connection to each server of a target."""

from __future__ import annotations

import logging
import time

from bridge.connections.dialing import Dialer
from bridge.connections.inbox import Inbox
from bridge.connections.server_connection import ServerConnection
from bridge.settings import Settings
from bridge.targets import open_target, release_target
from sim_protocol.errors import CapacityError, ConfigError, NoServerError, ProtocolError, RemoteSimError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import pack_value

log = logging.getLogger(__name__)

# Longer gaps between ticks mean that this process was busy or suspended, which says nothing about a server.
LONGEST_TICK_S = 0.5
_RETRY_S = 0.5
_GREETING_S = 1.0
_SAY_WAITING_S = 10.0
# A server that is merely restarting is not worth a line.
_SAY_UNUSABLE_S = 10.0
_REPEAT_UNUSABLE_S = 300.0
_MOST_LINES = 10


class ServerSet:
    """With a `claim`, each server is told how many instances this trainer wants."""

    def __init__(self, settings: Settings, claim: pb.Claim | None = None) -> None:
        self.settings = settings
        self.claim = claim
        self.setup = pb.Setup(render_mode=settings.render_mode)
        if settings.init:
            self.setup.init.CopyFrom(pack_value(settings.init, "init"))
        self.target = open_target(settings)
        try:
            self.dialer = Dialer(settings, self.target)
        except RemoteSimError:
            release_target(self.target)
            raise
        self.connect_timeout_s = settings.connect_timeout_s or self.target.connect_timeout_s
        self.inbox = Inbox()
        self.connections: dict[str, ServerConnection] = {}  # by address, as are the next three
        self.problems: dict[str, Exception] = {}
        self._failing_since: dict[str, float] = {}
        self._retry_at: dict[str, float] = {}
        self._ticked_at = time.monotonic()
        self._said_unusable: tuple[int, float] = (0, 0.0)  # how many, and when

    def tick(self, now: float) -> None:
        """Follows the target. A silent server is reported through the inbox, like a broken one."""
        elapsed_s = min(now - self._ticked_at, LONGEST_TICK_S)
        self._ticked_at = now
        listed = set(self.target.addresses())
        for address in listed - self.connections.keys():
            if now >= self._retry_at.get(address, 0):
                self.connections[address] = ServerConnection(address, self.dialer, self.inbox)
                if self.claim:
                    self.connections[address].send(pb.Request(claim=self.claim))
        for address in list(self.problems):
            if address not in listed or (address in self.connections and self.connections[address].heartbeat):
                del self.problems[address], self._failing_since[address], self._retry_at[address]
        for address, server in list(self.connections.items()):
            server.is_listed = address in listed
            server.silent_s = 0.0 if server.was_heard else server.silent_s + elapsed_s
            server.was_heard = False
            if server.silent_s > self.settings.heartbeat_timeout_s:
                self.inbox.put(server, NoServerError(f"{address}: no heartbeat for {server.silent_s:.0f} s"))
            elif not server.is_listed and not server.slots:
                self._close(server)
        if self.problems:
            self._say_unusable(now, len(listed))

    def _say_unusable(self, now: float, listed: int) -> None:
        unusable = [
            problem
            for address, problem in self.problems.items()
            if now - self._failing_since[address] > _SAY_UNUSABLE_S or isinstance(problem, (ConfigError, ProtocolError))
        ]
        said_count, said_at = self._said_unusable
        wait_s = _REPEAT_UNUSABLE_S if len(unusable) == said_count else _SAY_UNUSABLE_S
        # With no usable server at all, the error or the wait for one says so.
        if unusable and self.usable() and (not said_count or now - said_at > wait_s):
            self._said_unusable = len(unusable), now
            reasons = _as_lines([*map(str, unusable), self.target.explain()])
            log.warning("%d of %d servers cannot be used:%s", len(unusable), listed, reasons)

    def drop(self, server: ServerConnection, problem: Exception, retry_s: float = _RETRY_S) -> None:
        """Closes a server's stream, and opens another after a while."""
        self._close(server)
        now = time.monotonic()
        self.problems[server.address] = problem
        self._failing_since.setdefault(server.address, now)
        self._retry_at[server.address] = now + retry_s

    def usable(self) -> list[ServerConnection]:
        """The servers that take new episodes."""
        return [server for server in self.connections.values() if server.heartbeat and not server.is_leaving]

    def is_greeting(self, now: float) -> bool:
        """Whether some server is about to say how much room it has, so that placing now would be lopsided."""
        return any(
            not server.heartbeat and server.address not in self.problems and now - server.opened_at < _GREETING_S
            for server in self.connections.values()
        )

    def shortage(self, needed: int) -> RemoteSimError:
        """The error that says why so many instances cannot be had."""
        usable = self.usable()
        name = self.settings.target_name
        working = {server.address for server in usable}
        lines = [str(problem) for address, problem in self.problems.items() if address not in working]
        for address, server in self.connections.items():
            if address not in working and address not in self.problems:
                lines.append(f"{address}: " + ("it is shutting down" if server.heartbeat else "no answer"))
        refusals = [type(each) for each in self.problems.values() if isinstance(each, (ConfigError, ProtocolError))]
        if usable:
            free = sum(max(server.free, 0) + len(server.slots) for server in usable)
            return CapacityError(
                f"needed {needed} instances of {name}, but {free} are free. "
                f"Raise --capacity, add servers, or ask for fewer{_as_lines(lines)}"
            )
        if not refusals:
            lines.append(self.target.explain())
        return (refusals[0] if refusals else NoServerError)(f"no server of {name} can be used:{_as_lines(lines)}")

    def connect(self, timeout_s: float | None = None) -> list[ServerConnection]:
        """Waits for the servers that answer promptly. Only for use while no instance is held."""
        began = last_hope = time.monotonic()
        is_patient = not (timeout_s or self.settings.connect_timeout_s)
        has_said = False
        while True:
            now = time.monotonic()
            self.tick(now)
            is_starting = self.target.is_starting()
            if is_starting and is_patient and now - began < self.settings.server_wait_s:
                last_hope = now
            is_late = now - last_hope > (timeout_s or self.connect_timeout_s)
            if self.usable() and (is_late or not (self.is_greeting(now) or is_starting)):
                return self.usable()
            if is_late:
                raise self.shortage(1)
            if is_starting and not has_said and now - began > _SAY_WAITING_S:
                has_said = True
                log.warning("waiting for %s to start. %s", self.settings.target_name, self.target.explain())
            for server, content in self.inbox.take(0.02):
                if isinstance(content, Exception) and not server.is_closed:
                    self.drop(server, content)
                    if not self.connections and isinstance(content, (ConfigError, ProtocolError)):
                        raise content

    def _close(self, server: ServerConnection) -> None:
        server.close()  # First, so that Ctrl-C cannot leave an open stream that nobody knows of.
        del self.connections[server.address]

    def disconnect(self) -> None:
        """Keeps nothing that Ctrl-C may have left half changed."""
        for server in list(self.connections.values()):
            self._close(server)
        self.inbox.close()
        self.inbox = Inbox()

    def close(self) -> None:
        self.disconnect()
        self.inbox.close()
        release_target(self.target)


def _as_lines(lines: list[str]) -> str:
    return "".join(f"\n  {line}" for line in lines[-_MOST_LINES:] if line)
