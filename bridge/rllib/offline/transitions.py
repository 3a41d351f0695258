"""Turns the results and actions of running episodes into transitions. No I/O."""

from __future__ import annotations

import dataclasses
import uuid
from typing import Hashable, NamedTuple, Protocol

import numpy as np

from bridge.nested import Nested
from sim_protocol.spaces import EVERYONE


class Transition(NamedTuple):
    """One step of one agent, in the simulator's own values."""

    episode_id: str
    seed: int
    agent: Hashable  # None where there is only one
    t: int
    observation: Nested
    action: Nested
    reward: float
    next_observation: Nested
    terminated: bool
    truncated: bool


class Sink(Protocol):
    """Where transitions go."""

    def add(self, transition: Transition) -> None:
        """Takes a transition."""

    def end(self, episode_id: str) -> None:
        """Takes note that an episode has no more transitions, even if its last one does not say so."""


@dataclasses.dataclass
class _Agent:
    """An agent's transition so far."""

    observation: Nested
    t: int = 0
    has_acted: bool = False
    action: Nested = None
    reward: float = 0.0


class EpisodeTransitions:
    """Follows one episode. An agent's transition lasts from its action until it is next observed, or leaves.

    Args:
        sink: takes the transitions.
        seed: the episode's.
        first: the value of the reset's result.
        multi_agent: whether values are keyed by agent.
    """

    def __init__(self, sink: Sink, seed: int, first: tuple[Nested, ...], *, multi_agent: bool) -> None:
        self.id = uuid.uuid4().hex
        self._sink = sink
        self._seed = seed
        self._multi_agent = multi_agent
        self._agents = {agent: _Agent(seen) for agent, seen in self._by_agent(first[0]).items()}

    def _by_agent(self, value: Nested) -> dict[Hashable, Nested]:
        return value if self._multi_agent else {None: value}

    def acted(self, action: Nested) -> None:
        """Takes the action that was sent."""
        for name, own in self._by_agent(action).items():
            if name in self._agents:
                self._agents[name].has_acted = True
                self._agents[name].action = own

    def stepped(self, value: tuple[Nested, ...], *, is_cut_off: bool) -> None:
        """Takes the value of a step's result. With `is_cut_off`, the trainer ends the episode here."""
        observations, rewards, terminated, truncated = map(self._by_agent, value[:4])
        for name, agent in list(self._agents.items()):
            agent.reward += np.asarray(rewards.get(name, 0.0)).item()
            is_truncated = bool(truncated.get(name) or truncated.get(EVERYONE))
            is_terminated = bool(terminated.get(name) or (terminated.get(EVERYONE) and not truncated.get(name)))
            is_truncated = is_truncated or (is_cut_off and not is_terminated)
            if name in observations or is_terminated or is_truncated:
                self._complete(name, observations.get(name, agent.observation), is_terminated, is_truncated)
            if is_terminated or is_truncated:
                del self._agents[name]
                observations = {other: seen for other, seen in observations.items() if other != name}
        for name in observations.keys() - self._agents.keys():
            self._agents[name] = _Agent(observations[name])

    def _complete(self, name: Hashable, observation: Nested, terminated: bool, truncated: bool) -> None:
        agent = self._agents[name]
        if agent.has_acted:
            step = (agent.t, agent.observation, agent.action, agent.reward, observation, terminated, truncated)
            self._sink.add(Transition(self.id, self._seed, name, *step))
            agent.t += 1
            agent.reward = 0.0
            agent.has_acted = False
        agent.observation = observation

    def end(self) -> None:
        """Takes note that the episode is over, in whatever way."""
        self._sink.end(self.id)
