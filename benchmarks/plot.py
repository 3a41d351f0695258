"""Draws docs/performance.png from the results in build/benchmarks: `python -m benchmarks.plot`."""

import json

from matplotlib.figure import Figure

from benchmarks.harness import RESULTS, ROOT

BARS = [
    ("runner-long-tailed", "x stock", "Runner, long-tailed steps", 5),
    ("runner-64-packed", "x stock", "Runner, 64 packed Pendulums", 2),
    ("time-to-return", "x stock", "Time to a fixed return", 2),
    ("pendulum-64-packed", "x best networked rival", "64 packed Pendulums", 5),
    ("atari-8-gigabit", "x best networked rival", "8 Atari games at 1 Gbit/s", 2),
    ("frames-8", "x best networked rival", "Frames, 8 instances", 2),
    ("frames-1", "x best networked rival", "Frames, 1 instance", 1.5),
    ("nested-16", "x best networked rival", "50 leaves, 16 instances", 2),
    ("nested-1", "x best networked rival", "50 leaves, 1 instance", 2),
    ("pendulum-1", "x best networked rival", "One Pendulum", 1),
]

if __name__ == "__main__":
    results = [json.loads((RESULTS / f"{case}.json").read_text()) for case, *_ in BARS]
    ratios = [figures[key] for figures, (_, key, _, _) in zip(results, BARS)]
    figure = Figure(figsize=(7.5, 4.5), layout="constrained")
    axes = figure.subplots()
    axes.barh([f"{bar[2]}  {ratio:.2g}x" for bar, ratio in zip(BARS, ratios)], ratios, label="default settings")
    on_stream = [
        (ratio * figures["remote-sim, gRPC only"] / figures["remote-sim"], row)
        for row, (figures, ratio) in enumerate(zip(results, ratios))
        if "remote-sim, gRPC only" in figures
    ]
    axes.scatter(*zip(*on_stream), color="tab:orange", label="gRPC only")
    axes.scatter([bar[3] for bar in BARS], range(len(BARS)), marker="|", s=250, color="black", label="target")
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.set_xlabel("speed, as a multiple of the best rival's")
    axes.invert_yaxis()
    axes.legend(loc="lower right")
    figure.savefig(ROOT / "docs/performance.png")
