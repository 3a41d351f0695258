"""Carries action masks from a simulator's results to the default modules.

A mask is kept in its step's info, as flags for the module's outputs. There no connector rewrites it.
"""

from __future__ import annotations

from collections import defaultdict
from typing import Sequence

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.env.single_agent_episode import SingleAgentEpisode

from bridge.masks import find_mask, legal_choices, sample_legal
from bridge.nested import Info, Nested
from bridge.rllib.learning.modules import LEGAL, NEXT_LEGAL
from bridge.rllib.recording.base import Chunk

_ACTS = "remote_sim_acts"


def with_legal(info: Info | None, observation: object, real_actions: Space) -> Info | None:
    """The info, with the legal choices added if it or the observation has a mask."""
    mask = find_mask(observation, info)
    return info if mask is None else {**(info or {}), LEGAL: legal_choices(real_actions, mask)}


def legal_rows(infos: Sequence[Info]) -> NDArray[np.bool_] | None:
    """A row of flags for each info, or None if none has a mask."""
    rows = [info.get(LEGAL) for info in infos]
    example = next((row for row in rows if row is not None), None)
    if example is None:
        return None
    return np.array([np.ones_like(example) if row is None else row for row in rows])


def random_action(space: Space, info: Info) -> Nested:
    """A random action in a policy's space that the info's mask allows."""
    return sample_legal(space, info[LEGAL]) if LEGAL in info else space.sample()


def add_legal_column(batch: dict[str, Nested], column: str, episodes: Sequence[SingleAgentEpisode], at: int) -> None:
    """Adds the flags in one info of each episode to a connector's batch, for the modules that have masks."""
    by_module = defaultdict(list)
    for episode in episodes:
        by_module[episode.module_id].append(episode)
    flags = {
        module_id: legal_rows([episode.get_infos(at) or {} for episode in own]) for module_id, own in by_module.items()
    }
    masked = {module_id: rows for module_id, rows in flags.items() if rows is not None}
    if 0 < len(masked) < len(flags):  # RLlib takes the first column's agents to be all that act.
        for episode in episodes:
            ConnectorV2.add_batch_item(batch, _ACTS, True, episode)
    for module_id, rows in masked.items():
        for episode, row in zip(by_module[module_id], rows):
            ConnectorV2.add_batch_item(batch, column, row, episode)


class AddMasksToTrainBatch(ConnectorV2):
    """For DQN and SAC, whose losses look at every action of a state and of the next."""

    def __call__(self, *, batch: dict[str, Nested], episodes: list[Chunk], **kwargs: object) -> dict[str, Nested]:
        chunks = list(self.single_agent_episode_iterator(episodes, agents_that_stepped_only=False))
        for module_id in {chunk.module_id for chunk in chunks}:
            own = [chunk for chunk in chunks if chunk.module_id == module_id]
            rows = legal_rows([info or {} for chunk in own for info in chunk.get_infos()])
            for chunk in () if rows is None else own:
                assert rows is not None
                steps = len(chunk)
                self.add_n_batch_items(batch, LEGAL, list(rows[:steps]), steps, chunk)
                self.add_n_batch_items(batch, NEXT_LEGAL, list(rows[1 : steps + 1]), steps, chunk)
                rows = rows[steps + 1 :]
        return batch
