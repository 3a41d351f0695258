"""KPIs: figures that a simulator gives in its infos, each reduced to one number for an episode. No I/O."""

from __future__ import annotations

import math
from collections import Counter
from typing import Hashable, Iterable, NamedTuple, Sequence

import numpy as np

from bridge.nested import Info, Nested
from sim_protocol.errors import ConfigError

REDUCTIONS = ("sum", "mean", "last", "max", "min")
# The other columns of `progress.csv` and of an evaluation's results.
_TAKEN_NAMES = {
    *("iteration", "steps", "return", "steps_per_second", "utilisation", "evaluation_return"),
    *("checkpoint", "scenario", "seed", "length", "status", "error", "eps_id"),
}


class Kpi(NamedTuple):
    """A key of the info, how its values in an episode become one, and the name under which that is shown."""

    key: str
    reduction: str
    name: str


def parse_kpis(texts: Iterable[str]) -> list[Kpi]:
    """Reads texts such as `energy_kwh:sum`. A KPI is named by its key, or by the whole text if that is ambiguous.

    Raises:
        ConfigError: if a text has no key, or no known reduction.
    """
    pairs = []
    for text in texts:
        key, _, reduction = (part.strip() for part in text.rpartition(":"))
        if not key or reduction.lower() not in REDUCTIONS:
            raise ConfigError(f"write the KPI {text!r} as KEY:HOW, where HOW is one of {', '.join(REDUCTIONS)}")
        if (key, reduction.lower()) not in pairs:
            pairs.append((key, reduction.lower()))
    uses = Counter(key for key, _ in pairs)
    return [Kpi(key, how, key if uses[key] == 1 and key not in _TAKEN_NAMES else f"{key}:{how}") for key, how in pairs]


class _Readings:
    """The values that one KPI has had in one episode."""

    def __init__(self) -> None:
        self.count = 0
        self.total = 0.0
        self.largest = -math.inf
        self.smallest = math.inf
        self.latest: dict[Hashable, float] = {}  # by agent

    def add(self, value: float, agent: Hashable) -> None:
        self.count += 1
        self.total += value
        self.latest[agent] = value
        # Python's `max` and `min` would drop a NaN.
        if value > self.largest or math.isnan(value):
            self.largest = value
        if value < self.smallest or math.isnan(value):
            self.smallest = value

    def reduce(self, reduction: str) -> float:
        return {
            "sum": self.total,
            "mean": self.total / self.count,
            "last": sum(self.latest.values()) / len(self.latest),
            "max": self.largest,
            "min": self.smallest,
        }[reduction]


class EpisodeKpis:
    """The KPIs of one episode.

    With several agents, a key that is not beside their infos is taken from each one's. Then `last` is the mean
    of their last values, and the other reductions cover all of their values together.
    """

    def __init__(self, kpis: Sequence[Kpi], *, multi_agent: bool) -> None:
        self._readings = {kpi: _Readings() for kpi in kpis}
        self._multi_agent = multi_agent

    def add(self, info: Info | None) -> None:
        """Takes in the info of a step.

        Raises:
            ConfigError: if a KPI's value is not a number.
        """
        for kpi, readings in self._readings.items():
            found: Info = {None: _look_up(info, kpi.key)}
            if self._multi_agent and found[None] is None:
                found = {agent: _look_up(own, kpi.key) for agent, own in (info or {}).items()}
            for agent, value in found.items():
                if value is not None:
                    readings.add(_number(value, kpi.key), agent)

    def values(self) -> dict[str, float]:
        """By name, those that the episode has given."""
        return {kpi.name: readings.reduce(kpi.reduction) for kpi, readings in self._readings.items() if readings.count}


def explain_missing(names: Iterable[str], info: Info | None) -> str:
    """Says that an episode gave no value for some KPIs, and what its last info has instead."""
    keys = ", ".join(list(_dotted_keys(info or {}))[:30]) or "nothing"
    return f"an episode gave no value for the KPI {', '.join(names)}; its last info has {keys}"


def _look_up(info: Nested, key: str) -> Nested:
    """The value of a key, in which a dot may also lead into a dict. None if there is none."""
    if not isinstance(info, dict):
        return None
    if key in info:
        return info[key]
    outer, dot, inner = key.partition(".")
    return _look_up(info.get(outer), inner) if dot else None


def _number(value: Nested, key: str) -> float:
    if isinstance(value, (int, float)):
        return float(value)
    if isinstance(value, (np.ndarray, np.generic)) and value.size == 1 and value.dtype.kind in "biuf":
        return float(value.item())
    advice = f"; name one of {', '.join(_dotted_keys({key: value}))}" if isinstance(value, dict) else ""
    raise ConfigError(f"the KPI {key} must be one number, but the info has {value!r:.80}{advice}")


def _dotted_keys(info: Info) -> Iterable[str]:
    for key, value in info.items():
        if isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in _dotted_keys(value))
        else:
            yield str(key)
