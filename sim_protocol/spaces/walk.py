"""Walks through the Dict and Tuple spaces around a space's leaves."""

from __future__ import annotations

from typing import Callable, Iterator

from gymnasium import Space, spaces


def inside(path: str, key: object) -> str:
    """The path to a member, as a user would write it: `observation["arm"]`."""
    return f'{path}["{key}"]' if isinstance(key, str) else f"{path}[{key}]"


def members(space: Space) -> list[tuple[str | int, Space]] | None:
    """The keys and members of a Dict or Tuple space, in its own order. None for a leaf."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    if isinstance(space, spaces.Tuple):
        return list(enumerate(space.spaces))
    return None


def leaves_of(space: Space) -> Iterator[Space]:
    """Every leaf of a space."""
    inner = members(space)
    if inner is None:
        yield space
    for _, member in inner or ():
        yield from leaves_of(member)


def map_value(convert: Callable[[Space, object, str], object], space: Space, value: object, path: str) -> object:
    """A value that fits the space, with each leaf replaced by `convert(its space, it, its path)`.

    Keys that the value lacks are skipped, as absent agents are.
    """
    inner = members(space)
    if inner is None:
        return convert(space, value, path)
    if isinstance(value, dict):
        present = [(key, member) for key, member in inner if key in value]
        return {key: map_value(convert, member, value[key], inside(path, key)) for key, member in present}
    pairs = zip(inner, value)  # type: ignore[call-overload]
    return tuple(map_value(convert, member, item, inside(path, index)) for (index, member), item in pairs)
