"""Runs a module as RLlib does, without the costs that RLlib pays anew on every pass."""

from __future__ import annotations

import math

import numpy as np
import torch
from ray.rllib.core.columns import Columns
from ray.rllib.core.distribution.torch.torch_distribution import TorchCategorical, TorchDiagGaussian
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor

from bridge.nested import Nested

# Timing a pass or a connector costs as much as running it.
_TIMED_EVERY = 16
_LOG_SQRT_2_PI = math.log(2 * math.pi) / 2


def is_timed(pass_number: int) -> bool:
    """Whether a pass is one of the few whose timers are logged. The first is."""
    return pass_number % _TIMED_EVERY == 1


def draw_quickly(module: TorchRLModule, outputs: dict[str, Nested]) -> bool:
    """Adds exploring actions and their log-probabilities to a module's outputs, if its distribution is a usual one.

    For a few rows, torch's distributions take longer than the model.
    """
    kind = module.get_exploration_action_dist_cls() if Columns.ACTIONS not in outputs else None
    if kind not in (TorchCategorical, TorchDiagGaussian) or Columns.ACTION_LOGP in outputs:
        return False
    inputs = outputs[Columns.ACTION_DIST_INPUTS].numpy(force=True)
    if inputs.ndim != 2 or not np.isfinite(inputs.max()):  # Torch says what is wrong with those.
        return False
    if kind is TorchCategorical:
        shifted = inputs - inputs.max(1, keepdims=True)
        actions = (shifted + np.random.gumbel(size=shifted.shape)).argmax(1)
        logp = shifted[np.arange(len(actions)), actions] - np.log(np.exp(shifted).sum(1))
        outputs[Columns.ACTIONS] = actions.astype(np.int32)
    else:
        mean, log_deviation = np.split(inputs, 2, axis=1)
        noise = np.random.standard_normal(mean.shape).astype(np.float32)
        logp = (-0.5 * noise**2 - log_deviation - _LOG_SQRT_2_PI).sum(1)
        outputs[Columns.ACTIONS] = mean + noise * np.exp(log_deviation)
    outputs[Columns.ACTION_LOGP] = logp
    return True


def to_tensors(observations: Nested, device: torch.device) -> Nested:
    """A batch of arrays as tensors on a device."""
    if type(observations) is np.ndarray and observations.dtype == np.float32 and device.type == "cpu":
        return torch.from_numpy(observations.copy())  # A module may change its input in place.
    return convert_to_torch_tensor(observations, device=device)


def to_arrays(outputs: dict[str, Nested]) -> dict[str, Nested]:
    """A module's outputs as NumPy arrays, in the types that RLlib gives them."""
    arrays = {}
    for key, output in outputs.items():
        if isinstance(output, torch.Tensor) and output.dtype is torch.float32:
            arrays[key] = output.numpy(force=True)
        else:
            arrays[key] = output if isinstance(output, np.ndarray) else convert_to_numpy(output)
    return arrays
