"""Gives PettingZoo and RLlib multi-agent simulators one interface: dicts keyed by agent.

They are recognised by their attributes, so that neither library has to be installed.
"""

from __future__ import annotations

from typing import Callable, Hashable, Protocol, Sequence

from gymnasium import Space, spaces

from sim_protocol.errors import ConfigError
from sim_protocol.spaces import EVERYONE, Spaces


class _PettingZooEnv(Protocol):
    """What is used of either kind of PettingZoo env."""

    agents: list[Hashable]
    agent_selection: Hashable
    reset: Callable[..., object]
    step: Callable[..., tuple]
    last: Callable[[], tuple]


def adapt_multi_agent(env: object) -> tuple[object, Spaces] | None:
    """A multi-agent simulator with that interface, and its spaces. None if it has a single agent."""
    inner = getattr(env, "unwrapped", env)
    if hasattr(inner, "get_observation_space") and hasattr(inner, "possible_agents"):
        listed = (getattr(inner, name, None) for name in ("possible_agents", "agents", "observation_spaces"))
        return env, _by_agent(inner, list(next(filter(None, listed), ())), "get_")
    if hasattr(env, "possible_agents") and callable(getattr(env, "observation_space", None)):
        kind = _TurnBased if hasattr(env, "agent_iter") else _Parallel
        return kind(env), _by_agent(env, env.possible_agents, "")  # type: ignore[arg-type]
    return None


def _by_agent(env: object, agents: Sequence[str], prefix: str) -> Spaces:
    if not agents:
        raise ConfigError("a multi-agent simulator must list its agents in `possible_agents`")

    def space(name: str) -> Space:
        own = [(agent, getattr(env, prefix + name)(agent)) for agent in agents]
        for agent, found in own:
            if found is None:
                raise ConfigError(f"the `{name}` of the agent {agent!r} is not set. Set it in the constructor")
        return spaces.Dict(own)

    return Spaces(space("observation_space"), space("action_space"), multi_agent=True)


class _PettingZoo:
    def __init__(self, env: _PettingZooEnv) -> None:
        self.unwrapped = env

    def __getattr__(self, name: str) -> object:
        return getattr(self.unwrapped, name)

    def _flag_everyone(self, terminated: dict, truncated: dict) -> tuple[dict, dict]:
        over = not self.unwrapped.agents
        # RLlib lays "__all__" over each agent's flag, and a truncated agent must not terminate.
        cut_short = over and any(truncated[agent] and not terminated.get(agent) for agent in truncated)
        return {**terminated, EVERYONE: over and not cut_short}, {**truncated, EVERYONE: cut_short}


class _Parallel(_PettingZoo):
    def step(self, actions: dict) -> tuple:
        observations, rewards, terminated, truncated, infos = self.unwrapped.step(actions)
        return (observations, rewards, *self._flag_everyone(terminated, truncated), infos)


class _TurnBased(_PettingZoo):
    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[dict, dict]:
        self.unwrapped.reset(seed=seed, options=options)
        observations, *_, infos = self._until_next_turn()
        return observations, infos

    def step(self, actions: dict) -> tuple:
        agent = self.unwrapped.agent_selection
        if agent not in actions:
            raise ValueError(f"it is the turn of {agent!r}, but the actions are for {list(actions)}")
        self.unwrapped.step(actions[agent])
        return self._until_next_turn()

    def _until_next_turn(self) -> tuple:
        """Collects the last results of agents that have left, then the view of the one to move."""
        env = self.unwrapped
        columns: list[dict] = [{}, {}, {}, {}, {}]
        observations, rewards, terminated, truncated, infos = columns
        while env.agents:
            agent = env.agent_selection
            for column, item in zip(columns, env.last()):
                column[agent] = item
            if not (terminated[agent] or truncated[agent]):
                break
            env.step(None)
        return (observations, rewards, *self._flag_everyone(terminated, truncated), infos)
