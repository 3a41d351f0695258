"""Records several agents into live RLlib episodes."""

from __future__ import annotations

from typing import Collection, Dict, Hashable, Sequence

import numpy as np
from ray.rllib.env.multi_agent_env_runner import MultiAgentEnvRunner
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO

from bridge.batching.actions import value_rows
from bridge.batching.batch import Batch
from bridge.masks import has_choices
from bridge.nested import Nested, Step
from bridge.pool.events import Result
from bridge.rllib import compat
from bridge.rllib.recording.live import LiveRecorder
from bridge.rllib.recording.masks import random_action, with_legal
from bridge.rllib.recording.spaces import PolicySpaces
from sim_protocol.errors import ConfigError, InvalidValueError
from sim_protocol.spaces import EVERYONE, Spaces
from sim_protocol.spaces.conform import own_form
from sim_protocol.spaces.walk import inside
from sim_protocol.values.rows import Rows

ByAgent = Dict[Hashable, Nested]


class MultiAgentRecorder(LiveRecorder):
    """Ends an episode by the simulator's flags alone, and fills in what RLlib demands but simulators leave out."""

    def __init__(self, runner: MultiAgentEnvRunner, view: PolicySpaces, *, obeys_masks: bool) -> None:
        super().__init__(runner, view, obeys_masks=obeys_masks)
        self._agents: dict[Nested, Spaces] = view.real.agents
        slots = range(runner.num_envs)
        self._agent_steps = [0 for _ in slots]
        self._gone: list[set[Hashable]] = [set() for _ in slots]
        # Of the agents that are in the episode. Connectors rewrite the episode's own copy.
        self._last_observations: list[ByAgent] = [{} for _ in slots]

    def agent_steps(self, slot: int) -> int:
        return self._agent_steps[slot]

    def _values(self, results: Sequence[Result], batch: Batch) -> list[Step]:
        return [self._plain(result) for result in results]

    def _plain(self, result: Result) -> tuple[ByAgent, ...]:
        """A result in the policy's spaces and in plain types, without the agents that had already left."""
        observations, rewards, terminated, truncated, infos = result.value()
        gone = self._gone[result.slot]
        if result.is_reset:
            gone.clear()
        for agent in gone.intersection(observations):
            if not any(flags.get(key) for flags in (terminated, truncated) for key in (agent, EVERYONE)):
                raise ConfigError(
                    f"the agent {agent!r} is observed after its episode ended. RLlib cannot bring an agent back, "
                    "so give each life a name of its own in `possible_agents`"
                )

        def present(values: ByAgent) -> ByAgent:
            return {agent: value for agent, value in values.items() if agent not in gone}

        infos = {agent: info or {} for agent, info in present(infos or {}).items()}
        seen = {}
        for agent, observation in present(observations).items():
            if self._obeys_masks and has_choices(self._agents[agent].action):
                infos[agent] = with_legal(infos.get(agent, {}), observation, self._agents[agent].action)
            seen[agent] = own_form(self._agents[agent].observation, observation, inside("observation", agent))
        numbers = [
            {
                agent: kind(_one_number(value, inside(name, agent)))
                for agent, value in present(values).items()
                if agent in self._agents or (agent == EVERYONE and kind is bool)
            }
            for name, kind, values in (
                ("reward", float, rewards),
                ("terminated", bool, terminated),
                ("truncated", bool, truncated),
            )
        ]
        return (dict(self._view.to_policy(seen)), *numbers, infos)

    def _add(self, slot: int, is_reset: bool, value: Step) -> None:
        episode = self._episodes[slot]
        observations, rewards, terminated, truncated, infos = value
        for agent in observations.keys() - episode.agent_episodes.keys():
            check_module_id(agent, episode.module_for(agent), self._runner.module)
        if is_reset:
            self._last_observations[slot] = dict(observations)
            episode.add_env_reset(observations=observations, infos=infos)
            return
        last = self._last_observations[slot]
        gone = self._gone[slot]
        last.update(observations)
        gone.update(agent for flags in (terminated, truncated) for agent in flags if flags[agent] and agent != EVERYONE)
        is_over = terminated.get(EVERYONE) or truncated.get(EVERYONE)
        if not is_over and gone.issuperset(self._agents):  # Nobody is left who could join.
            is_over = (truncated if any(truncated.values()) else terminated)[EVERYONE] = True
        for agent in [agent for agent in last if is_over or agent in gone]:
            # An agent that leaves while it waits for its turn is often not shown once more.
            observations.setdefault(agent, last.pop(agent))
        actions, outputs = self._drawn[slot]
        before = episode.agent_steps()
        with compat.ending_only_by_flags(episode):
            episode.add_env_step(
                observations,
                actions,
                {**dict.fromkeys(actions, 0.0), **rewards},
                infos,
                terminateds=terminated,
                truncateds=truncated,
                extra_model_outputs=outputs,
            )
        self._agent_steps[slot] = episode.agent_steps() - before

    def _random_actions(self, episodes: list[MultiAgentEpisode]) -> list[ByAgent]:
        spaces = self._view.action_space
        return [
            {
                agent: random_action(spaces[agent], episode.agent_episodes[agent].get_infos(-1))  # type: ignore[index]
                for agent in episode.get_agents_to_act()
            }
            for episode in episodes
        ]

    def _note_actions(
        self, slots: list[int], actions: list[ByAgent], for_env: list[ByAgent], outputs: dict[str, list[ByAgent]]
    ) -> list[tuple[list[int], Rows]]:
        for row, slot in enumerate(slots):
            own = {agent: {WEIGHTS_SEQ_NO: compat.weights_number(self._runner)} for agent in actions[row]}
            for key, column in outputs.items():
                for agent, output in column[row].items():
                    own[agent][key] = output
            self._drawn[slot] = (actions[row], own)
        return value_rows([self._view.to_simulator(action) for action in for_env])

    def _truncate(self, episode: MultiAgentEpisode) -> None:
        episode.is_truncated = True
        for own in episode.agent_episodes.values():
            own.is_truncated = own.is_truncated or not own.is_terminated

    def _prune(self, chunk: MultiAgentEpisode) -> None:
        compat.drop_agents_without_steps(self._runner, chunk)


def _one_number(value: object, path: str) -> float:
    array = np.asarray(value)
    if array.size != 1 or array.dtype.kind not in "biuf":
        raise InvalidValueError(f"{path}: expected one number, got {value!r}")
    return float(array.item())


def check_module_id(agent: Hashable, module_id: str, known: Collection[str]) -> None:
    """Raises a ConfigError if `policy_mapping_fn` gave an agent a policy that does not exist."""
    if module_id not in known:
        raise ConfigError(
            f"`policy_mapping_fn` maps the agent {agent!r} to {module_id!r}, "
            f"but the policies are {sorted(known.keys())}"  # type: ignore[attr-defined]
        )
