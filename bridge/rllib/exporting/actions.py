"""What happens to an action after the module, in torch, so that it can be traced into one graph."""

from __future__ import annotations

import numpy as np
import torch
from gymnasium import Space, spaces
from numpy.typing import ArrayLike
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from torch import Tensor

from bridge.fitting import shape_of
from bridge.rllib.recording.spaces import BoxMap, box_map


def for_simulator(action: Tensor, real: Space, seen: Space, config: AlgorithmConfig, *, is_fitted: bool) -> Tensor:
    """One leaf of the module's action, as the simulator takes it.

    Args:
        action: a batch.
        real: the leaf's space in the simulator.
        seen: its space for the policy.
        config: which says whether RLlib normalizes or clips actions.
        is_fitted: whether the spaces were fitted to the default model.
    """
    if not isinstance(real, spaces.Box):
        start = np.asarray(getattr(real, "start", 0), np.int64)
        return action.reshape(-1, *shape_of(real)).long() + torch.tensor(start)
    assert isinstance(seen, spaces.Box)
    action = _as_rllib_sends(action.reshape(-1, *seen.shape).double(), seen, config).reshape(-1, *real.shape)
    mapping = box_map(real) if is_fitted else None
    return _into_box(action, real, mapping) if mapping else action


def _as_rllib_sends(action: Tensor, space: spaces.Box, config: AlgorithmConfig) -> Tensor:
    if not config.normalize_actions:
        return _clip(action, space) if config.clip_actions else action
    if not space.is_bounded():
        return action
    low = _constant(space.low)
    if np.issubdtype(space.dtype, np.integer):
        return low + action
    if space.dtype not in (np.float32, np.float64):
        return action
    return _clip(low + (action + 1) * (_constant(space.high) - low) / 2, space)


def _into_box(raw: Tensor, space: spaces.Box, mapping: BoxMap) -> Tensor:
    distance = raw.clamp(min=0) + (1 + (-raw.abs()).exp()).log()  # ONNX Runtime has no softplus for doubles.
    action = raw
    for applies, value in (
        (mapping.has_high, _constant(mapping.ceiling) - distance),
        (mapping.has_low, _constant(mapping.floor) + distance),
        (mapping.has_low & mapping.has_high, _constant(mapping.middle) + raw * _constant(mapping.half_range)),
    ):
        if np.any(applies):
            action = torch.where(torch.tensor(np.asarray(applies)), value, action)
    return _clip(action if mapping.is_float else action.round(), space)


def _clip(action: Tensor, space: spaces.Box) -> Tensor:
    return torch.minimum(torch.maximum(action, _constant(space.low)), _constant(space.high))


def _constant(array: ArrayLike) -> Tensor:
    return torch.tensor(np.asarray(array, np.float64))
