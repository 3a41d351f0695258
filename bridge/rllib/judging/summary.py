"""Means, confidence intervals and paired differences of an evaluation's episodes. No I/O."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from typing import Hashable, Iterable, NamedTuple, Sequence

import numpy as np
from scipy import stats

from bridge.rllib.judging.episodes import Outcome, Status

RETURN = "return"
CONFIDENCE = 0.95
# With more policies than this, each is compared only with the first.
_MOST_FOR_ALL_PAIRS = 4


class Estimate(NamedTuple):
    """A mean, and half the width of its confidence interval by Student's t. Each is NaN if it has too few values."""

    mean: float
    margin: float
    episodes: int


def estimate(values: Sequence[float]) -> Estimate:
    """The estimate of the mean from a sample."""
    if len(values) < 2:
        return Estimate(values[0] if values else math.nan, math.nan, len(values))
    with np.errstate(invalid="ignore"):  # A KPI may be infinite.
        error = float(np.std(values, ddof=1)) / math.sqrt(len(values))
    quantile = float(stats.t.ppf((1 + CONFIDENCE) / 2, len(values) - 1))
    return Estimate(float(np.mean(values)), quantile * error, len(values))


def agent_measure(agent: Hashable) -> str:
    """The name under which one agent's return is shown."""
    return f"{RETURN}_{agent}"


def figures_of(outcome: Outcome) -> dict[str, float]:
    """An episode's value of each measure. A lost episode has none."""
    if outcome.status is Status.LOST:
        return {}
    agents = {agent_measure(agent): value for agent, value in outcome.agent_returns.items()}
    return {RETURN: outcome.total, **agents, **outcome.kpis}


class Summary:
    """An evaluation's outcomes, by policy and scenario.

    Args:
        policies: their names, in the order in which they are shown.
        scenarios: likewise.
        measures: likewise: the return, each agent's return, and the KPIs.
    """

    def __init__(self, policies: Iterable[str], scenarios: Iterable[str], measures: Iterable[str]) -> None:
        self.policies = list(policies)
        self.scenarios = list(scenarios)
        self.measures = list(measures)
        self._outcomes: dict[tuple[str, str], list[Outcome]] = defaultdict(list)

    def add(self, outcome: Outcome) -> None:
        """Takes in an episode."""
        self._outcomes[outcome.job.policy, outcome.job.scenario].append(outcome)

    def outcomes(self) -> list[Outcome]:
        """All episodes, by policy, then scenario, then seed."""
        groups = (self._outcomes[key] for key in itertools.product(self.policies, self.scenarios))
        return [outcome for group in groups for outcome in sorted(group, key=lambda outcome: outcome.job.seed)]

    def lost(self, policy: str, scenario: str) -> int:
        """How many episodes a policy lost in a scenario."""
        return sum(outcome.status is Status.LOST for outcome in self._outcomes[policy, scenario])

    def mean(self, policy: str, scenario: str, measure: str) -> Estimate:
        """A measure's mean over the episodes that have it."""
        return estimate(list(self._by_seed(policy, scenario, measure).values()))

    def pairs(self) -> list[tuple[str, str]]:
        """The policies that are compared with each other."""
        if len(self.policies) <= _MOST_FOR_ALL_PAIRS:
            return list(itertools.combinations(self.policies, 2))
        return [(self.policies[0], other) for other in self.policies[1:]]

    def difference(self, pair: tuple[str, str], scenario: str, measure: str) -> Estimate:
        """The first policy's measure less the second's, seed by seed, over the seeds for which both have it."""
        first, second = (self._by_seed(policy, scenario, measure) for policy in pair)
        return estimate([value - second[seed] for seed, value in first.items() if seed in second])

    def _by_seed(self, policy: str, scenario: str, measure: str) -> dict[int, float]:
        figures = {outcome.job.seed: figures_of(outcome) for outcome in self._outcomes[policy, scenario]}
        return {seed: own[measure] for seed, own in sorted(figures.items()) if measure in own}
