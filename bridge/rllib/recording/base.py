"""What the sampling loop needs from either way of recording episodes."""

from __future__ import annotations

from typing import Collection, NamedTuple, Sequence, Union

from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from bridge.batching.batch import Batch
from bridge.pool.events import Result
from sim_protocol.values.rows import Rows

# Keys of an episode's `custom_data`.
SEED = "seed"
LOST = "lost"
CUT = "cut"

# The part of an episode that one `sample()` hands over.
Chunk = Union[SingleAgentEpisode, MultiAgentEpisode]


class Mode(NamedTuple):
    """How actions are drawn."""

    explore: bool
    random_actions: bool


class Recorder:
    """Keeps the episodes of a runner's slots, and runs the policy on them."""

    def begin(self, slot: int, seed: int) -> None:
        """Starts an episode. The slot's next result is its reset."""
        raise NotImplementedError

    def observe(self, results: Sequence[Result], batch: Batch, capped: Collection[int], mode: Mode) -> list[int]:
        """Records results, truncates the `capped` slots, and returns those whose episode is over.

        `act` must come next.
        """
        raise NotImplementedError

    def agent_steps(self, slot: int) -> int:
        """How many agents completed a step with the slot's latest result."""
        return 1

    def act(self, mode: Mode, timestep: int) -> list[tuple[list[int], Rows]]:
        """Draws actions for the episodes that were just observed and go on."""
        raise NotImplementedError

    def mark(self, slot: int, key: str) -> None:
        """Sets a flag in the `custom_data` of the slot's episode."""
        raise NotImplementedError

    def lose(self, slot: int) -> None:
        """Truncates the slot's episode at its last real step."""
        raise NotImplementedError

    def cut(self, *, finished_only: bool) -> list[Chunk]:
        """Hands over what has been recorded since the last cut. No chunk is empty."""
        raise NotImplementedError
