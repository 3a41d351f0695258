"""The tables that `remote-sim evaluate` prints."""

from __future__ import annotations

import math
from typing import Sequence

from bridge.rllib.judging.summary import CONFIDENCE, RETURN, Estimate, Summary
from bridge.user_text import one_line
from sim_cli.progress import show_return


def report(summary: Summary) -> str:
    """A table of the means, and one of the paired differences if there are several policies."""
    rows = [["scenario", "policy", "episodes", "lost", *summary.measures]]
    for scenario in summary.scenarios:
        for policy in summary.policies:
            count = summary.mean(policy, scenario, RETURN).episodes
            means = [_show(summary.mean(policy, scenario, measure), count) for measure in summary.measures]
            rows.append([scenario, policy, str(count), str(summary.lost(policy, scenario)), *means])
    text = f"Means, with {CONFIDENCE:.0%} confidence intervals:\n{_table(rows)}"
    if not summary.pairs():
        return text
    rows = [["scenario", "difference", "seeds", *summary.measures]]
    for scenario in summary.scenarios:
        for pair in summary.pairs():
            count = summary.difference(pair, scenario, RETURN).episodes
            differences = [summary.difference(pair, scenario, measure) for measure in summary.measures]
            cells = [_show(own, count) + (" *" if abs(own.mean) > own.margin else "  ") for own in differences]
            rows.append([scenario, " - ".join(pair), str(count), *cells])
    return f"{text}\n\nPaired differences, on the same seeds. A * marks an interval that leaves out 0:\n{_table(rows)}"


def _show(estimate: Estimate, usual_count: int) -> str:
    if not estimate.episodes:
        return "none"
    text = show_return(estimate.mean)
    if not math.isnan(estimate.margin):
        text += f" +/- {show_return(estimate.margin)}"
    return text if estimate.episodes == usual_count else f"{text} (of {estimate.episodes})"


def _table(rows: Sequence[Sequence[str]]) -> str:
    """Names in the first two columns, and figures in the others. No cell is shortened."""
    cells = [list(map(one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    lines = []
    for row in cells:
        names = [cell.ljust(width) for cell, width in zip(row[:2], widths)]
        figures = [cell.rjust(width) for cell, width in zip(row[2:], widths[2:])]
        lines.append("  ".join(["", *names, *figures]).rstrip())
    return "\n".join(lines)
