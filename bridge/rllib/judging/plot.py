"""Draws an evaluation's means and paired differences, with their intervals."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Mapping, Sequence

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from bridge.rllib.judging.summary import CONFIDENCE, Estimate, Summary
from bridge.user_text import one_line

# A simulator may have hundreds of agents.
_MOST_MEASURES = 12


def draw(summary: Summary, path: Path) -> None:
    """Writes a picture with a row for each measure: the policies on the left, and their differences on the right."""
    scenarios = summary.scenarios
    measures = summary.measures[:_MOST_MEASURES]
    columns = 2 if summary.pairs() else 1
    width = min(max(5, 0.8 * len(scenarios)), 20)
    # A name may hold dollar signs, or letters that the font lacks.
    with matplotlib.rc_context({"text.parse_math": False}), warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)
        figure = Figure(figsize=(width * columns, 1.5 + 3 * len(measures)), layout="constrained")
        figure.suptitle(f"Means, with {CONFIDENCE:.0%} confidence intervals")
        for row, measure in zip(figure.subplots(len(measures), columns, squeeze=False), measures):
            means = {name: [summary.mean(name, own, measure) for own in scenarios] for name in summary.policies}
            _draw_panel(row[0], means, scenarios, measure)
            differences = {
                " less ".join(pair): [summary.difference(pair, own, measure) for own in scenarios]
                for pair in summary.pairs()
            }
            if differences:
                _draw_panel(row[1], differences, scenarios, f"difference in {measure}")
                row[1].axhline(0, color="black", linewidth=0.8)
        figure.savefig(path)


def _draw_panel(axes: Axes, series: Mapping[str, Sequence[Estimate]], scenarios: Sequence[str], label: str) -> None:
    places = np.arange(len(scenarios))
    shifts = np.linspace(-0.3, 0.3, len(series) + 2)[1:-1]
    marks = []
    for shift, estimates in zip(shifts, series.values()):
        means, margins, _ = zip(*estimates)
        marks.append(axes.errorbar(places + shift, means, yerr=margins, fmt="o", capsize=3))
    axes.set_xticks(places, list(map(one_line, scenarios)), rotation=30 if len(scenarios) > 4 else 0)
    axes.set(xlim=(-0.5, len(scenarios) - 0.5), ylabel=one_line(label))
    axes.grid(axis="y", alpha=0.3)
    if axes.get_subplotspec().is_first_row():
        names = list(map(one_line, series))
        axes.legend(marks, names, fontsize="small", loc="lower center", bbox_to_anchor=(0.5, 1))
