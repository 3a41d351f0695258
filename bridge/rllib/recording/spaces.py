"""A simulator's spaces as its policy sees them, and the conversions between the two.

RLlib ignores `start`, so every choice starts at 0. For the default model, leaves that it cannot take
are left out as well, and each part of an action becomes a vector or a choice.
"""

from __future__ import annotations

from typing import Callable, NamedTuple, TypedDict

import numpy as np
from gymnasium import Space, spaces
from gymnasium.vector import VectorEnv
from gymnasium.vector.utils import batch_space
from numpy.typing import NDArray
from ray.rllib.env.multi_agent_env import MultiAgentEnv
from ray.rllib.env.vector.sync_vector_multi_agent_env import SyncVectorMultiAgentEnv

from bridge.fitting import Path
from bridge.nested import Nested
from sim_protocol.spaces import Spaces

Conversion = Callable[[Nested], Nested]


class Fitting(TypedDict):
    """How the spaces were fitted to the default model. It is stored in the plan."""

    left_out: list[Path]


class _Fitted(NamedTuple):
    """A space as the policy sees it, and the conversion of its values."""

    space: Space
    convert: Conversion | None  # None if values stay as they are


class PolicySpaces:
    """The policy's spaces. Without a `fitting`, as for a module of the user's own, only `start` changes."""

    def __init__(self, real: Spaces, fitting: Fitting | None = None) -> None:
        self.real = real
        if fitting is None:
            observation = _fit(real.observation, _observation_from_zero)
            action = _fit(real.action, _action_from_zero)
        else:
            observation = _fit(real.observation, _default_observation, fitting["left_out"])
            action = _fit(real.action, _default_action)
        self.observation_space, self._convert_observations = observation
        self.action_space, self._convert_actions = action

    def to_policy(self, observations: Nested) -> Nested:
        """Converts one observation of the simulator, or a batch."""
        return self._convert_observations(observations) if self._convert_observations else observations

    def to_simulator(self, actions: Nested) -> Nested:
        """Converts one action of the policy, or a batch."""
        return self._convert_actions(actions) if self._convert_actions else actions

    def spaces_only_env(self, num_envs: int) -> VectorEnv:
        """What RLlib and its callbacks find in `runner.env`: the spaces, and nothing to step."""
        if not self.real.multi_agent:
            return _SpacesOnly(self, num_envs)
        env = _AgentSpacesOnly(self)
        return SyncVectorMultiAgentEnv([lambda: env] * num_envs)


class _SpacesOnly(VectorEnv):
    """A vector env that has spaces, and cannot be stepped."""

    def __init__(self, seen: PolicySpaces, num_envs: int) -> None:
        self.num_envs = num_envs
        self.single_observation_space = seen.observation_space
        self.single_action_space = seen.action_space
        self.observation_space = batch_space(seen.observation_space, num_envs)
        self.action_space = batch_space(seen.action_space, num_envs)


class _AgentSpacesOnly(MultiAgentEnv):
    """A multi-agent env that has spaces, and cannot be stepped."""

    def __init__(self, seen: PolicySpaces) -> None:
        assert isinstance(seen.observation_space, spaces.Dict) and isinstance(seen.action_space, spaces.Dict)
        self.metadata: dict[str, object] = {}
        self.observation_spaces = dict(seen.observation_space)
        self.action_spaces = dict(seen.action_space)
        self.agents = list(self.observation_spaces)
        super().__init__()


def _fit(space: Space, fit_leaf: Callable[[Space], _Fitted], left_out: list[Path] | None = None) -> _Fitted:
    if not isinstance(space, (spaces.Dict, spaces.Tuple)):
        return fit_leaf(space)
    members: dict[str | int, _Fitted] = {}
    for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
        below = [path[1:] for path in left_out or () if path[0] == key]
        if [] not in below:
            members[key] = _fit(member, fit_leaf, below)
    if len(members) == len(space) and not any(member.convert for member in members.values()):
        return _Fitted(space, None)

    def convert(key: str | int, value: Nested) -> Nested:
        conversion = members[key].convert
        return conversion(value) if conversion else value

    if isinstance(space, spaces.Tuple):
        fitted = spaces.Tuple([member.space for member in members.values()])
        return _Fitted(
            fitted, lambda value: tuple(convert(key, part) for key, part in enumerate(value) if key in members)
        )
    pairs: list[tuple[Nested, Space]] = [(key, member.space) for key, member in members.items()]
    # Only some agents are present in a multi-agent value.
    return _Fitted(spaces.Dict(pairs), lambda value: {key: convert(key, value[key]) for key in value if key in members})


def _from_zero(space: Space, move: np.ufunc) -> _Fitted:
    if not isinstance(space, (spaces.Discrete, spaces.MultiDiscrete)) or not np.any(space.start):
        return _Fitted(space, None)
    fitted = spaces.Discrete(int(space.n)) if isinstance(space, spaces.Discrete) else spaces.MultiDiscrete(space.nvec)
    return _Fitted(fitted, lambda value: move(value, space.start, dtype=np.int64))


def _observation_from_zero(space: Space) -> _Fitted:
    return _from_zero(space, np.subtract)


def _action_from_zero(space: Space) -> _Fitted:
    return _from_zero(space, np.add)


def _default_observation(space: Space) -> _Fitted:
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) != 1:

        def flatten(value: Nested) -> Nested:
            shifted = np.subtract(np.asarray(value), space.start, dtype=np.int64)
            return shifted.reshape(*shifted.shape[: shifted.ndim - len(space.shape)], -1)

        return _Fitted(spaces.MultiDiscrete(space.nvec.reshape(-1)), flatten)
    return _observation_from_zero(space)


def _default_action(space: Space) -> _Fitted:
    if isinstance(space, spaces.Box):
        return _box_action(space)
    if isinstance(space, spaces.MultiBinary):
        choices = spaces.MultiDiscrete(np.full(space.shape, 2).reshape(-1))
        return _Fitted(choices, lambda value: _unflatten(value, space).astype(space.dtype))
    if isinstance(space, spaces.MultiDiscrete) and len(space.shape) != 1:
        choices = spaces.MultiDiscrete(space.nvec.reshape(-1))
        return _Fitted(choices, lambda value: (_unflatten(value, space) + space.start).astype(space.dtype))
    return _action_from_zero(space)


def _unflatten(value: Nested, space: Space) -> np.ndarray:
    array = np.asarray(value)
    return array.reshape((*array.shape[:-1], *(space.shape or ())))


class BoxMap(NamedTuple):
    """How a vector of floats is mapped into a Box, whatever its values. Each array has the Box's shape."""

    has_low: NDArray[np.bool_]
    has_high: NDArray[np.bool_]
    floor: NDArray[np.float64]  # the lower bound, or 0
    ceiling: NDArray[np.float64]
    middle: NDArray[np.float64]
    half_range: NDArray[np.float64]
    is_float: bool


def box_map(space: spaces.Box) -> BoxMap | None:
    """The mapping for a Box of actions, or None if RLlib's own serves."""
    is_float = bool(np.issubdtype(space.dtype, np.floating))
    low, high = _practical_bounds(space)
    has_low = np.isfinite(low)
    has_high = np.isfinite(high)
    is_bounded = (has_low & has_high).all() and (low < high).all()
    is_unbounded = not (space.bounded_below | space.bounded_above).any()
    if is_float and len(space.shape) == 1 and (is_bounded or is_unbounded):
        return None
    floor = np.where(has_low, low, 0)
    ceiling = np.where(has_high, high, 0)
    # The first and the last whole number are as easy to choose as those in between.
    half_range = (ceiling - floor + (not is_float)) / 2
    return BoxMap(has_low, has_high, floor, ceiling, (floor + ceiling) / 2, half_range, is_float)


def _box_action(space: spaces.Box) -> _Fitted:
    mapping = box_map(space)
    if mapping is None:
        return _Fitted(space, None)
    has_both = mapping.has_low & mapping.has_high

    def convert(value: Nested) -> Nested:
        raw = _unflatten(value, space).astype(np.float64)
        distance = np.logaddexp(0, raw)  # Softplus: positive, and near the bound for an untrained policy.
        action = np.select(
            [has_both, mapping.has_low, mapping.has_high],
            [mapping.middle + raw * mapping.half_range, mapping.floor + distance, mapping.ceiling - distance],
            raw,
        )
        return np.asarray(np.clip(action if mapping.is_float else np.round(action), space.low, space.high), space.dtype)

    bound = 1 if has_both.all() else np.inf
    return _Fitted(spaces.Box(-bound, bound, (space.low.size,)), convert)


def _practical_bounds(space: spaces.Box) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """A bound such as the largest float is how some simulators write infinity."""
    low = np.where(space.bounded_below, space.low, -np.inf).astype(np.float64)
    high = np.where(space.bounded_above, space.high, np.inf).astype(np.float64)
    return np.where(low < -1e18, -np.inf, low), np.where(high > 1e18, np.inf, high)
