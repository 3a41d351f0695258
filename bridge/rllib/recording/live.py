"""Records into live RLlib episodes, as connectors, step callbacks and recurrent modules need."""

from __future__ import annotations

from typing import Any, Collection, Sequence

from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics import (
    ENV_TO_MODULE_CONNECTOR,
    MODULE_TO_ENV_CONNECTOR,
    RLMODULE_INFERENCE_TIMER,
    WEIGHTS_SEQ_NO,
)
from ray.rllib.utils.spaces.space_utils import unbatch

from bridge.batch import INFO, Batch, action_rows, value_rows
from bridge.rllib.recording.base import LOST, SEED, Mode, Recorder
from bridge.rllib.recording.forward import forward
from bridge.rllib.recording.spaces import PolicySpaces
from bridge.slots import Result
from sim_protocol.errors import ConfigError
from sim_protocol.rows import Rows

# Timing each connector costs as much as running it, so only some passes are timed.
_TIMED_EVERY = 16


class LiveRecorder(Recorder):
    def __init__(self, runner: Any, view: PolicySpaces) -> None:
        self._runner, self._view = runner, view
        self._episodes: list[Any] = [None] * runner.num_envs
        runner._ongoing_episodes = self._episodes
        self._drawn: list[Any] = [None] * runner.num_envs  # each slot's action and model outputs
        self._finished: list[Any] = []
        self._ready: list[int] = []
        self._to_module: Any = None
        self._shared: dict[str, Any] = {}
        self._passes = 0

    def begin(self, slot: int, seed: int) -> None:
        self._runner._new_episode(slot, self._episodes)
        self._episodes[slot].custom_data[SEED] = seed

    def observe(self, results: Sequence[Result], batch: Batch, capped: Collection[int], mode: Mode) -> list[int]:
        values, episodes = self._values(results, batch), self._episodes
        going_on: list[int] = []
        over: list[int] = []
        for row, (result, value) in enumerate(zip(results, values)):
            episode = episodes[result.slot]
            self._add(episode, result.is_reset, value, self._drawn[result.slot])
            if result.slot in capped and not episode.is_done:
                self._truncate(episode)
            (over if episode.is_done else going_on).append(row)

        # Connectors rewrite observations, so each one passes exactly once, final ones too.
        self._passes += 1
        self._to_module = None
        for rows in filter(None, (over, going_on)):
            columns = (Columns.OBS, Columns.REWARDS, Columns.TERMINATEDS, Columns.TRUNCATEDS, Columns.INFOS)
            self._to_module = self._runner._env_to_module(
                batch={},
                episodes=[episodes[results[row].slot] for row in rows],
                **self._connector_arguments(mode, ENV_TO_MODULE_CONNECTOR),
                **{column: [values[row][field] for row in rows] for field, column in enumerate(columns)},
            )
        self._ready = [results[row].slot for row in going_on]

        call_back = self._runner._make_on_episode_callback
        for result in results if self._runner.has_episode_callbacks else ():
            call_back("on_episode_start" if result.is_reset else "on_episode_step", result.slot, episodes)
            if episodes[result.slot].is_done:
                call_back("on_episode_end", result.slot, episodes)
        for row in over:
            self._put_aside(results[row].slot)
        return [results[row].slot for row in over]

    def _connector_arguments(self, mode: Mode, name: str) -> dict[str, Any]:
        runner = self._runner
        is_timed = self._passes % _TIMED_EVERY == 1 or runner.has_own_connectors
        return {
            "rl_module": runner.module,
            "explore": mode.explore,
            "shared_data": self._shared,
            "metrics": runner.metrics if is_timed else None,
            "metrics_prefix_key": (name,),
        }

    def act(self, mode: Mode, timestep: int) -> list[tuple[list[int], Rows]]:
        runner, slots, self._ready = self._runner, self._ready, []
        if not slots:
            return []
        episodes = [self._episodes[slot] for slot in slots]
        if mode.random_actions or not self._to_module:
            outputs = {Columns.ACTIONS: self._random_actions(episodes)}
        else:
            with runner.metrics.log_time(RLMODULE_INFERENCE_TIMER):
                outputs = forward(runner.module, self._to_module, mode.explore, timestep)
            arguments = self._connector_arguments(mode, MODULE_TO_ENV_CONNECTOR)
            outputs = runner._module_to_env(batch=outputs, episodes=episodes, **arguments)
        actions = outputs.pop(Columns.ACTIONS)
        groups = self._note_actions(slots, actions, outputs.pop(Columns.ACTIONS_FOR_ENV, actions), outputs)
        return [([slots[position] for position in positions], rows) for positions, rows in groups]

    def lose(self, slot: int) -> None:
        self._truncate(self._episodes[slot])
        self._episodes[slot].custom_data[LOST] = True
        self._put_aside(slot)

    def _put_aside(self, slot: int) -> None:
        self._finished.append(self._episodes[slot])
        self._episodes[slot] = None

    def cut(self, *, finished_only: bool) -> list[Any]:
        config = self._runner.config
        chunks, self._finished = [episode for episode in self._finished if episode.agent_steps()], []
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

    def _values(self, results: Sequence[Result], batch: Batch) -> list[Any]:
        observations = unbatch(self._view.to_policy(batch.observations(self._view.real.observation)))
        rewards, terminated, truncated = batch.outcomes()
        return list(
            zip(observations, rewards, terminated.tolist(), truncated.tolist(), batch.values(batch.pieces(INFO)))
        )

    def _add(self, episode: Any, is_reset: bool, value: Any, drawn: Any) -> None:
        observation, reward, terminated, truncated, info = value
        if is_reset:
            episode.add_env_reset(observation, info)
        else:
            action, outputs = drawn
            episode.add_env_step(
                observation,
                action,
                reward,
                info,
                terminated=terminated,
                truncated=truncated,
                extra_model_outputs=outputs,
            )

    def _random_actions(self, episodes: list[Any]) -> Any:
        return self._view.random_actions(len(episodes))

    def _note_actions(self, slots: list[int], actions: Any, for_env: Any, outputs: Any) -> list[tuple[list[int], Rows]]:
        for row, (slot, action) in enumerate(zip(slots, unbatch(actions))):
            own = {key: column[row] for key, column in outputs.items()}
            self._drawn[slot] = (action, {**own, WEIGHTS_SEQ_NO: self._runner._weights_seq_no})
        return action_rows(self._view.real.action, self._view.to_simulator(for_env), len(slots))

    def _truncate(self, episode: Any) -> None:
        episode.is_truncated = True

    def _prune(self, chunk: Any) -> None:
        pass


class MultiAgentRecorder(LiveRecorder):
    def _values(self, results: Sequence[Result], batch: Batch) -> list[Any]:
        values = [result.value() for result in results]
        return [(self._view.to_policy(observations), *rest) for observations, *rest in values]

    def _add(self, episode: Any, is_reset: bool, value: Any, drawn: Any) -> None:
        observations, rewards, terminated, truncated, infos = value
        for agent in observations.keys() - episode.agent_episodes.keys():
            check_module_id(agent, episode.module_for(agent), self._runner.module)
        if is_reset:
            episode.add_env_reset(observations=observations, infos=infos)
        else:
            actions, outputs = drawn
            episode.add_env_step(
                observations,
                actions,
                rewards,
                infos,
                terminateds=terminated,
                truncateds=truncated,
                extra_model_outputs=outputs,
            )

    def _random_actions(self, episodes: list[Any]) -> Any:
        spaces = self._view.action_space
        return [{agent: spaces[agent].sample() for agent in episode.get_agents_to_act()} for episode in episodes]

    def _note_actions(self, slots: list[int], actions: Any, for_env: Any, outputs: Any) -> list[tuple[list[int], Rows]]:
        weights = {WEIGHTS_SEQ_NO: self._runner._weights_seq_no}
        for row, slot in enumerate(slots):
            own = {agent: dict(weights) for agent in actions[row]}
            for key, column in outputs.items():
                for agent, output in column[row].items():
                    own[agent][key] = output
            self._drawn[slot] = (actions[row], own)
        return value_rows([self._view.to_simulator(action) for action in for_env])

    def _truncate(self, episode: Any) -> None:
        episode.is_truncated = True
        for own in episode.agent_episodes.values():
            own.is_truncated = own.is_truncated or not own.is_terminated

    def _prune(self, chunk: Any) -> None:
        self._runner._prune_zero_len_sa_episodes(chunk)


def check_module_id(agent: Any, module_id: Any, known: Any) -> None:
    if module_id not in known:
        raise ConfigError(
            f"`policy_mapping_fn` maps the agent {agent!r} to {module_id!r}, "
            f"but the policies are {sorted(known.keys())}"
        )
