"""Gives PettingZoo and RLlib multi-agent simulators one interface: dicts keyed by agent.

They are recognised by their attributes, so that neither library has to be installed.
"""

from __future__ import annotations

from typing import Any

from gymnasium import spaces

from sim_protocol.errors import ConfigError
from sim_protocol.spaces import EVERYONE, Spaces


def adapt_multi_agent(env: Any) -> tuple[Any, Spaces] | None:
    adapted: Any
    inner = getattr(env, "unwrapped", env)
    if hasattr(inner, "get_observation_space") and hasattr(inner, "possible_agents"):
        adapted, observed, acted = env, inner.get_observation_space, inner.get_action_space
        agents = inner.possible_agents or inner.agents or list(inner.observation_spaces or ())
    elif hasattr(env, "possible_agents") and callable(env.observation_space):
        adapted = _TurnBased(env) if hasattr(env, "agent_iter") else _Parallel(env)
        agents, observed, acted = env.possible_agents, env.observation_space, env.action_space
    else:
        return None
    if not agents:
        raise ConfigError("a multi-agent simulator must list its agents in `possible_agents`")
    by_agent = [spaces.Dict([(agent, space_of(agent)) for agent in agents]) for space_of in (observed, acted)]
    return adapted, Spaces(by_agent[0], by_agent[1], multi_agent=True)


class _PettingZoo:
    def __init__(self, env: Any) -> None:
        self.unwrapped = env

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unwrapped, name)

    def _flag_everyone(self, terminated: dict[Any, Any], truncated: dict[Any, Any]) -> tuple[Any, Any]:
        over = not self.unwrapped.agents
        # RLlib lays "__all__" over each agent's flag, and a truncated agent must not terminate.
        cut_short = over and any(truncated[agent] and not terminated.get(agent) for agent in truncated)
        return {**terminated, EVERYONE: over and not cut_short}, {**truncated, EVERYONE: cut_short}


class _Parallel(_PettingZoo):
    def step(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        observations, rewards, terminated, truncated, infos = self.unwrapped.step(actions)
        return (observations, rewards, *self._flag_everyone(terminated, truncated), infos)


class _TurnBased(_PettingZoo):
    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        self.unwrapped.reset(seed=seed, options=options)
        observations, *_, infos = self._until_next_turn()
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> tuple[Any, ...]:
        agent = self.unwrapped.agent_selection
        if agent not in actions:
            raise ValueError(f"it is the turn of {agent!r}, but the actions are for {list(actions)}")
        self.unwrapped.step(actions[agent])
        return self._until_next_turn()

    def _until_next_turn(self) -> tuple[Any, ...]:
        """Collects the last words of agents that have left, then the view of the one to move."""
        env = self.unwrapped
        columns: list[dict[Any, Any]] = [{}, {}, {}, {}, {}]
        observations, rewards, terminated, truncated, infos = columns
        while env.agents:
            agent = env.agent_selection
            for column, item in zip(columns, env.last()):
                column[agent] = item
            if not (terminated[agent] or truncated[agent]):
                break
            env.step(None)
        return (observations, rewards, *self._flag_everyone(terminated, truncated), infos)
