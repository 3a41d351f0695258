"""Learns what a simulator is like by building one, once for each setup."""

from __future__ import annotations

import queue
import selectors
import time
from typing import Callable

from sim_protocol.errors import CapacityError, SimulatorStartError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.processes.worker_process import Launcher, WorkerProcess
from sim_server.server.capacity import Capacity

_REMEMBERED_SETUPS = 64
_SEAT_WAIT_S = 3.0


class Describer:
    def __init__(self, launcher: Launcher, seats: Capacity) -> None:
        self._launcher, self._seats = launcher, seats
        self._known: dict[int, pb.Description] = {}
        self._builders: dict[int, Callable[[], bool]] = {}

    def describe(self, setup: pb.Setup, still_wanted: Callable[[], bool]) -> pb.Description:
        key = hash((setup.init.form, setup.init.row, setup.render_mode))
        while (known := self._known.get(key)) is None:
            # Runners that ask at the same time share one build, and other setups do not wait for it.
            if self._builders.setdefault(key, still_wanted) is still_wanted:
                try:
                    known = self._known.get(key) or self._build_in_a_seat(setup, still_wanted)
                    if len(self._known) >= _REMEMBERED_SETUPS:
                        self._known.popitem()
                    self._known[key] = known
                    break
                finally:
                    del self._builders[key]
            if not still_wanted():
                raise SimulatorStartError("nobody waits for it any more")
            time.sleep(0.02)
        description = pb.Description(load=self._seats.load())
        description.MergeFrom(known)
        return description

    def _build_in_a_seat(self, setup: pb.Setup, still_wanted: Callable[[], bool]) -> pb.Description:
        deadline = time.monotonic() + _SEAT_WAIT_S
        while not self._seats.take(self):
            if time.monotonic() > deadline:
                raise CapacityError(
                    f"1 instance is needed to read the spaces, and 0 of {self._seats.capacity} are free"
                )
            time.sleep(0.05)
        try:
            return self._build(setup, still_wanted)
        finally:
            self._seats.give_back(self)

    def _build(self, setup: pb.Setup, still_wanted: Callable[[], bool]) -> pb.Description:
        endings: queue.SimpleQueue[str] = queue.SimpleQueue()
        process = WorkerProcess(self._launcher, lambda _, reason: endings.put(reason))
        channel, reply = process.channel, pb.Reply()
        channel.send(pb.Request(opens=[pb.Open(setup=setup)]).SerializeToString())
        process.busy_since, hang_s = time.monotonic(), setup.hang_timeout_s or float("inf")
        with selectors.DefaultSelector() as selector:
            selector.register(channel.socket, selectors.EVENT_READ)
            while not reply.ByteSize() and endings.empty() and still_wanted() and process.idle_seconds <= hang_s:
                channel.flush()
                try:
                    if selector.select(0.005 if channel.unsent else 0.2):
                        reply.MergeFromString(b"".join(data for _, data in channel.receive()))
                except (EOFError, OSError):
                    break
        process.end(is_busy=not reply.ByteSize())
        reason = endings.get()  # Every step of a worker's end has a deadline.
        channel.close()
        if reply.opened:
            return reply.opened[0].description
        if process.idle_seconds > hang_s:
            reason = f"hung: it used no CPU and moved no bytes for {hang_s:g} s (`hang_timeout_s`). It {reason}"
        raise SimulatorStartError(reply.failures[0].message if reply.failures else f"its process {reason}")
