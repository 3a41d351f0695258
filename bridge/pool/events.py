"""What a pool answers: one event for each reset, step or call."""

from __future__ import annotations

import enum
from typing import NamedTuple, Union

from bridge.connections.server_state import ServerState
from sim_protocol.errors import RemoteSimError
from sim_protocol.values.flatten import Buffer
from sim_protocol.values.layout import Layout
from sim_protocol.values.rows import Rows


class Result(NamedTuple):
    """The outcome of a reset or step. A large row stays whole only until the slot's next result but one."""

    slot: int
    layout: Layout
    row: Buffer
    is_reset: bool

    @classmethod
    def made_up(cls, slot: int, value: tuple, is_reset: bool = False) -> Result:
        """A result that no simulator gave, such as the truncation of a lost episode."""
        rows = Rows.of(value)
        return cls(slot, rows.layout, rows.data, is_reset)

    @property
    def ends_episode(self) -> bool:
        """Whether a single agent's episode is terminated or truncated."""
        return any(flag.read(self.row, 0) for flag in self.layout.root.items[2:4])

    def value(self) -> tuple:
        """Observation, reward, terminated, truncated and info, as the simulator gave them."""
        return Rows(self.layout, self.row, 1).values()[0]


class Answer(NamedTuple):
    """The outcome of a call."""

    slot: int
    value: object


class Cause(enum.Enum):
    """Who is to blame for a fault."""

    OWN = "this instance"
    SHARED = "one of the instances in its process, but the server cannot say which"
    OUTSIDE = "its server, the network or a neighbour"


class Fault(NamedTuple):
    """A request has failed."""

    slot: int
    error: RemoteSimError
    server: ServerState | None = None  # By the time that a fault is read, its slot may be empty or elsewhere.
    cause: Cause = Cause.OWN
    incident: str = ""  # the same for all faults that one ended process or lost server caused


Event = Union[Result, Answer, Fault]
