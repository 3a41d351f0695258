"""The driver's means over recent episodes. No I/O.

RLlib's own cover only the episodes of one iteration, which may be a single lucky one.
"""

from __future__ import annotations

import math
import statistics
from collections import defaultdict, deque
from typing import Iterable, Mapping

from ray.rllib.utils import metrics as names

from bridge.nested import Results
from bridge.rllib.sampling.metrics import RESULTS_KEY, Outcome

# Fewer say too little about a policy.
ENOUGH_EPISODES = 20
KPIS_KEY = "kpis"
_ALWAYS_THERE = (names.EPISODE_RETURN_MEAN, names.EPISODE_RETURN_MIN, names.EPISODE_RETURN_MAX, names.EPISODE_LEN_MEAN)


class RecentReturns:
    """Covers the episodes that were reported in an iteration, and earlier ones too if those are under `least`."""

    def __init__(self, least: int) -> None:
        self._least = least
        self._outcomes: deque[Outcome] = deque()
        self._new = 0

    def add(self, outcomes: list[Outcome]) -> None:
        """Takes in what a runner has reported."""
        self._outcomes += outcomes
        self._new += len(outcomes)

    def write_evaluation(self, results: Results) -> None:
        """Puts the count and the KPIs of the episodes since the last call into an evaluation's `env_runners` results.

        RLlib's own means are right there, since an evaluation hands over all of its episodes at once.
        """
        own = results.setdefault(RESULTS_KEY, {})
        own.update(episodes_in_mean=self._new, episodes_new_in_mean=self._new)
        if kpis := _means(outcome.kpis for outcome in self._outcomes):
            own[KPIS_KEY] = kpis
        self._outcomes.clear()
        self._new = 0

    def write(self, results: Results, *, multi_agent: bool) -> None:
        """Puts the figures into an iteration's `env_runners` results."""
        while len(self._outcomes) > max(self._new, self._least):
            self._outcomes.popleft()
        results[RESULTS_KEY].update(episodes_in_mean=len(self._outcomes), episodes_new_in_mean=self._new)
        self._new = 0
        if not self._outcomes:  # A program may read these in its first iteration.
            results.update(dict.fromkeys(_ALWAYS_THERE, math.nan))
            return
        lengths, totals, durations, agents, modules, agent_steps, kpis = zip(*self._outcomes)
        if any(kpis):
            results[RESULTS_KEY][KPIS_KEY] = _means(kpis)
        results[names.EPISODE_RETURN_MEAN] = statistics.fmean(totals)
        results[names.EPISODE_RETURN_MIN] = min(totals)
        results[names.EPISODE_RETURN_MAX] = max(totals)
        results[names.EPISODE_LEN_MEAN] = statistics.fmean(lengths)
        results[names.EPISODE_LEN_MIN] = min(lengths)
        results[names.EPISODE_LEN_MAX] = max(lengths)
        results[names.EPISODE_DURATION_SEC_MEAN] = statistics.fmean(durations)
        if multi_agent:
            results[names.EPISODE_AGENT_RETURN_MEAN] = _means(agents)
            results[names.EPISODE_MODULE_RETURN_MEAN] = _means(modules)
            results[names.EPISODE_AGENT_STEPS] = _means(agent_steps)
        else:  # RLlib's single-agent runner spells these differently.
            results["agent_episode_return_mean"] = _means(agents)
            results["module_episode_return_mean"] = _means(modules)


def _means(rows: Iterable[Mapping[str, float]]) -> dict[str, float]:
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return {key: statistics.fmean(values) for key, values in columns.items()}
