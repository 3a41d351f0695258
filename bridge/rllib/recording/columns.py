"""Records whole batches as columns, and builds episodes once for each fragment.

This skips RLlib's per-step bookkeeping, and so serves only where nothing needs a live episode.
"""

from __future__ import annotations

import uuid
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Collection, Sequence

import numpy as np
import tree
from gymnasium import spaces
from numpy.typing import NDArray
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.module_to_env import GetActions
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.utils.metrics import RLMODULE_INFERENCE_TIMER, WEIGHTS_SEQ_NO
from ray.rllib.utils.numpy import flatten_inputs_to_1d_tensor
from ray.rllib.utils.spaces.space_utils import batch as stack
from ray.rllib.utils.spaces.space_utils import clip_action, get_base_struct_from_space, unsquash_action

from bridge.batching.actions import action_rows
from bridge.batching.batch import INFO, Batch
from bridge.masks import find_mask
from bridge.nested import Nested
from bridge.pool.events import Result
from bridge.rllib import compat
from bridge.rllib.compat import is_stock_pipeline
from bridge.rllib.learning.modules import LEGAL
from bridge.rllib.recording.base import LOST, SEED, Chunk, Mode, Recorder
from bridge.rllib.recording.forward import draw_quickly, is_timed, to_arrays, to_tensors
from bridge.rllib.recording.masks import legal_rows, random_action, with_legal
from bridge.rllib.recording.spaces import PolicySpaces
from sim_protocol.spaces import MASK_KEY
from sim_protocol.values.rows import Rows

_REWARD_SPACE = spaces.Box(-np.inf, np.inf, (), np.float32)


def only_flattens(pipeline: ConnectorPipelineV2) -> bool:
    """Whether all that was added to an env-to-module pipeline is plain flattening."""
    first = pipeline.connectors[0] if pipeline.connectors else None
    if first is None or type(first) is not FlattenObservations:
        return False
    return not compat.removed_keys(first) and is_stock_pipeline(pipeline, 1)


@dataclass
class _Episode:
    """What is known of an episode beside its rows in the logs."""

    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    handed_over: int = 0  # steps
    lookback: int = 0  # how many of those are still in the logs
    is_terminated: bool = False
    is_truncated: bool = False
    marks: dict[str, bool] = field(default_factory=dict)


class _Log:
    """Batches of rows, each row tagged with its episode's seed."""

    def __init__(self) -> None:
        self.batches: list[tuple[NDArray[np.int64], Nested]] = []

    def by_episode(self) -> tuple[NDArray[np.int64], Nested, dict[int, tuple[int, int]]]:
        if not self.batches:
            return np.zeros(0, np.int64), None, {}
        seeds = np.concatenate([seeds for seeds, _ in self.batches])
        order = np.argsort(seeds, kind="stable")
        columns = tree.map_structure(lambda *parts: np.concatenate(parts)[order], *(rows for _, rows in self.batches))
        distinct, starts, counts = (part.tolist() for part in np.unique(seeds[order], True, return_counts=True))
        return seeds[order], columns, {seed: (at, at + n) for seed, at, n in zip(distinct, starts, counts)}

    def keep(self, seeds: NDArray[np.int64], columns: Nested, rows: list[int]) -> None:
        self.batches = [(seeds[rows], _take(columns, np.array(rows)))] if rows else []


class ColumnRecorder(Recorder):
    """The recorder for one agent and a module without memory."""

    def __init__(self, runner: SingleAgentEnvRunner, view: PolicySpaces, *, obeys_masks: bool) -> None:
        self._runner = runner
        self._view = view
        self._obeys_masks = obeys_masks
        self._seed_of = np.zeros(runner.num_envs, np.int64)
        self._episodes: dict[int, _Episode] = {}
        self._seen = _Log()
        self._drawn = _Log()
        self._passes = 0
        self._ready: tuple[NDArray[np.int64], Nested, NDArray[np.object_]] | None = None
        self._flattened = (
            get_base_struct_from_space(view.observation_space) if only_flattens(compat.env_to_module(runner)) else None
        )
        self._action_struct = get_base_struct_from_space(view.action_space)
        self._get_actions = GetActions()

    def begin(self, slot: int, seed: int) -> None:
        self._seed_of[slot] = seed
        self._episodes[seed] = _Episode()

    def observe(self, results: Sequence[Result], batch: Batch, capped: Collection[int], mode: Mode) -> list[int]:
        slots = np.array([result.slot for result in results])
        raw = batch.observations(self._view.real.observation)
        observations = self._view.to_policy(raw)
        if self._flattened is not None:
            observations = flatten_inputs_to_1d_tensor(observations, self._flattened)
        rewards, terminated, truncated = batch.outcomes()
        if capped:
            truncated |= np.isin(slots, list(capped)) & ~terminated
        infos = np.fromiter((info or {} for info in batch.values(batch.pieces(INFO))), object, batch.size)
        if self._obeys_masks:
            self._note_masks(raw, infos)
        seeds = self._seed_of[slots]
        is_over = terminated | truncated
        self._seen.batches.append((seeds, (observations, rewards, infos)))
        if not is_over.any():
            self._ready = (slots, observations, infos)
            return []
        for row in np.flatnonzero(is_over):
            episode = self._episodes[seeds[row]]
            episode.is_terminated = bool(terminated[row])
            episode.is_truncated = bool(truncated[row])
        self._ready = None if is_over.all() else _take((slots, observations, infos), ~is_over)
        return slots[is_over].tolist()

    def _note_masks(self, observations: Nested, infos: NDArray[np.object_]) -> None:
        masks = find_mask(observations, None)
        for row, info in enumerate(infos):
            if masks is not None:
                infos[row] = with_legal(info, {MASK_KEY: _take(masks, row)}, self._view.real.action)
            elif MASK_KEY in info:
                infos[row] = with_legal(info, None, self._view.real.action)

    def act(self, mode: Mode, timestep: int) -> list[tuple[list[int], Rows]]:
        if self._ready is None:
            return []
        slots, observations, infos = self._ready
        self._ready = None
        if mode.random_actions:
            for_env = stack([random_action(self._view.action_space, info) for info in infos])
            outputs = {Columns.ACTIONS: for_env}
        else:
            outputs, for_env = self._run_module(observations, infos, mode.explore, timestep)
        outputs[WEIGHTS_SEQ_NO] = np.full(len(slots), compat.weights_number(self._runner))
        self._drawn.batches.append((self._seed_of[slots], outputs))
        groups = action_rows(self._view.real.action, self._view.to_simulator(for_env), len(slots))
        return [(slots[positions].tolist(), rows) for positions, rows in groups]

    def _run_module(
        self, observations: Nested, infos: NDArray[np.object_], explore: bool, timestep: int
    ) -> tuple[dict[str, Nested], Nested]:
        runner = self._runner
        module = self._runner.module
        inputs = {Columns.OBS: to_tensors(observations, compat.device(runner))}
        if self._obeys_masks and (legal := legal_rows(infos.tolist())) is not None:
            inputs[LEGAL] = to_tensors(legal, compat.device(runner))
        self._passes += 1
        with runner.metrics.log_time(RLMODULE_INFERENCE_TIMER) if is_timed(self._passes) else nullcontext():
            outputs = compat.forward(module, inputs, explore, timestep)
        if not (explore and draw_quickly(module, outputs)):
            outputs = self._get_actions(rl_module=module, batch=outputs, episodes=[None], explore=explore)
        outputs = to_arrays(outputs)
        actions = outputs[Columns.ACTIONS]
        for_env = outputs.pop(Columns.ACTIONS_FOR_ENV, actions)
        if runner.config.normalize_actions:
            for_env = unsquash_action(actions, self._action_struct)
        elif runner.config.clip_actions:
            for_env = clip_action(actions, self._action_struct)
        return outputs, for_env

    def lose(self, slot: int) -> None:
        self._episodes[self._seed_of[slot]].is_truncated = True
        self.mark(slot, LOST)

    def mark(self, slot: int, key: str) -> None:
        self._episodes[self._seed_of[slot]].marks[key] = True

    def cut(self, *, finished_only: bool) -> list[Chunk]:
        seen_seeds, seen, seen_spans = self._seen.by_episode()
        drawn_seeds, drawn, drawn_spans = self._drawn.by_episode()
        chunks = []
        seen_kept: list[int] = []
        drawn_kept: list[int] = []
        for seed, episode in list(self._episodes.items()):
            first, end = seen_spans[seed]
            # Action i was drawn from observation i. One more than has an outcome may be in flight.
            first_action, end_of_actions = drawn_spans.get(seed, (0, 0))
            steps = end - first - 1
            is_over = episode.is_terminated or episode.is_truncated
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

    def _chunk(self, seed: int, episode: _Episode, seen: Nested, outputs: dict[str, Nested]) -> SingleAgentEpisode:
        def buffer(data: Nested, space: spaces.Space | None = None) -> InfiniteLookbackBuffer:
            made = InfiniteLookbackBuffer(data, space=space)
            made.lookback = episode.lookback  # The constructor would cap it by a dict's number of keys.
            return made

        observations, rewards, infos = seen
        chunk = SingleAgentEpisode(
            episode.id,
            observations=buffer(observations),
            observation_space=compat.env_to_module(self._runner).observation_space,
            infos=buffer(infos.tolist()),
            actions=buffer(outputs.pop(Columns.ACTIONS)),
            action_space=self._view.action_space,
            rewards=buffer(rewards[1:], _REWARD_SPACE),
            terminated=episode.is_terminated,
            truncated=episode.is_truncated,
            extra_model_outputs={key: buffer(column) for key, column in outputs.items()},
            t_started=episode.handed_over,
        )
        chunk.custom_data.update({SEED: seed, **episode.marks})
        return chunk


def _take(columns: Nested, rows: int | slice | np.ndarray) -> Nested:
    # Several times faster than `tree.map_structure`, and this runs for every chunk.
    if isinstance(columns, np.ndarray):
        return columns[rows]
    if isinstance(columns, dict):
        return {key: _take(column, rows) for key, column in columns.items()}
    return type(columns)(_take(column, rows) for column in columns)
