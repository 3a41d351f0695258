"""Records into live RLlib episodes, as connectors, step callbacks and recurrent modules need."""

from __future__ import annotations

import functools
from typing import Collection, Sequence

from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_env_runner import SingleAgentEnvRunner
from ray.rllib.utils.metrics import (
    ENV_TO_MODULE_CONNECTOR,
    MODULE_TO_ENV_CONNECTOR,
    RLMODULE_INFERENCE_TIMER,
    WEIGHTS_SEQ_NO,
)
from ray.rllib.utils.spaces.space_utils import batch as stack
from ray.rllib.utils.spaces.space_utils import unbatch

from bridge.batching.actions import action_rows
from bridge.batching.batch import INFO, Batch
from bridge.masks import find_mask
from bridge.nested import Nested, Step
from bridge.pool.events import Result
from bridge.rllib import compat
from bridge.rllib.learning.modules import LEGAL
from bridge.rllib.recording.base import CUT, LOST, SEED, Chunk, Mode, Recorder
from bridge.rllib.recording.forward import is_timed
from bridge.rllib.recording.masks import add_legal_column, random_action, with_legal
from bridge.rllib.recording.spaces import PolicySpaces
from sim_protocol.spaces import MASK_KEY
from sim_protocol.values.rows import Rows


class LiveRecorder(Recorder):
    """The recorder for one agent whose episodes must exist while they run."""

    def __init__(self, runner: SingleAgentEnvRunner, view: PolicySpaces, *, obeys_masks: bool) -> None:
        self._runner = runner
        self._view = view
        self._obeys_masks = obeys_masks
        self._episodes: list[Chunk] = [None] * runner.num_envs
        compat.set_running_episodes(runner, self._episodes)
        self._drawn: list[tuple[Nested, Nested]] = [
            (None, None)
        ] * runner.num_envs  # each slot's action and model outputs
        self._finished: list[Chunk] = []
        self._ready: list[int] = []
        self._to_module: dict[str, Nested] | None = None
        self._shared: dict[str, Nested] = {}
        self._passes = 0

    def begin(self, slot: int, seed: int) -> None:
        compat.new_episode(self._runner, slot, self._episodes)
        self._episodes[slot].custom_data[SEED] = seed

    def observe(self, results: Sequence[Result], batch: Batch, capped: Collection[int], mode: Mode) -> list[int]:
        values = self._values(results, batch)
        episodes = self._episodes
        going_on: list[int] = []
        over: list[int] = []
        for row, (result, value) in enumerate(zip(results, values)):
            episode = episodes[result.slot]
            self._add(result.slot, result.is_reset, value)
            if result.slot in capped and not episode.is_done:
                self._truncate(episode)
            (over if episode.is_done else going_on).append(row)

        # Connectors rewrite observations, so each one passes exactly once, final ones too.
        self._passes += 1
        self._to_module = None
        for rows in filter(None, (over, going_on)):
            columns = (Columns.OBS, Columns.REWARDS, Columns.TERMINATEDS, Columns.TRUNCATEDS, Columns.INFOS)
            chosen = [episodes[results[row].slot] for row in rows]
            to_module: dict[str, Nested] = {}
            if self._obeys_masks and rows is going_on:
                add_legal_column(to_module, LEGAL, list(ConnectorV2.single_agent_episode_iterator(chosen)), -1)
            self._to_module = compat.env_to_module(self._runner)(
                batch=to_module,
                episodes=chosen,
                **self._connector_arguments(mode, ENV_TO_MODULE_CONNECTOR),
                **{column: [values[row][field] for row in rows] for field, column in enumerate(columns)},
            )
        self._ready = [results[row].slot for row in going_on]

        call_back = functools.partial(compat.call_episode_callback, self._runner)
        for result in results if self._runner.has_episode_callbacks else ():
            call_back("on_episode_start" if result.is_reset else "on_episode_step", result.slot, episodes)
            if episodes[result.slot].is_done and CUT not in episodes[result.slot].custom_data:
                call_back("on_episode_end", result.slot, episodes)
        for row in over:
            self._put_aside(results[row].slot)
        return [results[row].slot for row in over]

    def _connector_arguments(self, mode: Mode, name: str) -> dict[str, Nested]:
        runner = self._runner
        return {
            "rl_module": runner.module,
            "explore": mode.explore,
            "shared_data": self._shared,
            "metrics": runner.metrics if is_timed(self._passes) or runner.has_own_connectors else None,
            "metrics_prefix_key": (name,),
        }

    def act(self, mode: Mode, timestep: int) -> list[tuple[list[int], Rows]]:
        runner = self._runner
        slots = self._ready
        self._ready = []
        if not slots:
            return []
        episodes = [self._episodes[slot] for slot in slots]
        if mode.random_actions or not self._to_module:
            outputs = {Columns.ACTIONS: self._random_actions(episodes)}
        else:
            with runner.metrics.log_time(RLMODULE_INFERENCE_TIMER):
                outputs = compat.forward(runner.module, self._to_module, mode.explore, timestep)
            arguments = self._connector_arguments(mode, MODULE_TO_ENV_CONNECTOR)
            outputs = compat.module_to_env(runner)(batch=outputs, episodes=episodes, **arguments)
        actions = outputs.pop(Columns.ACTIONS)
        groups = self._note_actions(slots, actions, outputs.pop(Columns.ACTIONS_FOR_ENV, actions), outputs)
        return [([slots[position] for position in positions], rows) for positions, rows in groups]

    def lose(self, slot: int) -> None:
        self._truncate(self._episodes[slot])
        self.mark(slot, LOST)
        self._put_aside(slot)

    def mark(self, slot: int, key: str) -> None:
        self._episodes[slot].custom_data[key] = True

    def _put_aside(self, slot: int) -> None:
        self._finished.append(self._episodes[slot])
        self._episodes[slot] = None

    def cut(self, *, finished_only: bool) -> list[Chunk]:
        config = self._runner.config
        chunks = [episode for episode in self._finished if episode.agent_steps()]
        self._finished = []
        for slot, episode in enumerate(self._episodes):
            if episode is not None and not finished_only and episode.agent_steps():
                self._episodes[slot] = episode.cut(len_lookback_buffer=config.episode_lookback_horizon)
                chunks.append(episode)
        for chunk in chunks:
            self._prune(chunk)
            if self._runner.episodes_to_numpy:
                chunk.to_numpy()
        return chunks

    # What differs for several agents:

    def _values(self, results: Sequence[Result], batch: Batch) -> list[Step]:
        raw: Nested = batch.observations(self._view.real.observation)
        observations = unbatch(self._view.to_policy(raw))
        rewards, terminated, truncated = batch.outcomes()
        infos = batch.values(batch.pieces(INFO))
        if self._obeys_masks:
            seen = unbatch({MASK_KEY: raw[MASK_KEY]}) if find_mask(raw, None) is not None else [None] * batch.size
            infos = [with_legal(info, own, self._view.real.action) for info, own in zip(infos, seen)]
        return list(zip(observations, rewards, terminated.tolist(), truncated.tolist(), infos))

    def _add(self, slot: int, is_reset: bool, value: Step) -> None:
        episode = self._episodes[slot]
        observation, reward, terminated, truncated, info = value
        if is_reset:
            episode.add_env_reset(observation, info)
        else:
            action, outputs = self._drawn[slot]
            episode.add_env_step(
                observation,
                action,
                reward,
                info,
                terminated=terminated,
                truncated=truncated,
                extra_model_outputs=outputs,
            )

    def _random_actions(self, episodes: list[Chunk]) -> Nested:
        return stack([random_action(self._view.action_space, episode.get_infos(-1)) for episode in episodes])

    def _note_actions(
        self, slots: list[int], actions: Nested, for_env: Nested, outputs: dict[str, Nested]
    ) -> list[tuple[list[int], Rows]]:
        for row, (slot, action) in enumerate(zip(slots, unbatch(actions))):
            own = {key: column[row] for key, column in outputs.items()}
            self._drawn[slot] = (action, {**own, WEIGHTS_SEQ_NO: compat.weights_number(self._runner)})
        return action_rows(self._view.real.action, self._view.to_simulator(for_env), len(slots))

    def _truncate(self, episode: Chunk) -> None:
        episode.is_truncated = True

    def _prune(self, chunk: Chunk) -> None:
        pass
