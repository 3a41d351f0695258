"""Gymnasium spaces to and from messages. Each `_pack` sits beside its `_unpack`."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import singledispatch
from typing import Callable, Iterable, Sequence

import numpy as np
from gymnasium import Space, spaces
from numpy.typing import DTypeLike

from sim_protocol.errors import ConfigError, ProtocolError
from sim_protocol.limits import MAX_DEPTH, MAX_PARTS_IN_VALUE, MAX_SPACE_ELEMENTS
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.layout import pack_key, parse_dtype, parse_shape, unpack_key

# The key of a multi-agent flag that speaks for the whole episode.
EVERYONE = "__all__"
# The key under which an observation or an info says which actions are legal.
MASK_KEY = "action_mask"


class OpaqueSpace(spaces.Space):
    """Stands for a simulator's own kind of space, whose rules only the simulator knows."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def contains(self, x: object) -> bool:
        return True

    def sample(self, mask: object = None, probability: object = None) -> object:
        raise ConfigError(f"{self.name} is the simulator's own kind of space, and cannot be sampled here")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, OpaqueSpace) and other.name == self.name

    def __repr__(self) -> str:
        return f"OpaqueSpace({self.name})"


@dataclass(frozen=True)
class Spaces:
    """A simulator's spaces. With `multi_agent`, both are Dicts keyed by agent."""

    observation: Space
    action: Space
    multi_agent: bool = False

    @property
    def agents(self) -> dict[str, Spaces]:
        """Each agent's own spaces. It is empty for a single agent."""
        if not (
            self.multi_agent and isinstance(self.observation, spaces.Dict) and isinstance(self.action, spaces.Dict)
        ):
            return {}
        return {agent: Spaces(own, self.action[agent]) for agent, own in self.observation.spaces.items()}

    def pack(self) -> pb.Spaces:
        return pb.Spaces(
            observation=pack_space(self.observation), action=pack_space(self.action), multi_agent=self.multi_agent
        )

    @classmethod
    def unpack(cls, message: pb.Spaces) -> Spaces:
        both = unpack_space(message.observation), unpack_space(message.action)
        if message.multi_agent and not all(isinstance(space, spaces.Dict) for space in both):
            raise ProtocolError("multi-agent spaces must be Dicts keyed by agent")
        return cls(*both, message.multi_agent)

    def ends_episode(self, result: Sequence) -> bool:
        """Whether the flags of a step's results say that the episode is over."""
        if self.multi_agent:
            return bool(result[2].get(EVERYONE) or result[3].get(EVERYONE))
        return bool(result[2] or result[3])


def of_actors(result: Sequence) -> dict:
    """A multi-agent result's observations, for the agents that are to act on them."""
    observations, _, terminated, truncated, _ = result
    return {agent: own for agent, own in observations.items() if not (terminated.get(agent) or truncated.get(agent))}


@singledispatch
def pack_space(space: object) -> pb.Space:
    """A space as a message."""
    if not isinstance(space, spaces.Space):
        kind = f"{type(space).__module__}.{type(space).__name__}"
        raise ConfigError(f"a simulator's spaces must come from gymnasium.spaces, not {kind}")
    return pb.Space(opaque=space.name if isinstance(space, OpaqueSpace) else type(space).__name__)


def unpack_space(message: pb.Space) -> Space:
    """The space in a message. Raises a ProtocolError if that is malformed or too large."""
    _check_size(message, 0, [MAX_PARTS_IN_VALUE, MAX_SPACE_ELEMENTS])
    try:
        return _unpack(message)
    except (AssertionError, ValueError, TypeError, IndexError, OverflowError) as error:
        raise ProtocolError(f"bad space: {error}") from None


def _check_size(message: pb.Space, depth: int, left: list[int]) -> None:
    kind = message.WhichOneof("kind")
    if kind is None:
        raise ProtocolError("a space has no kind")
    body = getattr(message, kind)
    left[0] -= 1
    left[1] -= math.prod(parse_shape(getattr(body, "shape", ())))
    if depth > MAX_DEPTH or min(left) < 0:
        raise ProtocolError(f"a space nests over {MAX_DEPTH} deep, or has over {MAX_SPACE_ELEMENTS:,} elements")
    for inner in getattr(body, "spaces", ()):
        _check_size(inner, depth + 1, left)


def _unpack(message: pb.Space) -> Space:
    kind = str(message.WhichOneof("kind"))
    return _UNPACK[kind](getattr(message, kind))


def _one_or_all(array: np.ndarray) -> bytes:
    flat = array.reshape(-1)
    first: bytes = flat[:1].tobytes()
    return first if flat.tobytes() == first * flat.size else flat.tobytes()


def _spread(data: bytes, dtype: DTypeLike, shape: tuple[int, ...]) -> np.ndarray:
    flat = np.frombuffer(data, dtype)
    return np.full(shape, flat[0]) if flat.size == 1 else flat.reshape(shape).copy()


@pack_space.register(spaces.Box)
def _pack_box(space: spaces.Box) -> pb.Space:
    box = pb.Space.Box(
        dtype=np.dtype(space.dtype).str,
        shape=space.shape,
        low=_one_or_all(np.asarray(space.low, space.dtype)),
        high=_one_or_all(np.asarray(space.high, space.dtype)),
    )
    if np.dtype(space.dtype).kind != "f" and not space.is_bounded():
        box.unbounded_below = _one_or_all(~space.bounded_below)
        box.unbounded_above = _one_or_all(~space.bounded_above)
    return pb.Space(box=box)


def _unpack_box(box: pb.Space.Box) -> Space:
    dtype = parse_dtype(box.dtype)
    shape = tuple(box.shape)
    if dtype.kind not in "biuf":
        raise ProtocolError(f"a Box cannot hold {dtype}")
    space = spaces.Box(_spread(box.low, dtype, shape), _spread(box.high, dtype, shape), shape, dtype.type)
    if box.unbounded_below:
        space.bounded_below = _spread(box.unbounded_below, np.uint8, shape) == 0
    if box.unbounded_above:
        space.bounded_above = _spread(box.unbounded_above, np.uint8, shape) == 0
    return space


@pack_space.register(spaces.Discrete)
def _pack_discrete(space: spaces.Discrete) -> pb.Space:
    return pb.Space(discrete=pb.Space.Discrete(n=int(space.n), start=int(space.start), dtype=np.dtype(space.dtype).str))


def _unpack_discrete(body: pb.Space.Discrete) -> Space:
    dtype = parse_dtype(body.dtype or "<i8")
    # Gymnasium before 1.2.2 has no such argument.
    unusual: dict = {} if dtype == np.int64 else {"dtype": dtype}
    return spaces.Discrete(body.n, start=body.start, **unusual)


@pack_space.register(spaces.MultiDiscrete)
def _pack_multi_discrete(space: spaces.MultiDiscrete) -> pb.Space:
    n, start = space.nvec.reshape(-1).tolist(), space.start.reshape(-1).tolist()
    return pb.Space(
        multi_discrete=pb.Space.MultiDiscrete(shape=space.shape, n=n, start=start, dtype=np.dtype(space.dtype).str)
    )


def _unpack_multi_discrete(body: pb.Space.MultiDiscrete) -> Space:
    n = np.reshape(list(body.n), tuple(body.shape))
    start = np.reshape(list(body.start), n.shape) if body.start else None
    dtype = parse_dtype(body.dtype or "<i8")
    if dtype.kind not in "iu":
        raise ProtocolError(f"a MultiDiscrete cannot hold {dtype}")
    return spaces.MultiDiscrete(n, dtype=dtype.type, start=start)


@pack_space.register(spaces.MultiBinary)
def _pack_multi_binary(space: spaces.MultiBinary) -> pb.Space:
    return pb.Space(multi_binary=pb.Space.MultiBinary(shape=space.shape, given_as_shape=not isinstance(space.n, int)))


def _unpack_multi_binary(body: pb.Space.MultiBinary) -> Space:
    return spaces.MultiBinary(list(body.shape) if body.given_as_shape or len(body.shape) != 1 else body.shape[0])


@pack_space.register(spaces.Text)
def _pack_text(space: spaces.Text) -> pb.Space:
    # Sorted, because the default charset is a set, whose order differs between processes.
    charset = "".join(sorted(space.character_set))
    return pb.Space(text=pb.Space.Text(min_length=space.min_length, max_length=space.max_length, charset=charset))


def _unpack_text(body: pb.Space.Text) -> Space:
    return spaces.Text(body.max_length, min_length=body.min_length, charset=body.charset)


def _group(members: Iterable[Space], keys: Iterable[pb.Key] = (), stack: bool = False) -> pb.Space.Group:
    return pb.Space.Group(spaces=[pack_space(member) for member in members], keys=keys, stack=stack)


def _members(group: pb.Space.Group) -> list:
    return [_unpack(member) for member in group.spaces]


@pack_space.register(spaces.Dict)
def _pack_dict(space: spaces.Dict) -> pb.Space:
    return pb.Space(dict=_group(space.spaces.values(), keys=[pack_key(key) for key in space.spaces]))


def _unpack_dict(group: pb.Space.Group) -> Space:
    keys: list = [unpack_key(key) for key in group.keys]
    if not len(set(keys)) == len(keys) == len(group.spaces):
        raise ProtocolError("a Dict space needs one distinct key for each member")
    return spaces.Dict(list(zip(keys, _members(group))))  # Pairs keep their order; a dict is sorted.


@pack_space.register(spaces.Tuple)
def _pack_tuple(space: spaces.Tuple) -> pb.Space:
    return pb.Space(tuple=_group(space.spaces))


@pack_space.register(spaces.Sequence)
def _pack_sequence(space: spaces.Sequence) -> pb.Space:
    return pb.Space(sequence=_group([space.feature_space], stack=space.stack))


@pack_space.register(spaces.Graph)
def _pack_graph(space: spaces.Graph) -> pb.Space:
    return pb.Space(graph=_group(s for s in (space.node_space, space.edge_space) if s is not None))


def _unpack_graph(group: pb.Space.Group) -> Space:
    nodes, *edges = _members(group)
    return spaces.Graph(nodes, edges[0] if edges else None)


if hasattr(spaces, "OneOf"):  # Since Gymnasium 1.0.
    pack_space.register(spaces.OneOf, lambda space: pb.Space(one_of=_group(space.spaces)))


_UNPACK: dict[str, Callable[..., Space]] = {
    "box": _unpack_box,
    "discrete": _unpack_discrete,
    "multi_discrete": _unpack_multi_discrete,
    "multi_binary": _unpack_multi_binary,
    "text": _unpack_text,
    "dict": _unpack_dict,
    "tuple": lambda group: spaces.Tuple(_members(group)),
    "sequence": lambda group: spaces.Sequence(_members(group)[0], stack=group.stack),
    "graph": _unpack_graph,
    "one_of": lambda group: spaces.OneOf(_members(group)),
    "opaque": OpaqueSpace,
}
