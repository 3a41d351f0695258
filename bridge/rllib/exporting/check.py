"""Checks that an exported model acts as `load_policy` does."""

from __future__ import annotations

import copy
from typing import Hashable

import numpy as np
from gymnasium import Space, spaces

from bridge.fitting import Path, leaves, name_of
from bridge.masks import choice_sizes
from bridge.nested import Nested, build, leaf_at, row_of
from bridge.policies.onnx_policy import OnnxModel, Turn
from bridge.rllib.exporting.graph import PolicyGraph
from bridge.rllib.policy import Policy
from sim_protocol.errors import RemoteSimError
from sim_protocol.spaces import MASK_KEY, OpaqueSpace, Spaces

# The second and later steps of an episode check the state, and the batch of one checks that its size is free.
_EPISODES = (16, 1)
_STEPS = 4
OBSERVATIONS_CHECKED = sum(_EPISODES) * _STEPS
# Two runtimes add in different orders. So numbers differ a little, and once in a while a near tie goes the other way.
_TOLERANCE = 1e-4
_TIES_ALLOWED = 1
# Some spaces reach to the largest float, where any model overflows.
_LARGEST = 1e4


def check(model: OnnxModel, graph: PolicyGraph, policy: Policy, agent: Hashable) -> None:
    """Compares the two on random observations. The policy must map `agent` to the graph's module.

    Raises:
        RemoteSimError: if they differ.
    """
    space = copy.deepcopy(graph.observation_space)
    random = np.random.default_rng(0)
    for number, (_, leaf) in enumerate(leaves(space)):
        leaf.seed(number)
    ties = 0
    for episodes in _EPISODES:
        policy.reset()
        states: list[dict[str, np.ndarray]] = [{} for _ in range(episodes)]
        for _ in range(_STEPS):
            turns = [Turn(_observation(space, random), _info(graph, random), state) for state in states]
            exported = model.run(turns, Spaces(graph.observation_space, graph.action_space))
            for found, expected in zip(exported, _expected(policy, agent, turns, graph.action_space)):
                for path, leaf in leaves(graph.action_space):
                    ties += _compare(
                        leaf, leaf_at(found, path), leaf_at(expected, path), path, may_tie=ties < _TIES_ALLOWED
                    )
    policy.reset()


def _expected(policy: Policy, agent: Hashable, turns: list[Turn], actions: Space) -> list[Nested]:
    if agent is not None:
        chosen = policy([{agent: turn.observation} for turn in turns], info=[{agent: turn.info} for turn in turns])
        return [action[agent] for action in chosen]
    batch = build(policy.spaces.observation, lambda path, _: [leaf_at(turn.observation, path) for turn in turns])
    chosen = policy(batch, info=[turn.info for turn in turns])
    return [row_of(actions, chosen, row) for row in range(len(turns))]


def _observation(space: Space, random: np.random.Generator) -> Nested:
    # Small values too, since a scaled observation is clipped, and would otherwise nearly always be.
    scale = random.choice([1.0, 0.1, 0.01])

    def draw(path: Path, leaf: Space) -> Nested:
        if isinstance(leaf, OpaqueSpace):
            return None
        if not (isinstance(leaf, spaces.Box) and np.dtype(leaf.dtype).kind == "f") or path[:1] == [MASK_KEY]:
            return leaf.sample()
        with np.errstate(all="ignore"):
            value = np.clip(np.nan_to_num(_sample(leaf)), -_LARGEST, _LARGEST) * scale
        return np.asarray(np.clip(value, leaf.low, leaf.high), leaf.dtype)

    return build(space, draw)


def _sample(box: spaces.Box) -> np.ndarray:
    try:
        return box.sample()
    except OverflowError:  # NumPy cannot draw from the whole range of doubles.
        return box.np_random.normal(size=box.shape)


def _info(graph: PolicyGraph, random: np.random.Generator) -> dict[str, np.ndarray]:
    return {MASK_KEY: random.random(sum(choice_sizes(graph.action_space))) < 0.5} if graph.mask else {}


def _compare(space: Space, found: Nested, expected: Nested, path: Path, *, may_tie: bool) -> bool:
    """Returns whether two actions differ as a near tie would make them. Any other difference is raised."""
    if np.dtype(space.dtype).kind == "f":
        assert isinstance(space, spaces.Box)
        half_range = np.asarray(space.high, np.float64) / 2 - space.low / 2
        size = np.where(half_range < _LARGEST, half_range, 1.0) + np.abs(expected)
        rounding = _TOLERANCE + float(np.spacing(np.ones((), space.dtype)))
        if np.all(np.abs(np.asarray(found, np.float64) - expected) <= rounding * size):
            return False
    elif np.array_equal(found, expected):
        return False
    elif may_tie:
        return True
    raise RemoteSimError(
        f"the exported policy gives {found} for {name_of('action', path)} where the checkpoint gives {expected}, "
        "so no file was written. Does the module use randomness, or branch in Python on its inputs?"
    )
