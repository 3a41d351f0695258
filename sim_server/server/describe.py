"""Learns what a simulator is like by building one, once for each setup."""

from __future__ import annotations

import queue
import selectors
import time
from typing import Callable

from sim_protocol.errors import CapacityError, SimulatorStartError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.control import Kind
from sim_server.processes.worker_process import WorkerProcess
from sim_server.server.shared import Shared

_REMEMBERED_SETUPS = 64
_ROOM_WAIT_S = 3.0


class Describer:
    """Answers `Describe`. Each method gives up once `still_wanted` returns False."""

    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._known: dict[int, pb.Description] = {}
        self._builders: dict[int, Callable[[], bool]] = {}

    def describe(self, setup: pb.Setup, still_wanted: Callable[[], bool]) -> pb.Description:
        key = hash((setup.init.form, setup.init.row, setup.render_mode))
        while (known := self._known.get(key)) is None:
            # Runners that ask at the same time share one build, and other setups do not wait for it.
            if self._builders.setdefault(key, still_wanted) is still_wanted:
                try:
                    known = self._known.get(key) or self._build_within_capacity(setup, still_wanted)
                    if len(self._known) >= _REMEMBERED_SETUPS:
                        self._known.popitem()
                    self._known[key] = known
                    break
                finally:
                    del self._builders[key]
            if not still_wanted():
                raise SimulatorStartError("nobody waits for it any more")
            time.sleep(0.02)
        description = pb.Description(load=self._shared.capacity.load())
        description.MergeFrom(known)
        return description

    def _build_within_capacity(self, setup: pb.Setup, still_wanted: Callable[[], bool]) -> pb.Description:
        capacity = self._shared.capacity
        deadline = time.monotonic() + _ROOM_WAIT_S
        while not capacity.take(self):
            if time.monotonic() > deadline:
                raise CapacityError(f"1 instance is needed to read the spaces, and 0 of {capacity.capacity} are free")
            time.sleep(0.05)
        try:
            return self._build(setup, still_wanted)
        finally:
            capacity.give_back(self)

    def _build(self, setup: pb.Setup, still_wanted: Callable[[], bool]) -> pb.Description:
        endings: queue.SimpleQueue[str] = queue.SimpleQueue()
        shared = self._shared
        process = WorkerProcess(shared.launcher, shared.capacity.used, lambda _, ending: endings.put(ending))
        process.control.tell(Kind.REQUEST, pb.Request(opens=[pb.Open(setup=setup)]).SerializeToString())
        reply = self._await_reply(process, lambda: endings.empty() and still_wanted())
        process.end(is_hung=reply is None and not still_wanted())
        ending = endings.get()  # Every step of a worker's end has a deadline.
        process.control.close()
        if reply and reply.opened:
            return reply.opened[0].description
        raise SimulatorStartError(reply.failures[0].message if reply else f"its process {ending}")

    def _await_reply(self, process: WorkerProcess, goes_on: Callable[[], bool]) -> pb.Reply | None:
        control = process.control
        with selectors.DefaultSelector() as selector:
            selector.register(control.socket, selectors.EVENT_READ)
            while goes_on():
                control.flush()
                try:
                    messages = control.read() if selector.select(0.002 if control.unsent else 0.2) else []
                except (EOFError, OSError):
                    return None
                for kind, body in messages:
                    if kind is Kind.REPLY:
                        return pb.Reply.FromString(body)
                    self._shared.sources.notices(body)
        return None
