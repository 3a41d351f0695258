"""Values of a space, which are arrays nested in dicts and tuples."""

from __future__ import annotations

from typing import Any, Callable, Dict, Hashable, Sequence, Tuple

from gymnasium import Space, spaces

from bridge.fitting import Path

# A value whose structure is known only at run time: one of a space, a batch of them, or a setting of RLlib.
Nested = Any
# What a simulator gives beside an observation. With several agents, it holds one such dict for each.
Info = Dict[Hashable, Nested]
# The value of a result: observation, reward, terminated, truncated and info.
Step = Tuple[Nested, ...]
# What RLlib reports of an iteration: figures, in dicts that are nested by topic.
Results = Dict[str, Nested]


def leaf_at(value: Nested, path: Sequence[Hashable]) -> Nested:
    """The part of a value that a path leads to."""
    for key in path:
        value = value[key]
    return value


def build(space: Space, make_leaf: Callable[[Path, Space], Nested], path: Sequence[str | int] = ()) -> Nested:
    """A value with the structure of a space, whose leaves are made from their paths and their spaces."""
    if isinstance(space, spaces.Dict):
        return {key: build(member, make_leaf, [*path, key]) for key, member in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(build(member, make_leaf, [*path, index]) for index, member in enumerate(space))
    return make_leaf(list(path), space)


def row_of(space: Space, batch: Nested, row: int) -> Nested:
    """One value from a batch, in which each leaf has a first axis for the rows."""
    return build(space, lambda path, _: leaf_at(batch, path)[row])
