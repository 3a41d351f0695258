"""Gives an instance its own state of NumPy's and Python's global generators, so that a seeded run repeats."""

from __future__ import annotations

import contextlib
import random
from typing import Iterator

import numpy as np


class GlobalRandom:
    """Within `applied`, the global generators are this instance's, whoever shares its process."""

    def __init__(self, seed: int, *, is_packed: bool) -> None:
        self._is_packed = is_packed
        self.seed(seed)

    def seed(self, seed: int) -> None:
        """Starts both generators anew. The two streams are unrelated, to each other and to `np_random`."""
        words = np.random.SeedSequence([seed, 1]).generate_state(2)
        np.random.seed(words[0])
        random.seed(int(words[1]))
        self._save()

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Surrounds a call of the simulator."""
        if self._is_packed:
            np.random.set_state(self._numpy)
            random.setstate(self._python)
        try:
            yield
        finally:
            if self._is_packed:
                self._save()

    def _save(self) -> None:
        self._numpy = np.random.get_state()
        self._python = random.getstate()
