"""Builds PPO's train batch from whole columns.

RLlib's connectors handle each chunk several times, which for hundreds of short chunks takes longer than learning.
"""

from __future__ import annotations

from typing import Callable, Sequence

import numpy as np
import torch
import tree
from numpy.typing import NDArray
from ray.rllib.core.columns import Columns
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.env.utils.infinite_lookback_buffer import InfiniteLookbackBuffer
from ray.rllib.evaluation.postprocessing import Postprocessing
from ray.rllib.utils.metrics import WEIGHTS_SEQ_NO
from ray.rllib.utils.torch_utils import convert_to_torch_tensor
from torch import Tensor

from bridge.nested import Nested

_MODEL_OUTPUTS = (Columns.ACTION_LOGP, Columns.ACTION_DIST_INPUTS, WEIGHTS_SEQ_NO)


def train_batch(
    chunks: Sequence[SingleAgentEpisode],
    compute_values: Callable[[Tensor], Tensor],
    gamma: float,
    lambda_: float,
    device: torch.device,
) -> dict[str, Tensor]:
    """A row for each step of the chunks, with its value target and its standardized advantage."""
    lengths = np.array([len(chunk) for chunk in chunks])
    buffers = [chunk.observations for chunk in chunks]
    observations = convert_to_torch_tensor(_join(buffers), device)
    values = compute_values(observations).cpu().numpy().astype(np.float64)
    is_last = np.zeros(len(values), np.bool_)
    is_last[np.cumsum(lengths + 1) - 1] = True
    values[np.flatnonzero(is_last)[[chunk.is_terminated for chunk in chunks]]] = 0.0

    rows = np.flatnonzero(~is_last)
    rewards = _join([chunk.rewards for chunk in chunks])
    errors = rewards + gamma * values[rows + 1] - values[rows]
    advantages = _discounted_sums(errors, is_last[rows + 1], gamma * lambda_)
    columns = {
        Columns.ACTIONS: _join([chunk.actions for chunk in chunks]),
        Columns.REWARDS: rewards,
        Postprocessing.VALUE_TARGETS: advantages + values[rows],
        Postprocessing.ADVANTAGES: (advantages - advantages.mean()) / (advantages.std() or 1.0),
        **{key: _join([chunk.extra_model_outputs[key] for chunk in chunks]) for key in _MODEL_OUTPUTS},
    }
    return {Columns.OBS: observations[rows], **convert_to_torch_tensor(columns, device)}


def _join(buffers: Sequence[InfiniteLookbackBuffer]) -> Nested:
    """The rows of episodes' buffers, without those that only look back."""
    if isinstance(buffers[0].data, np.ndarray):
        return np.concatenate([buffer.data[buffer.lookback :] for buffer in buffers])
    return tree.map_structure(lambda *parts: np.concatenate(parts), *(buffer.get() for buffer in buffers))


def _discounted_sums(errors: NDArray[np.float64], ends: NDArray[np.bool_], discount: float) -> NDArray[np.float64]:
    sums = []
    running = 0.0
    for error, is_end in zip(errors[::-1].tolist(), ends[::-1].tolist()):
        running = error if is_end else error + discount * running
        sums.append(running)
    return np.array(sums[::-1])
