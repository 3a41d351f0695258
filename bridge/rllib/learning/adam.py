"""Adam for small models, whose updates take far longer to dispatch than to compute."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import Sequence

import torch
from ray.rllib.utils.typing import StateDict
from torch import Tensor

_BETAS = (0.9, 0.999)
_EPSILON = 1e-5


class FlatAdam(torch.optim.Optimizer):
    """Keeps all parameters in one buffer, so that a step is a few operations however many layers there are.

    It calls none of its base's methods, since each imports torch's compiler, which takes two seconds.
    """

    def __init__(self, parameters: Sequence[Tensor], max_norm: float | None) -> None:
        self._parameters = list(parameters)
        self._max_norm = max_norm
        self.defaults: dict[str, float] = {}
        self.state: dict[Tensor, object] = defaultdict(dict)
        self.param_groups = [{"params": self._parameters, "lr": 1e-3}]
        self._flat = torch.cat([parameter.detach().reshape(-1) for parameter in self._parameters])
        views = self._flat.split([parameter.numel() for parameter in self._parameters])
        for parameter, view in zip(self._parameters, views):
            parameter.data = view.view(parameter.shape)
        self._mean = torch.zeros_like(self._flat)
        self._square = torch.zeros_like(self._flat)
        self._steps = 0
        self.gradient_norm = 0.0

    def zero_grad(self, set_to_none: bool = True) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self, closure: None = None) -> None:
        """Clips the gradient to the largest norm allowed, and follows it. One that is not finite is skipped."""
        parts = [torch.zeros_like(own) if own.grad is None else own.grad for own in self._parameters]
        gradient = torch.cat([part.reshape(-1) for part in parts])
        self.gradient_norm = float(gradient.norm())
        if not math.isfinite(self.gradient_norm):
            return
        if self._max_norm and self.gradient_norm > self._max_norm:
            gradient *= self._max_norm / self.gradient_norm
        self._steps += 1
        self._mean.lerp_(gradient, 1 - _BETAS[0])
        self._square.lerp_(gradient.square_(), 1 - _BETAS[1])
        deviation = (self._square / (1 - _BETAS[1] ** self._steps)).sqrt_().add_(_EPSILON)
        rate = self.param_groups[0]["lr"]
        assert isinstance(rate, float)
        self._flat.addcdiv_(self._mean, deviation, value=-rate / (1 - _BETAS[0] ** self._steps))

    def state_dict(self) -> StateDict:
        moments = {"mean": self._mean.clone(), "square": self._square.clone()}
        return {"state": moments, "steps": self._steps, "lr": self.param_groups[0]["lr"]}

    def load_state_dict(self, state_dict: StateDict) -> None:
        self._mean.copy_(state_dict["state"]["mean"])
        self._square.copy_(state_dict["state"]["square"])
        self._steps = int(state_dict["steps"])
        self.param_groups[0]["lr"] = float(state_dict["lr"])
