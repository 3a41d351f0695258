"""Action masks: where a simulator gives them, and what they allow.

A mask is read into one flat array of bools, with an entry for each output of a policy: one for each
choice of a Discrete, and two for each number of a Box, which are always true.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import NDArray

from sim_protocol.errors import ConfigError
from sim_protocol.spaces import MASK_KEY

# Where a simulator gives its masks. Plans store these.
IN_OBSERVATION = "the observation"
IN_INFO = "the info"
FROM_METHOD = "action_masks()"


def find_mask(observation: object, info: object) -> object:
    """The mask in an observation or its info, or None."""
    for holder in (observation, info):
        if isinstance(holder, dict) and holder.get(MASK_KEY) is not None:
            return holder[MASK_KEY]
    return None


def has_choices(space: Space) -> bool:
    """Whether a mask could apply to some part of an action space."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return any(has_choices(member) for _, member in members(space))
    return isinstance(space, (spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary))


def legal_choices(space: Space, mask: object) -> NDArray[np.bool_]:
    """Reads a mask for an action space. Where it leaves a choice no option, as in a last state, all are legal.

    Raises:
        ConfigError: if the mask does not fit the space.
    """
    sizes = choice_sizes(space)
    try:
        legal = _read(space, mask)
    except (ValueError, TypeError):
        legal = None
    if legal is None or legal.size != sum(sizes):
        raise ConfigError(
            f"`{MASK_KEY}` does not fit the actions {space}: it needs {sum(sizes)} flags, one for each choice. "
            "Correct it, or set `action_masks` to false in the env config"
        )
    start = 0
    for size in sizes:
        options = legal[start : start + size]
        if not options.any():
            options[:] = True
        start += size
    return legal


def sample_legal(space: Space, legal: NDArray[np.bool_]) -> object:
    """A random action among those that `legal_choices` allows."""
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        drawn = {}
        for key, member in members(space):
            size = sum(choice_sizes(member))
            drawn[key] = sample_legal(member, legal[:size])
            legal = legal[size:]
        return drawn if isinstance(space, spaces.Dict) else tuple(drawn.values())
    if not has_choices(space):
        return space.sample()
    groups = np.split(legal, np.cumsum(choice_sizes(space))[:-1])
    chosen = [space.np_random.choice(np.flatnonzero(options)) for options in groups]
    return (np.reshape(chosen, space.shape or ()) + getattr(space, "start", 0)).astype(space.dtype)[()]


def members(space: spaces.Dict | spaces.Tuple) -> list[tuple[str | int, Space]]:
    """The keys and members of a space, in the order of a policy's outputs, for which RLlib sorts keys."""
    return sorted(space.spaces.items()) if isinstance(space, spaces.Dict) else list(enumerate(space.spaces))


def choice_sizes(space: Space) -> list[int]:
    """How many flags a mask has for each choice in an action."""
    if isinstance(space, spaces.Discrete):
        return [int(space.n)]
    if isinstance(space, spaces.MultiDiscrete):
        return [int(size) for size in space.nvec.flat]
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return [size for _, member in members(space) for size in choice_sizes(member)]
    return [2] * int(np.prod(space.shape or ()))


def _read(space: Space, mask: object) -> NDArray[np.bool_]:
    if isinstance(space, spaces.Dict) and isinstance(mask, Mapping):
        return np.concatenate([_read(member, mask.get(key)) for key, member in members(space)])
    if isinstance(space, spaces.Tuple) and isinstance(mask, (tuple, list)) and len(mask) == len(space):
        return np.concatenate([_read(member, part) for member, part in zip(space, mask)])
    if mask is None or not has_choices(space):
        return np.ones(sum(choice_sizes(space)), np.bool_)
    parts = mask if isinstance(mask, (tuple, list)) else [mask]
    flags = np.concatenate([np.asarray(part, np.float64).reshape(-1) for part in parts])
    if isinstance(space, spaces.MultiBinary) and 2 * flags.size == sum(choice_sizes(space)):
        # One flag for each bit could mean "may be set", or Gymnasium's "must be 0, must be 1, or is free".
        raise ValueError
    is_additive = flags.min() < 0  # It is meant to be added to logits: 0 if legal, and very negative if not.
    return flags == 0 if is_additive else flags > 0
