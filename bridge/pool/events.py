"""A slot is a lasting place for one instance at a time. These are its states and its answers.

    EMPTY -> OPENING -> IDLE <-> RESETTING | STEPPING | CALLING
      ^---- CLOSING <---- any state that has an instance

A slot leaves CLOSING only when the server has freed the instance, so it never holds two seats.
"""

from __future__ import annotations

import enum
from typing import Any, NamedTuple, Union

from bridge.connections.server_connection import ServerConnection
from bridge.pool.timeouts import Phase
from sim_protocol.errors import RemoteSimError
from sim_protocol.lanes import Lane
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.layout import Layout
from sim_protocol.values.rows import Rows


class State(enum.Enum):
    EMPTY = enum.auto()
    OPENING = enum.auto()
    IDLE = enum.auto()
    RESETTING = enum.auto()
    STEPPING = enum.auto()
    CALLING = enum.auto()
    CLOSING = enum.auto()


PHASES = {
    State.OPENING: Phase.START,
    State.RESETTING: Phase.RESET,
    State.STEPPING: Phase.STEP,
    State.CALLING: Phase.CALL,
}


class Slot:
    __slots__ = (
        "address", "episodes", "errand", "index", "instance", "is_reported", "lane", "link", "loss", "lost_on",
        "not_before", "region", "replacements", "retries", "seed", "since", "stale", "state",
    )  # fmt: skip

    def __init__(self, index: int) -> None:
        self.index, self.state, self.since = index, State.EMPTY, 0.0
        self.link: ServerConnection | None = None
        self.address, self.instance, self.episodes = "", 0, 0
        self.lane: Lane | None = None
        self.region: memoryview | None = None
        # A reset or call that is yet to be answered. It waits for an instance if there is none.
        self.errand: pb.Reset | pb.Call | None = None
        self.seed: int | None = None  # the latest that its user gave
        self.replacements = 0  # instances that were given a seed derived from that one
        self.lost_on: ServerConnection | None = None  # the server on which `loss` happened
        self.not_before, self.retries = 0.0, 0
        self.stale = False  # The outstanding request was overtaken, and its answer is dropped.
        self.is_reported = False
        self.loss: RemoteSimError | None = None  # Happened while idle; the next step is told.


class Result(NamedTuple):
    slot: int
    layout: Layout
    row: Any
    is_reset: bool

    @classmethod
    def made_up(cls, slot: int, value: tuple[Any, ...], is_reset: bool = False) -> Result:
        rows = Rows.of(value)
        return cls(slot, rows.layout, rows.data, is_reset)

    def value(self) -> Any:
        """Observation, reward, terminated, truncated and info, as the simulator gave them."""
        return Rows(self.layout, self.row, 1).values()[0]


class Answer(NamedTuple):
    slot: int
    value: Any


class Fault(NamedTuple):
    slot: int
    error: RemoteSimError
    server: ServerConnection | None = None  # By the time that a fault is read, its slot may be empty or elsewhere.


Event = Union[Result, Answer, Fault]
