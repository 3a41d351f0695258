"""Runs a module as RLlib does, without the costs that RLlib pays anew on every pass."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.utils.numpy import convert_to_numpy
from ray.rllib.utils.torch_utils import convert_to_torch_tensor


def forward(module: Any, inputs: Any, explore: bool, timestep: int) -> Any:
    name = "forward_exploration" if explore else "forward_inference"
    # The public method only switches every layer to eval mode and back, which takes a fifth of a pass.
    if getattr(type(module), name) is getattr(TorchRLModule, name):
        if module.training:
            module.eval()
        name = f"_{name}"
    return getattr(module, name)(inputs, t=timestep) if explore else getattr(module, name)(inputs)


def to_tensors(observations: Any, device: Any) -> Any:
    if type(observations) is np.ndarray and observations.dtype == np.float32 and device.type == "cpu":
        return torch.from_numpy(observations.copy())  # A module may change its input in place.
    return convert_to_torch_tensor(observations, device=device)


def to_arrays(outputs: dict[str, Any]) -> dict[str, Any]:
    return {
        key: output.numpy(force=True)
        if isinstance(output, torch.Tensor) and output.dtype is torch.float32
        else convert_to_numpy(output)
        for key, output in outputs.items()
    }
