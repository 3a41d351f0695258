"""Running statistics that live in a module, so that they reach runners and checkpoints with its weights."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn

_CLIP = 10.0


class RunningMoments(nn.Module):
    """The mean and deviation of each feature in the batches seen so far, or in about the last `memory` of them."""

    def __init__(self, shape: tuple[int, ...], memory: float = math.inf) -> None:
        super().__init__()
        self._memory = memory
        self.register_buffer("mean", torch.zeros(shape))
        self.register_buffer("deviation", torch.zeros(shape))
        self.register_buffer("count", torch.zeros(()))

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        """Takes in a batch, whose first axis is its rows."""
        share = len(rows) / (min(float(self.count), self._memory * len(rows)) + len(rows))
        rows = rows.double()  # Squares of large values overflow float32.
        mean = rows.mean(0)
        shift = mean - self.mean
        variance = (rows - mean).square().mean(0)
        variance = share * variance + (1 - share) * (self.deviation.double().square() + share * shift.square())
        self.mean += share * shift
        self.deviation.copy_(variance.sqrt())
        self.count += len(rows)

    def scale(self) -> Tensor:
        """The deviation, made safe to divide by: a constant feature has only rounding errors."""
        return self.deviation + 1e-6 * self.mean.abs() + 1e-20


class Standardizer(RunningMoments):
    """Brings each feature on the last axis to mean 0 and deviation 1. Flags, which are only ever 0 or 1, stay."""

    def __init__(self, features: int) -> None:
        super().__init__((features,))
        self.register_buffer("is_flag", torch.ones(features))
        self.register_buffer("gain", torch.ones(features))
        self.register_buffer("offset", torch.zeros(features))

    @torch.no_grad()
    def update(self, rows: Tensor) -> None:
        rows = rows.reshape(-1, rows.shape[-1])
        super().update(rows)
        self.is_flag *= ((rows == 0) | (rows == 1)).all(0)
        is_flag = self.is_flag > 0.5
        self.gain.copy_(torch.where(is_flag, 1.0, 1 / self.scale()))
        self.offset.copy_(torch.where(is_flag, 0.0, self.mean))

    def forward(self, rows: Tensor) -> Tensor:
        return ((rows - self.offset) * self.gain).clamp(-_CLIP, _CLIP)


def is_statistic(name: str) -> bool:
    """Whether an entry of a module's state is a running statistic, which is in the simulator's units."""
    return name.rpartition(".")[2] in ("mean", "deviation", "count", "gain", "offset")
