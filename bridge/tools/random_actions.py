"""Random actions that a simulator will accept."""

from __future__ import annotations

from gymnasium import Space, spaces

from bridge.masks import find_mask, has_choices, legal_choices, sample_legal
from sim_protocol.spaces import Spaces, of_actors


def random_action(of: Spaces, result: tuple, *, obeys_masks: bool = True) -> object:
    """A random action for a result, which respects an action mask in its observation or info."""

    def sample(space: Space, observation: object, info: object) -> object:
        mask = find_mask(observation, info) if obeys_masks and has_choices(space) else None
        return space.sample() if mask is None else sample_legal(space, legal_choices(space, mask))

    observation, *_, info = result
    if not (of.multi_agent and isinstance(of.action, spaces.Dict)):
        return sample(of.action, observation, info)
    return {agent: sample(of.action[agent], own, (info or {}).get(agent)) for agent, own in of_actors(result).items()}
