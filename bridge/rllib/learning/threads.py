"""Keeps torch's threads to the cores that are free.

Its threads spin while they wait for each other, so one that must share a core slows every operation many times over.
"""

from __future__ import annotations

import os
import time

import psutil
import torch

from sim_protocol.resources import granted_cpus

# A smaller model's operations are over before a second thread has woken.
_LARGE_MODEL_PARAMETERS = 200_000
_PERIOD_S = 2.0


class ThreadLimit:
    """Starts at one thread. A large model gets more while other processes leave cores idle."""

    def __init__(self, *, may_grow: bool) -> None:
        self._is_users_choice = bool(os.environ.get("OMP_NUM_THREADS") or os.environ.get("MKL_NUM_THREADS"))
        self._may_grow = may_grow and not self._is_users_choice
        self._cpus = int(granted_cpus())
        self._last = _clocks()
        if not self._is_users_choice:
            torch.set_num_threads(1)

    def adjust(self) -> None:
        """Sets the count from how the cores were used since the last call."""
        if not self._may_grow or time.monotonic() - self._last[0] < _PERIOD_S:
            return
        now = _clocks()
        elapsed_s, own_s, idle_s = (later - earlier for later, earlier in zip(now, self._last))
        self._last = now
        torch.set_num_threads(free_threads(self._cpus, (own_s + idle_s) / elapsed_s))


def free_threads(cpus: int, cores_left_by_others: float) -> int:
    """A core counts as free if others use under a tenth of it."""
    return max(min(cpus, int(cores_left_by_others + 0.1)), 1)


def is_large(module: torch.nn.Module) -> bool:
    """Whether a model gains from several threads."""
    has_convolutions = any(isinstance(layer, torch.nn.Conv2d) for layer in module.modules())
    return has_convolutions or sum(parameter.numel() for parameter in module.parameters()) > _LARGE_MODEL_PARAMETERS


def _clocks() -> tuple[float, float, float]:
    return time.monotonic(), time.process_time(), psutil.cpu_times().idle
