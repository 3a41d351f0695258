"""When `remote-sim train` saves a checkpoint, and what it does if it cannot."""

from __future__ import annotations

import logging
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import tree
from ray.rllib.algorithms.algorithm import Algorithm

from bridge.rllib.learning.scaling import is_statistic
from bridge.rllib.runs.run_folder import RunFolder
from bridge.settings import Settings
from sim_protocol.errors import DivergenceError

log = logging.getLogger(__name__)

# Checkpoints for a new best return may take one part in this many of the run's time.
_BEST_TIME_SHARE = 50
# No model that works has such a weight, and a few layers of them overflow.
_LARGEST_WEIGHT = 1e6


class Saver:
    """Saves every `period_s`, and when the return reaches a new best. It never saves weights that have diverged."""

    def __init__(self, algorithm: Algorithm, folder: RunFolder, period_s: float) -> None:
        self._algorithm = algorithm
        self._folder = folder
        self._period_s = period_s
        self._saved_at = self._periodic_at = time.monotonic()
        self._saved_iteration = algorithm.iteration
        self._cost_s = 0.05
        self._score: float | None = None
        self.checkpoint: Path | None = None

    @property
    def has_saved_iteration(self) -> bool:
        """Whether no iteration has ended since the last checkpoint, or since the start."""
        return bool(self._algorithm.iteration == self._saved_iteration)

    @property
    def is_in_folder(self) -> bool:
        """Whether the newest checkpoint is in the run's folder, which it is unless that disk was full."""
        return self.checkpoint is not None and self.checkpoint.parent == self._folder.path

    def after_iteration(self, score: float | None) -> bool:
        """Saves if that is due, and returns whether a period has passed.

        Raises:
            DivergenceError: if the weights have diverged.
        """
        self.check_weights()
        self._score = score
        now = time.monotonic()
        is_periodic = now - self._periodic_at >= self._period_s
        is_best = score is not None and score >= self._folder.best_score
        # An evaluation has cost more than a checkpoint does, so its best is always kept.
        is_affordable = (
            self._algorithm.config.evaluation_interval or now - self._saved_at >= _BEST_TIME_SHARE * self._cost_s
        )
        if is_periodic or (is_best and is_affordable):
            try:
                self._save()
            except OSError as error:
                log.warning("no checkpoint could be saved in %s, and training goes on: %s", self._folder.path, error)
                self._saved_at = now
        if is_periodic:
            self._periodic_at = now
        return is_periodic

    def finish(self, *, is_inside_iteration: bool) -> None:
        """Saves what has been learned since the last checkpoint, elsewhere if the run's disk is full."""
        if self.has_saved_iteration and not is_inside_iteration:
            return
        self.check_weights()
        if is_inside_iteration:
            self._score = None
        try:
            self._save()
        except OSError as error:
            log.warning("the last checkpoint could not be saved in %s: %s", self._folder.path, error)
            self.checkpoint = Path(self._algorithm.save_to_path(tempfile.mkdtemp(prefix="remote-sim-checkpoint-")))

    def check_weights(self) -> None:
        """Raises a DivergenceError if some weight is not finite, or is huge."""
        for path, weights in tree.flatten_with_path(self._algorithm.learner_group.get_weights()):
            largest = float(np.max(np.abs(weights), initial=0))
            if not largest <= (np.finfo(np.float32).max if is_statistic(path[-1]) else _LARGEST_WEIGHT):
                raise DivergenceError(
                    f"training diverged by iteration {self._algorithm.iteration}: {path[-1]} holds {largest:.3g}. "
                    f"These weights were not saved, and {self._folder.path} keeps the earlier ones. Lower `lr`"
                )

    def _save(self) -> None:
        began = time.monotonic()
        try:
            self.checkpoint = self._folder.save(self._write, self._algorithm.iteration, self._score)
        except OSError:  # The checkpoint before the last may make room.
            self._folder.prune(keep=1)
            self.checkpoint = self._folder.save(self._write, self._algorithm.iteration, self._score)
        self._saved_at = time.monotonic()
        self._saved_iteration = self._algorithm.iteration
        self._cost_s = self._saved_at - began

    def _write(self, path: str) -> None:
        settings = Settings.parse(self._algorithm.config.env_config)
        if settings.init or settings.target != settings.target_name:  # The simulator's arguments may hold a secret.
            os.chmod(path, 0o700)
        self._algorithm.save_to_path(path)
