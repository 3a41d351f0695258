"""Draws docs/performance.png from the race's results in build/benchmarks: `python -m benchmarks.plot`."""

import json
import math
import statistics

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, ROOT
from benchmarks.race import OURS, PATIENCE
from benchmarks.tasks import TASKS

SHOWN = {
    OURS: "remote-sim, no settings",
    "sample-factory-tuned": "Sample Factory, tuned",
    "sample-factory": "Sample Factory, its example's settings",
}

if __name__ == "__main__":
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    results = [json.loads((RESULTS / f"{task}.json").read_text()) for task in TASKS]
    for place, (trainer, label) in enumerate(SHOWN.items()):
        medians = [statistics.median(figures[trainer]) for figures in results]
        limits = [PATIENCE.get(trainer, math.inf) * statistics.median(figures[OURS]) for figures in results]
        shown = [limit if median == math.inf else median for median, limit in zip(medians, limits)]
        bars = axes.barh([row + 0.27 * (place - 1) for row in range(len(TASKS))], shown, 0.25, label=label)
        axes.bar_label(bars, ["stopped" if median == math.inf else f"{median:.0f}" for median in medians], padding=3)
    axes.set_yticks(range(len(TASKS)), TASKS)
    axes.set_xlabel("seconds from launch to the goal")
    axes.margins(x=0.12)
    axes.invert_yaxis()
    figure.legend(loc="outside upper center", ncols=3, fontsize="small")
    figure.savefig(ROOT / "docs/performance.png")
