"""Keeps one live link to each server of a target."""

from __future__ import annotations

import contextlib
import logging
import random
import re
import time

import grpc

from bridge.connections.dialing import Dialer, error_from_rpc
from bridge.connections.inbox import Inbox
from bridge.connections.server_connection import ServerConnection
from bridge.settings import Settings
from bridge.targets import open_target, release_target
from sim_protocol.errors import (
    CapacityError,
    ConfigError,
    NoServerError,
    ProtocolError,
    RemoteSimError,
    SimulatorStartError,
)
from sim_protocol.limits import PROTOCOL_VERSION
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.v1.simulator_pb2_grpc import SimulatorStub
from sim_protocol.values.rows import pack_value

log = logging.getLogger(__name__)

_RETRY_S = 0.5
_GREETING_S = 1.0
_STATUS_S = 2.0


def short_name(simulator: str) -> str:
    """What stays the same however a simulator is named: `sims/boiler.py:Boiler` and `sims.boiler:Boiler` give one."""
    module, _, attribute = simulator.rpartition(":")
    if not attribute.replace(".", "_").isidentifier():  # A Gymnasium id means the same whichever module registers it.
        return attribute
    return f"{re.split(r'[./]', re.sub(r'[.]py$', '', module))[-1]}:{attribute}"


class ServerSet:
    def __init__(self, settings: Settings, claim: pb.Claim | None = None) -> None:
        self._settings, self.claim = settings, claim
        hang_s = 0.0 if settings.start_timeout_s else settings.hang_timeout_s
        self.setup = pb.Setup(render_mode=settings.render_mode, hang_timeout_s=hang_s)
        if settings.init:
            self.setup.init.CopyFrom(pack_value(settings.init, "init"))
        self.target = open_target(settings)
        try:
            self.dialer = Dialer(settings, self.target.token)
        except RemoteSimError:
            release_target(self.target)
            raise
        self.connect_timeout_s = settings.connect_timeout_s or self.target.connect_timeout_s
        self.inbox = Inbox()
        self.links: dict[str, ServerConnection] = {}
        self.problems: dict[str, Exception] = {}
        self._retry_at: dict[str, float] = {}
        self._ticked_at = time.monotonic()

    def tick(self, now: float) -> None:
        """Follows the target. A silent server is reported through the inbox, like a broken one."""
        # Time in which this process itself was stalled says nothing about the servers.
        elapsed, self._ticked_at = min(now - self._ticked_at, 0.5), now
        listed = set(self.target.addresses())
        for address in listed - self.links.keys():
            if now >= self._retry_at.get(address, 0):
                self.links[address] = ServerConnection(address, self.dialer, self.inbox)
                if self.claim:
                    self.links[address].send(pb.Request(claim=self.claim))
        for address in self.problems.keys() - listed:
            del self.problems[address], self._retry_at[address]
        for address, link in list(self.links.items()):
            link.is_listed = address in listed
            link.silent_s, link.was_heard = 0.0 if link.was_heard else link.silent_s + elapsed, False
            if link.silent_s > self._settings.heartbeat_timeout_s:
                self.inbox.put(link, NoServerError(f"{address}: no heartbeat for {link.silent_s:.0f} s"))
            elif not link.is_listed and not link.slots:
                self._unlink(link)

    def drop(self, link: ServerConnection, problem: Exception, retry_s: float = _RETRY_S) -> None:
        self._unlink(link)
        self.problems[link.address] = problem
        self._retry_at[link.address] = time.monotonic() + retry_s

    def usable(self) -> list[ServerConnection]:
        return [link for link in self.links.values() if link.heartbeat and not link.is_leaving]

    def is_greeting(self, now: float) -> bool:
        """Some server is about to say how much room it has, so placing now would be lopsided."""
        return any(
            not link.heartbeat and link.address not in self.problems and now - link.opened_at < _GREETING_S
            for link in self.links.values()
        )

    def shortage(self, needed: int) -> RemoteSimError:
        usable, name = self.usable(), self._settings.target
        lines = [
            str(problem) for address, problem in self.problems.items() if address not in {u.address for u in usable}
        ]
        for address, link in self.links.items():
            if link not in usable and address not in self.problems:
                lines.append(f"{address}: " + ("it is shutting down" if link.heartbeat else "no answer"))
        refusal = next((type(p) for p in self.problems.values() if isinstance(p, (ConfigError, ProtocolError))), None)
        if not usable and not refusal:
            lines.append(self.target.explain())
        details = "".join(f"\n  {line}" for line in lines[-10:] if line)
        if usable:
            free = sum(max(link.free, 0) + len(link.slots) for link in usable)
            return CapacityError(
                f"needed {needed} instances of {name}, but {free} are free. "
                f"Raise --capacity, add servers, or ask for fewer{details}"
            )
        return (refusal or NoServerError)(f"no server of {name} can be used:{details}")

    def connect(self, timeout_s: float | None = None) -> list[ServerConnection]:
        """Waits for the servers that answer promptly. Only for use while no instance is held."""
        began = last_hope = time.monotonic()
        is_patient, has_said = not (timeout_s or self._settings.connect_timeout_s), False
        while True:
            now = time.monotonic()
            self.tick(now)
            is_starting = self.target.is_starting()
            if is_starting and is_patient and now - began < self._settings.server_wait_s:
                last_hope = now
            is_late = now - last_hope > (timeout_s or self.connect_timeout_s)
            if self.usable() and (is_late or not (self.is_greeting(now) or is_starting)):
                return self.usable()
            if is_late:
                raise self.shortage(1)
            if is_starting and not has_said and (has_said := now - began > 10):
                log.warning("waiting for %s to start. %s", self._settings.target, self.target.explain())
            for link, news, _ in self.inbox.take(0.02):
                if isinstance(news, Exception) and not link.is_closed:
                    self.drop(link, news)
                    if not self.links and isinstance(news, (ConfigError, ProtocolError)):
                        raise news

    def describe(self) -> pb.Description:
        """Asks the emptiest server, and the others if it cannot tell."""
        errors: list[RemoteSimError] = []
        links = self.connect()
        if len(links) > 1:
            self._refuse_mixed_simulators(links)
        for link in sorted(links, key=lambda link: (-link.free, random.random())):
            try:
                description = self._describe_at(link)
            except (NoServerError, SimulatorStartError) as error:
                errors.append(error)
                if len(errors) < 3:
                    continue
                break
            if description.protocol_version != PROTOCOL_VERSION:
                theirs = description.protocol_version
                raise ProtocolError(f"{link.address} speaks protocol version {theirs}, not {PROTOCOL_VERSION}")
            return description
        raise errors[0]

    def _refuse_mixed_simulators(self, links: list[ServerConnection]) -> None:
        """Their spaces may well be equal, and then nothing else would show it."""
        with contextlib.ExitStack() as channels:
            calls = {
                link.address: SimulatorStub(channels.enter_context(self.dialer.channel(link.address))).GetStatus.future(
                    pb.StatusRequest(), timeout=_STATUS_S, metadata=self.dialer.metadata
                )
                for link in links
            }
            # A server that does not say is checked when its first instance opens.
            names = {address: call.result().name for address, call in calls.items() if not call.exception()}
        if len({short_name(name) for name in names.values() if name}) > 1:
            listed = ", ".join(f"{name} on {address}" for address, name in names.items())
            raise ConfigError(f"the servers of one target must all run one simulator, but there are {listed}")

    def _describe_at(self, link: ServerConnection) -> pb.Description:
        limit_s = self._settings.start_timeout_s or self._settings.max_call_s
        with self.dialer.channel(link.address) as channel:
            stub = SimulatorStub(channel)
            call = stub.Describe.future(self.setup, timeout=limit_s, metadata=self.dialer.metadata)
            began, has_said = time.monotonic(), False
            while link.silent_s <= self._settings.heartbeat_timeout_s:
                try:
                    return call.result(timeout=0.25)
                except grpc.FutureTimeoutError:
                    self.tick(time.monotonic())
                    if not has_said and (has_said := time.monotonic() - began > 10):
                        log.warning("waiting for the simulator on %s to start", link.address)
                except grpc.RpcError as error:
                    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                        late = f"the simulator on {link.address} did not start within {limit_s:g} s (`start_timeout_s`)"
                        raise SimulatorStartError(late) from None
                    raise error_from_rpc(error, link.address) from None
        raise NoServerError(f"{link.address}: its heartbeats stopped")

    def _unlink(self, link: ServerConnection) -> None:
        link.close()  # First, so that Ctrl-C cannot leave an open stream that nobody knows of.
        del self.links[link.address]

    def disconnect(self) -> None:
        """Keeps nothing that Ctrl-C may have left half changed."""
        for link in list(self.links.values()):
            self._unlink(link)
        self.inbox.close()
        self.inbox = Inbox()

    def close(self) -> None:
        self.disconnect()
        self.inbox.close()
        release_target(self.target)
