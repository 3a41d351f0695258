"""Records whole batches as columns, and builds episodes once for each fragment.

This skips RLlib's per-step bookkeeping, and so serves only where nothing needs a live episode.
"""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import Any, Collection, Sequence

import numpy as np
import tree
from gymnasium import spaces
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.metrics import RLMODULE_INFERENCE_TIMER, WEIGHTS_SEQ_NO
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action

from bridge.batch import INFO, Batch, action_rows
from bridge.rllib.recording.base import LOST, SEED, Mode, Recorder
from bridge.rllib.recording.forward import forward, to_arrays, to_tensors
from bridge.rllib.recording.spaces import PolicySpaces
from bridge.slots import Result
from sim_protocol.rows import Rows

_REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float32)
_DEFAULT_ENV_TO_MODULE_CONNECTORS = 5


def only_flattens(pipeline: Any) -> bool:
    custom = pipeline.connectors[:-_DEFAULT_ENV_TO_MODULE_CONNECTORS]
    return len(custom) == 1 and type(custom[0]) is FlattenObservations and not custom[0]._keys_to_remove


@dataclass
class _Episode:
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    handed_over: int = 0  # steps
    lookback: int = 0  # how many of those are still in the logs
    is_terminated: bool = False
    is_truncated: bool = False
    is_lost: bool = False


class _Log:
    """Batches of rows, each row tagged with its episode's seed."""

    def __init__(self) -> None:
        self.batches: list[tuple[Any, Any]] = []

    def by_episode(self) -> tuple[Any, Any, dict[int, tuple[int, int]]]:
        if not self.batches:
            return None, None, {}
        seeds = np.concatenate([seeds for seeds, _ in self.batches])
        order = np.argsort(seeds, kind="stable")
        columns = tree.map_structure(lambda *parts: np.concatenate(parts)[order], *(rows for _, rows in self.batches))
        distinct, starts, counts = (part.tolist() for part in np.unique(seeds[order], True, return_counts=True))
        return seeds[order], columns, {seed: (at, at + n) for seed, at, n in zip(distinct, starts, counts)}

    def keep(self, seeds: Any, columns: Any, rows: list[int]) -> None:
        self.batches = [(seeds[rows], _take(columns, np.array(rows)))] if rows else []


class ColumnRecorder(Recorder):
    def __init__(self, runner: Any, view: PolicySpaces) -> None:
        self._runner, self._view = runner, view
        self._seed_of = np.zeros(runner.num_envs, np.int64)
        self._episodes: dict[int, _Episode] = {}
        self._seen, self._drawn = _Log(), _Log()
        self._ready: tuple[Any, Any] | None = None
        self._flattened = (
            get_base_struct_from_space(view.observation_space) if only_flattens(runner._env_to_module) else None
        )
        self._action_struct, self._get_actions = get_base_struct_from_space(view.action_space), GetActions()

    def begin(self, slot: int, seed: int) -> None:
        self._seed_of[slot], self._episodes[seed] = seed, _Episode()

    def observe(self, results: Sequence[Result], batch: Batch, capped: Collection[int], mode: Mode) -> list[int]:
        slots = np.array([result.slot for result in results])
        observations = self._view.to_policy(batch.observations(self._view.real.observation))
        if self._flattened is not None:
            observations = flatten_inputs_to_1d_tensor(observations, self._flattened)
        rewards, terminated, truncated = batch.outcomes()
        if capped:
            truncated |= np.isin(slots, list(capped)) & ~terminated
        infos = np.fromiter((info or {} for info in batch.values(batch.pieces(INFO))), object, batch.size)
        seeds, is_over = self._seed_of[slots], terminated | truncated
        self._seen.batches.append((seeds, (observations, rewards, infos)))
        if not is_over.any():
            self._ready = (slots, observations)
            return []
        for row in np.flatnonzero(is_over):
            episode = self._episodes[seeds[row]]
            episode.is_terminated, episode.is_truncated = bool(terminated[row]), bool(truncated[row])
        self._ready = None if is_over.all() else (slots[~is_over], _take(observations, ~is_over))
        return slots[is_over].tolist()

    def act(self, mode: Mode, timestep: int) -> list[tuple[list[int], Rows]]:
        if self._ready is None:
            return []
        (slots, observations), self._ready = self._ready, None
        if mode.random_actions:
            for_env = self._view.random_actions(len(slots))
            outputs = {Columns.ACTIONS: for_env}
        else:
            outputs, for_env = self._run_module(observations, mode.explore, timestep)
        outputs[WEIGHTS_SEQ_NO] = np.full(len(slots), self._runner._weights_seq_no)
        self._drawn.batches.append((self._seed_of[slots], outputs))
        groups = action_rows(self._view.real.action, self._view.to_simulator(for_env), len(slots))
        return [(slots[positions].tolist(), rows) for positions, rows in groups]

    def _run_module(self, observations: Any, explore: bool, timestep: int) -> tuple[dict[str, Any], Any]:
        runner, module = self._runner, self._runner.module
        inputs = {Columns.OBS: to_tensors(observations, runner._device)}
        with runner.metrics.log_time(RLMODULE_INFERENCE_TIMER):
            outputs = forward(module, inputs, explore, timestep)
        outputs = to_arrays(self._get_actions(rl_module=module, batch=outputs, episodes=[None], explore=explore))
        actions = outputs[Columns.ACTIONS]
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, actions)
        if runner.config.normalize_actions:
            for_env = unsquash_action(actions, self._action_struct)
        elif runner.config.clip_actions:
            for_env = clip_action(actions, self._action_struct)
        return outputs, for_env

    def lose(self, slot: int) -> None:
        episode = self._episodes[self._seed_of[slot]]
        episode.is_truncated = episode.is_lost = True

    def cut(self, *, finished_only: bool) -> list[Any]:
        seen_seeds, seen, seen_spans = self._seen.by_episode()
        drawn_seeds, drawn, drawn_spans = self._drawn.by_episode()
        chunks = []
        seen_kept: list[int] = []
        drawn_kept: list[int] = []
        for seed, episode in list(self._episodes.items()):
            first, end = seen_spans[seed]
            # Action i was drawn from observation i. One more than has an outcome may be in flight.
            first_action, end_of_actions = drawn_spans.get(seed, (0, 0))
            steps, is_over = end - first - 1, episode.is_terminated or episode.is_truncated
            dropped = 0
            if steps > episode.lookback and (is_over or not finished_only):
                outputs = _take(drawn, slice(first_action, first_action + steps))
                chunks.append(self._chunk(seed, episode, _take(seen, slice(first, end)), outputs))
                episode.handed_over += steps - episode.lookback
                episode.lookback = min(steps, self._runner.config.episode_lookback_horizon)
                dropped = steps - episode.lookback
            if is_over:
                del self._episodes[seed]
            else:
                seen_kept += range(first + dropped, end)
                drawn_kept += range(first_action + dropped, end_of_actions)
        self._seen.keep(seen_seeds, seen, seen_kept)
        self._drawn.keep(drawn_seeds, drawn, drawn_kept)
        return chunks

    def _chunk(self, seed: int, episode: _Episode, seen: Any, outputs: dict[str, Any]) -> Any:
        def buffer(data: Any, space: Any = None) -> Any:
            made = InfiniteLookbackBuffer(data, space=space)
            made.lookback = episode.lookback  # The constructor would cap it by a dict's number of keys.
            return made

        observations, rewards, infos = seen
        chunk = SingleAgentEpisode(
            episode.id,
            observations=buffer(observations),
            observation_space=self._runner._env_to_module.observation_space,
            infos=buffer(infos.tolist()),
            actions=buffer(outputs.pop(Columns.ACTIONS)),
            action_space=self._view.action_space,
            rewards=buffer(rewards[1:], _REWARD_SPACE),
            terminated=episode.is_terminated,
            truncated=episode.is_truncated,
            extra_model_outputs={key: buffer(column) for key, column in outputs.items()},
            t_started=episode.handed_over,
        )
        chunk.custom_data.update({SEED: seed, LOST: True} if episode.is_lost else {SEED: seed})
        return chunk


def _take(columns: Any, rows: Any) -> Any:
    # Several times faster than `tree.map_structure`, and this runs for every chunk.
    if isinstance(columns, np.ndarray):
        return columns[rows]
    if isinstance(columns, dict):
        return {key: _take(column, rows) for key, column in columns.items()}
    return type(columns)(_take(column, rows) for column in columns)
