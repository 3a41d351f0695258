"""Transitions as Arrow tables, in RLlib's two layouts: a row for each step, or a row for each episode."""

from __future__ import annotations

from typing import Sequence

import numpy as np
import pyarrow as pa
from gymnasium import Space, spaces
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.compression import pack
from ray.rllib.utils.spaces.space_utils import normalize_action

from bridge.extras import import_with_extra
from bridge.fitting import shape_of
from bridge.nested import Nested, build, leaf_at
from bridge.rllib.offline.transitions import Transition
from bridge.rllib.recording.base import SEED
from sim_protocol.spaces.conform import ARRAY_SPACES, own_form

# The column in which RLlib looks for whole episodes.
_EPISODE_COLUMN = "item"


class Tables:
    """Makes the tables of one agent.

    Args:
        observation_space: the agent's, as the simulator has it.
        action_space: likewise.
        normalize_actions: RLlib's setting. With it, its policies give a bounded Box as numbers from -1 to 1.
    """

    def __init__(self, observation_space: Space, action_space: Space, *, normalize_actions: bool) -> None:
        self._observation_space = observation_space
        self._action_space = action_space
        self._normalizes = normalize_actions

    def of_steps(self, steps: Sequence[Transition]) -> pa.Table:
        """A row for each transition."""
        actions = [own_form(self._action_space, step.action, "action") for step in steps]
        seen = [step.observation for step in steps] + [step.next_observation for step in steps]
        observations = _column(self._observation_space, seen)
        return pa.table(
            {
                Columns.EPS_ID: pa.array([step.episode_id for step in steps], pa.string()),
                SEED: pa.array([step.seed for step in steps], pa.int64()),
                Columns.T: pa.array([step.t for step in steps], pa.int64()),
                Columns.OBS: observations[: len(steps)],
                Columns.ACTIONS: _column(self._action_space, [self._as_policys(action) for action in actions]),
                Columns.ACTIONS_FOR_ENV: _column(self._action_space, actions),
                Columns.REWARDS: pa.array([step.reward for step in steps], pa.float64()),
                Columns.NEXT_OBS: observations[len(steps) :],
                Columns.TERMINATEDS: pa.array([step.terminated for step in steps], pa.bool_()),
                Columns.TRUNCATEDS: pa.array([step.truncated for step in steps], pa.bool_()),
            }
        )

    def of_episodes(self, episodes: Sequence[Sequence[Transition]]) -> pa.Table:
        """A row for each run of consecutive transitions. RLlib reads only episodes that have ended."""
        msgpack = import_with_extra("msgpack_numpy", "rllib")
        packed = [msgpack.packb(self._episode(steps).get_state()) for steps in episodes]
        return pa.table({_EPISODE_COLUMN: pa.array(packed, pa.binary())})

    def _episode(self, steps: Sequence[Transition]) -> SingleAgentEpisode:
        first = steps[0]
        observations = [first.observation, *(step.next_observation for step in steps)]
        actions = [own_form(self._action_space, step.action, "action") for step in steps]
        episode = SingleAgentEpisode(
            f"{first.episode_id}-{first.t}" if first.t else first.episode_id,
            observations=[own_form(self._observation_space, seen, "observation") for seen in observations],
            actions=[self._as_policys(action) for action in actions],
            rewards=[step.reward for step in steps],
            extra_model_outputs={Columns.ACTIONS_FOR_ENV: actions},
            terminated=steps[-1].terminated,
            truncated=steps[-1].truncated or not steps[-1].terminated,
            len_lookback_buffer=0,
        )
        episode.custom_data[SEED] = first.seed
        return episode

    def _as_policys(self, action: Nested) -> Nested:
        """An action as an RLlib policy gives it, which is what one that is cloned must learn."""
        return build(self._action_space, lambda path, leaf: self._leaf_as_policys(leaf, leaf_at(action, path)))

    def _leaf_as_policys(self, space: Space, value: Nested) -> Nested:
        if isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)):
            return value - space.start
        if not (self._normalizes and isinstance(space, spaces.Box) and space.is_bounded()):
            return value
        if np.issubdtype(space.dtype, np.integer):
            return value - space.low
        with np.errstate(invalid="ignore", divide="ignore", over="ignore"):  # Two bounds may be equal.
            return np.nan_to_num(normalize_action(value, space), posinf=0, neginf=0)


def _column(space: Space, values: Sequence[Nested]) -> pa.Array:
    """Numbers and vectors as they are, and anything else compressed in RLlib's way."""
    if not isinstance(space, ARRAY_SPACES) or len(shape_of(space)) > 1:
        distinct = {id(value): value for value in values}  # One step's next observation is the next one's own.
        packed = {key: pack(own_form(space, value, "value")) for key, value in distinct.items()}
        return pa.array([packed[id(value)] for value in values], pa.large_string())
    array = np.array(values, space.dtype)
    if array.ndim == 1:
        return pa.array(array)
    offsets = np.arange(len(array) + 1, dtype=np.int32) * array.shape[1]
    return pa.ListArray.from_arrays(offsets, pa.array(array.reshape(-1)))
