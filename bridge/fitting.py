"""How a simulator's spaces fit the default model: what is reshaped, what is left out, and what cannot be trained.

It needs neither Ray nor torch, so `check` can say what `train` will do.
"""

from __future__ import annotations

from typing import Iterator, List, NamedTuple, Sequence, Union

import numpy as np
from gymnasium import Space, spaces

from sim_protocol.errors import ConfigError
from sim_protocol.spaces import OpaqueSpace, Spaces
from sim_protocol.spaces.conform import ARRAY_SPACES
from sim_protocol.spaces.walk import inside

# The keys and indices that lead from the root of a space to one of its leaves.
Path = List[Union[str, int]]

# Anything smaller has no room for a convolution, and is read as a list of numbers.
_SMALLEST_SIDE = 5
_SMALLEST_GREY_SIDE = 16
# Choices are read as one-hot vectors.
_MOST_CHOICES = 1_000_000


class ImageShape(NamedTuple):
    """An array seen as (before, height, width, after). The first and the last together are its channels."""

    before: int
    height: int
    width: int
    after: int


def image_shape(space: Space) -> ImageShape | None:
    """How to read a Box as an image, or None if it is none. Channels are on the shorter of the outer axes."""
    if not isinstance(space, spaces.Box):
        return None
    shape = space.shape
    if len(shape) == 2 and space.dtype == np.uint8 and min(shape) >= _SMALLEST_GREY_SIDE:
        image = ImageShape(1, shape[0], shape[1], 1)
    elif len(shape) == 3:
        image = ImageShape(shape[0], shape[1], shape[2], 1) if shape[0] < shape[2] else ImageShape(1, *shape)
    elif len(shape) == 4 and shape[1] < shape[3]:  # Stacked frames, each with its channels first.
        image = ImageShape(shape[0] * shape[1], shape[2], shape[3], 1)
    elif len(shape) == 4:
        image = ImageShape(*shape)
    else:
        return None
    return image if min(image.height, image.width) >= _SMALLEST_SIDE else None


def leaves(space: Space, path: Sequence[str | int] = ()) -> Iterator[tuple[Path, Space]]:
    """Every leaf of a space with its path, in the order in which RLlib flattens them."""
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=lambda key: (isinstance(key, str), key)):
            yield from leaves(space[key], [*path, key])
    elif isinstance(space, spaces.Tuple):
        for index, member in enumerate(space.spaces):
            yield from leaves(member, [*path, index])
    else:
        yield list(path), space


def has_same_shapes(found: Spaces, expected: Spaces) -> bool:
    """Whether a policy for some spaces fits others. Bounds of observations may differ: no model depends on them."""

    def shapes(of: Spaces) -> list[object]:
        return [(path, type(leaf), leaf.shape, getattr(leaf, "n", None)) for path, leaf in leaves(of.observation)]

    return bool(found.action == expected.action) and repr(shapes(found)) == repr(shapes(expected))


def name_of(root: str, path: Path) -> str:
    """A path as a user would write it, as in `observation["arm"][0]`."""
    for key in path:
        root = inside(root, key)
    return root


def shape_of(leaf: Space) -> tuple[int, ...]:
    """The shape of a leaf that is an array."""
    return leaf.shape or ()


def flat_size(leaf: Space) -> int:
    """How many numbers a leaf becomes when it is flattened."""
    return int(spaces.flatdim(leaf))


def unfit_leaves(observation: Space, *, multi_agent: bool) -> list[Path]:
    """The leaves of an observation that the default model cannot take.

    Raises:
        ConfigError: if that leaves a policy nothing to see.
    """
    unfit: list[Path] = []
    for root, space in _by_agent(observation, multi_agent):
        found = list(leaves(space, root))
        own = [path for path, leaf in found if not _is_fit(leaf)]
        if len(own) == len(found):
            raise ConfigError(
                f"{name_of('observation', root)} is {_show(space)}, which the default model cannot take. "
                "Wrap the simulator so that it gives arrays of fixed size, or give RLlib a module of your own"
            )
        unfit += own
    return unfit


def check_actions(action: Space) -> None:
    """Raises a ConfigError if the default model cannot choose from an action space."""
    for path, leaf in list(leaves(action)) or [([], action)]:
        if not _is_fit(leaf):
            raise ConfigError(
                f"{name_of('action', path)} is {_show(leaf)}, which the default model cannot give. Wrap the simulator "
                "so that it takes a Box, Discrete, MultiDiscrete or MultiBinary, or give RLlib a module of your own"
            )


def describe_fit(real: Spaces) -> str:
    """One line on what training will leave out. Raises a ConfigError if it cannot train at all."""
    check_actions(real.action)
    unfit = unfit_leaves(real.observation, multi_agent=real.multi_agent)
    if not unfit:
        return "the default model takes these spaces"
    return f"the default model takes all but {', '.join(name_of('observation', path) for path in unfit)}"


def _by_agent(space: Space, multi_agent: bool) -> list[tuple[Path, Space]]:
    if multi_agent and isinstance(space, spaces.Dict):
        return [([agent], own) for agent, own in space.items()]
    return [([], space)]


def _is_fit(leaf: Space) -> bool:
    if isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
        return 0 < flat_size(leaf) <= _MOST_CHOICES
    return isinstance(leaf, ARRAY_SPACES) and flat_size(leaf) > 0


def _show(space: Space) -> str:
    is_own_kind = isinstance(space, OpaqueSpace)
    return f"a {getattr(space, 'name', type(space).__name__)}" if is_own_kind or len(repr(space)) > 60 else repr(space)
