"""What a run must remember besides its weights, and what the driver tells its runners of it. No I/O."""

from __future__ import annotations

from typing import NamedTuple, TypedDict

from ray.actor import ActorHandle
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.rllib.sampling.seeds import Seeds


class SavedRunState(TypedDict):
    """A `RunState` in a checkpoint."""

    format: int
    is_evaluation: bool
    seed_floor: int
    reset_options: object
    configured_options: str


class RunState:
    """The seeds and the scenario of training, or of evaluation. The driver shares its own with a local runner."""

    def __init__(self, config: AlgorithmConfig, worker_index: int = 0) -> None:
        self._config = config
        self._worker_index = worker_index
        self.reset_options: object = config.env_config.get("reset_options")
        self._configured_options = repr(self.reset_options)
        # When this rises, runners start new episodes: a sample may have been dropped, or an evaluation begins.
        self.restarts = 0
        self._rewind_seeds()

    def _rewind_seeds(self) -> None:
        config = self._config
        runners = (config.num_env_runners or 0) + 1
        self.seeds = Seeds(config.seed, self._worker_index, runners, is_evaluation=config.in_evaluation)

    @property
    def repeats_episodes(self) -> bool:
        """Whether each restart begins with the same seeds, as each evaluation of a seeded run does."""
        return bool(self._config.in_evaluation and self._config.seed is not None)

    def restart(self, number: int | None = None) -> None:
        """Makes runners abandon their episodes. A remote runner passes the driver's count."""
        if number != self.restarts:
            self.restarts = self.restarts + 1 if number is None else number
            if self.repeats_episodes:
                self._rewind_seeds()

    def save(self) -> SavedRunState:
        """The part that goes into a checkpoint."""
        return {
            "format": 1,
            "is_evaluation": self._config.in_evaluation,
            "seed_floor": self.seeds.floor,
            "reset_options": self.reset_options,
            "configured_options": self._configured_options,
        }

    def load(self, saved: SavedRunState | None) -> None:
        """Goes on from a checkpoint. Its scenario gives way to one that the user has configured since."""
        # RLlib also hands the training runner's state to the evaluation runner.
        if not saved or saved["is_evaluation"] != self._config.in_evaluation:
            return
        if not self.repeats_episodes:
            self.seeds.continue_from(saved["seed_floor"])
        if saved["configured_options"] == self._configured_options:
            self.reset_options = saved["reset_options"]


class DriverState(NamedTuple):
    """What the driver tells a remote runner with each call. A restarted runner thus misses nothing."""

    round_number: int
    steps_delivered: int  # towards this round's goal, by earlier calls
    counter: ActorHandle | None
    seed_floor: int
    reset_options: object
    restarts: int
