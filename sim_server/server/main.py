"""A server's life: check the simulator, listen, drain on SIGTERM, and leave nothing behind."""

from __future__ import annotations

import contextlib
import logging
import math
import os
import signal
import threading
import time
from typing import Callable

from grpc_health.v1.health_pb2 import HealthCheckResponse

from sim_protocol.errors import SimulatorStartError
from sim_protocol.transport.auth import OWNER_VARIABLE, TOKEN_VARIABLE, published_token
from sim_protocol.transport.grpc_options import SERVICE, keep_large_buffers
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server import platform
from sim_server.options import Hosting, Listening
from sim_server.processes import scratch
from sim_server.processes.launcher import Launcher
from sim_server.processes.supervisor import LONGEST_END_S
from sim_server.server.capacity import Capacity
from sim_server.server.listening import Ports, with_access_control
from sim_server.server.service import Service
from sim_server.server.shared import Shared
from sim_server.server.sources import SourceWatch
from sim_server.server.stats import Stats

log = logging.getLogger(__name__)

LIVENESS_SERVICE = "liveness"
_START_S = 3600
_TICK_S = 0.1
_SWEEP_S = 60.0


class _StopRequest:
    """When the server is to stop. Signal handlers set it, so it takes no lock: the thread that they interrupt may."""

    def __init__(self, capacity: Capacity) -> None:
        self._capacity = capacity
        self.at = math.inf

    def after(self, seconds: float) -> None:
        self.at = min(self.at, time.monotonic() + seconds)
        self._capacity.draining = True


def serve(
    hosting: Hosting, given: Listening, *, grace_s: float, is_owned: bool, on_ready: Callable[[str], None]
) -> None:
    """Runs until SIGTERM has drained it, or until Ctrl-C or its owner's end stops it at once."""
    listening = with_access_control(given, is_owned=is_owned)
    for secret in (TOKEN_VARIABLE, OWNER_VARIABLE):
        os.environ.pop(secret, None)  # Simulators have no use for these, and might print them.
    keep_large_buffers()
    capacity = Capacity(hosting.capacity)
    stop = _StopRequest(capacity)
    signal.signal(signal.SIGTERM, lambda *_: stop.after(grace_s))
    signal.signal(signal.SIGINT, lambda *_: stop.after(0))
    if is_owned:
        threading.Thread(target=_await_end_of_input, args=(stop,), daemon=True).start()

    with contextlib.ExitStack() as cleanup:
        launcher = cleanup.enter_context(contextlib.closing(Launcher(hosting)))
        shared = Shared(launcher, capacity, Stats(hosting.simulator, capacity), SourceWatch())
        service = Service(shared, listening.token)
        # An owner asks for the description at once, with the `init` that the simulator may need.
        if not is_owned:
            _try_simulator(hosting, service, capacity)
        if capacity.draining:
            return
        ports = Ports(listening, shared, service.handler(), is_owned=is_owned)
        if listening.token and not given.token:
            file = cleanup.enter_context(published_token(listening.token, ports.address))
            log.info("your own clients find this server's token by themselves; others need it from %s", file)
        _set_health(ports, is_ready=True, is_alive=True)
        ports.start(cleanup)
        log.info("serving %s on %s, capacity %d", hosting.simulator, ports.address, hosting.capacity)
        on_ready(ports.address)

        _run_until_draining(shared, ports)
        log.info("stopping; %d instances may finish their episodes", capacity.used)
        _wait_until(lambda: not capacity.used or time.monotonic() >= stop.at)
        service.end_sessions()
        deadline = time.monotonic() + LONGEST_END_S
        _wait_until(lambda: not capacity.used or time.monotonic() >= deadline)


def _try_simulator(hosting: Hosting, service: Service, capacity: Capacity) -> None:
    log.info("building one %s, to check it and to read its spaces", hosting.simulator)
    deadline = time.monotonic() + _START_S
    try:
        service.describer.describe(pb.Setup(), lambda: not capacity.draining and time.monotonic() < deadline)
    except SimulatorStartError as error:
        if not capacity.draining:
            raise SimulatorStartError(f"{hosting.simulator} cannot start:\n{error}") from None


def _run_until_draining(shared: Shared, ports: Ports) -> None:
    was_broken = False
    sweep_at = 0.0
    while not shared.capacity.draining:
        if time.monotonic() >= sweep_at:
            sweep_at = time.monotonic() + _SWEEP_S
            threading.Thread(target=scratch.remove_abandoned, daemon=True).start()
        time.sleep(_TICK_S)
        shared.stats.tick()
        platform.reap_orphans()
        if shared.launcher.is_broken != was_broken:
            was_broken = not was_broken
            _set_health(ports, is_ready=not was_broken, is_alive=not was_broken)
    _set_health(ports, is_ready=False, is_alive=True)


def _set_health(ports: Ports, *, is_ready: bool, is_alive: bool) -> None:
    for name, is_well in (("", is_ready), (SERVICE, is_ready), (LIVENESS_SERVICE, is_alive)):
        ports.health.set(name, HealthCheckResponse.SERVING if is_well else HealthCheckResponse.NOT_SERVING)


def _await_end_of_input(stop: _StopRequest) -> None:
    with contextlib.suppress(OSError):
        while os.read(0, 1024):
            pass
    stop.after(0)


def _wait_until(condition: Callable[[], bool]) -> None:
    while not condition():
        time.sleep(0.02)
