"""What happens to an observation before the module, in torch, so that it can be traced into one graph."""

from __future__ import annotations

import math
from typing import Hashable, NamedTuple

import numpy as np
import torch
from gymnasium import Space, spaces
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.connectors.env_to_module.frame_stacking import FrameStackingEnvToModule
from ray.rllib.utils.numpy import SMALL_NUMBER
from torch import Tensor

from bridge.fitting import leaves, shape_of
from bridge.masks import choice_sizes, has_choices, members
from bridge.nested import Nested, build, leaf_at
from bridge.rllib import compat
from sim_protocol.errors import ConfigError

FrameStacking = FrameStackingEnvToModule.func


class Observed(NamedTuple):
    """A batch of observations as tensors, and their space."""

    value: Nested
    space: Space


def own_connectors(to_module: ConnectorPipelineV2, to_env: ConnectorPipelineV2) -> list[ConnectorV2]:
    """The env-to-module connectors that come before RLlib's usual ones.

    Raises:
        ConfigError: if some connector cannot be included.
    """
    pieces = to_module.connectors
    count = next((count for count in range(len(pieces)) if compat.is_stock_pipeline(to_module, count)), None)
    own = pieces[:count]
    refused = [piece for piece in own if type(piece) not in (FlattenObservations, MeanStdFilter, FrameStacking)]
    refused += [piece for piece in own[:-1] if type(piece) is FrameStacking]
    if not compat.is_stock_pipeline(to_env):
        refused += to_env.connectors
    if refused or count is None:
        names = [type(piece).__name__ for piece in refused if not compat.is_stock_connector(piece)]
        what = f"the connector {names[0]}" if names else "a pipeline from which RLlib's own connectors were removed"
        raise ConfigError(
            f"{what} cannot be included in an ONNX file. Those that can are FlattenObservations, MeanStdFilter, "
            "and frame stacking if it comes last. Move that code into the simulator or the module, or use `load_policy`"
        )
    return own


def from_zero(value: Tensor, real: Space, seen: Space) -> Tensor:
    """A leaf as the policy's space has it: choices count from 0, and may have lost their shape."""
    if not isinstance(real, (spaces.Discrete, spaces.MultiDiscrete)):
        return value
    return (value - torch.tensor(np.asarray(real.start, np.int64))).reshape(-1, *shape_of(seen))


def flatten(observed: Observed, connector: ConnectorV2, agent: Hashable) -> Observed:
    """As RLlib's FlattenObservations."""
    if not compat.flattens(connector, agent):
        return observed
    parts = []
    for path, leaf in leaves(observed.space):
        if path and path[0] in compat.removed_keys(connector):
            continue
        value = leaf_at(observed.value, path).reshape(-1, math.prod(shape_of(leaf)))
        if isinstance(leaf, (spaces.Discrete, spaces.MultiDiscrete)):
            parts += [value[:, [index]] == torch.arange(size) for index, size in enumerate(choice_sizes(leaf))]
        else:
            parts.append(value)
    flat = torch.cat([part.float() for part in parts], 1)
    return Observed(flat, spaces.Box(-np.inf, np.inf, (flat.shape[1],)))


def standardize(observed: Observed, connector: ConnectorV2, agent: Hashable) -> Observed:
    """As RLlib's MeanStdFilter, with the statistics that it had when the checkpoint was saved."""
    learned = compat.filter_of(connector, agent)

    def convert(path: list[str | int], leaf: Space) -> Tensor:
        given = leaf_at(observed.value, path)
        if leaf_at(learned.shape, path) is None:
            return given
        statistics = leaf_at(learned.running_stats, path)
        value = given.double()
        if learned.demean:
            value = value - torch.tensor(np.asarray(statistics.mean, np.float64))
        if learned.destd:
            value = value / torch.tensor(np.asarray(statistics.std + SMALL_NUMBER, np.float64))
        if learned.clip:
            value = value.clamp(-learned.clip, learned.clip)
        return value.to(given.dtype)

    return Observed(build(observed.space, convert), observed.space)


def legal_choices(space: Space, mask: Nested, rows: Tensor) -> Tensor:
    """As `bridge.masks.legal_choices`, for a batch. `rows` is any tensor of the batch."""
    groups = _read_mask(space, mask, rows).split(choice_sizes(space), 1)
    return torch.cat([options | ~options.any(1, keepdim=True) for options in groups], 1)


def _read_mask(space: Space, mask: Nested, rows: Tensor) -> Tensor:
    if isinstance(space, spaces.Dict) and isinstance(mask, dict):
        return torch.cat([_read_mask(member, mask.get(key), rows) for key, member in members(space)], 1)
    if isinstance(space, spaces.Tuple) and isinstance(mask, tuple) and len(mask) == len(space):
        return torch.cat([_read_mask(member, part, rows) for member, part in zip(space, mask)], 1)
    if mask is None or not has_choices(space):
        return torch.ones(rows.shape[0], sum(choice_sizes(space)), dtype=torch.bool)
    parts = mask if isinstance(mask, tuple) else [mask]
    flags = torch.cat([part.reshape(rows.shape[0], -1).float() for part in parts], 1)
    is_additive = flags.amin(1, keepdim=True) < 0
    return (is_additive & (flags == 0)) | (~is_additive & (flags > 0))
