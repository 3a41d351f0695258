"""What `evaluate` needs from anything that chooses actions."""

from __future__ import annotations

import abc
from typing import List, Sequence, Tuple

from bridge.batching.actions import value_rows
from bridge.nested import Nested
from bridge.pool.events import Result
from sim_protocol.spaces import Spaces
from sim_protocol.values.rows import Rows

# Groups of actions that have the same form, each with the slots that they are for.
Actions = List[Tuple[List[int], Rows]]


class Actor(abc.ABC):
    """Chooses the actions of many episodes at once. Each episode runs in a numbered slot."""

    @abc.abstractmethod
    def prepare(self, spaces: Spaces, slots: int) -> None:
        """Gets ready for a simulator and a number of slots, and forgets every episode.

        Raises:
            ConfigError: if it cannot act in those spaces.
        """

    @abc.abstractmethod
    def begin(self, slot: int, seed: int) -> None:
        """Starts an episode, and forgets the slot's earlier one. The slot's next result is its reset."""

    @abc.abstractmethod
    def act(self, results: Sequence[Result]) -> Actions:
        """Chooses an action for each result. Their episodes all go on."""


def actions_for(results: Sequence[Result], actions: Sequence[Nested]) -> Actions:
    """Groups one action for each result."""
    return [([results[row].slot for row in rows], group) for rows, group in value_rows(actions)]
