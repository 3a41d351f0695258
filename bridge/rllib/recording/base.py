"""What the scheduling loop needs from either way of recording episodes."""

from __future__ import annotations

from typing import Any, Collection, NamedTuple, Sequence

from bridge.batch import Batch
from bridge.slots import Result
from sim_protocol.rows import Rows

SEED, LOST = "seed", "lost"  # keys of an episode's `custom_data`


class Mode(NamedTuple):
    explore: bool
    random_actions: bool


class Recorder:
    def begin(self, slot: int, seed: int) -> None:
        """The slot's next result is the reset of this episode."""
        raise NotImplementedError

    def observe(self, results: Sequence[Result], batch: Batch, capped: Collection[int], mode: Mode) -> list[int]:
        """Records results, and returns the slots whose episode is over. `act` must come next."""
        raise NotImplementedError

    def act(self, mode: Mode, timestep: int) -> list[tuple[list[int], Rows]]:
        """Draws actions for the episodes that were just observed and go on."""
        raise NotImplementedError

    def lose(self, slot: int) -> None:
        """Truncates the slot's episode at its last real step."""
        raise NotImplementedError

    def cut(self, *, finished_only: bool) -> list[Any]:
        """Hands over what has been recorded since the last cut. No chunk is empty."""
        raise NotImplementedError
