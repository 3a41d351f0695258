"""Finds the element of an observation that is outside its space."""

from __future__ import annotations

import numpy as np
from gymnasium import Space, spaces

from sim_protocol.spaces.conform import own_form
from sim_protocol.spaces.walk import map_value


def first_outside(space: Space, observation: object) -> str | None:
    """A sentence on the first such element, if there is one. The observation has the space's structure."""
    problems: list[str] = []

    def look(leaf: Space, value: object, path: str) -> None:
        own = own_form(leaf, value, path)
        if not leaf.contains(own):
            problems.append(_explain(leaf, own, path))

    map_value(look, space, observation, "observation")
    return problems[0] if problems else None


def _explain(leaf: Space, value: object, path: str) -> str:
    if isinstance(leaf, spaces.Box):
        low = leaf.low
        high = leaf.high
    elif isinstance(leaf, spaces.MultiDiscrete):
        low = leaf.start
        high = leaf.start + leaf.nvec - 1
    elif isinstance(leaf, spaces.MultiBinary):
        low = np.zeros(leaf.shape, int)
        high = low + 1
    else:
        return f"{path} is {str(value)[:200]}, outside {leaf}"
    array = np.asarray(value)
    outside = np.argwhere(~((low <= array) & (array <= high)))
    index = tuple(outside[0].tolist())
    others = f", and {len(outside) - 1} more elements are outside theirs" if len(outside) > 1 else ""
    bounds = f"{low[index]!s} to {high[index]!s}"
    return f"{path}{list(index) or ''} is {array[index]!s}, outside its bounds of {bounds}{others}"
