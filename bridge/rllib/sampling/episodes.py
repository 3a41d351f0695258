"""The sampling loop's record of one episode. No I/O."""

from __future__ import annotations

import enum
import math
from collections import Counter, defaultdict

from bridge.kpis import EpisodeKpis
from bridge.pool.events import Result
from bridge.rllib.offline.transitions import EpisodeTransitions
from bridge.tools.fault_file import ActionLog

# Where only whole episodes count, and the simulator states no limit of its own.
DEFAULT_STEP_CAP = 10_000


class Ending(enum.Enum):
    """How an episode ended."""

    FINISHED = "by the simulator's flags, a step limit or a penalty"
    CUT = "by the runner, to spread its instances over the episode"
    LOST = "by a fault"


class Episode:
    """One episode, from the request for its reset until its return has been reported."""

    def __init__(self, seed: int, options: object) -> None:
        self.seed = seed
        self.actions = ActionLog(seed, options)
        self.latest: Result | None = None  # None until its reset is answered
        self.began = 0.0
        self.duration_s = 0.0
        self.steps = 0
        self.units = 0  # its steps as the algorithm counts them, which may be for each agent
        self.cut_at = math.inf
        self.ending: Ending | None = None
        self.is_counted = True  # in the returns
        self.is_penalised = False
        self.retry_s = 0.0
        self.kpis: EpisodeKpis | None = None
        self.transitions: EpisodeTransitions | None = None  # if it is recorded
        # Sums over the chunks that have been handed over.
        self.chunk_id = ""
        self.agent_returns: dict[str, float] = defaultdict(float)
        self.module_returns: dict[str, float] = defaultdict(float)
        self.agent_steps: Counter[str] = Counter()
