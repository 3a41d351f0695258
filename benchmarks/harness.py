"""Starts servers, takes turns between contestants, and keeps the results."""

import contextlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from sim_protocol.transport.addresses import READY_LINE

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "build" / "benchmarks"


@contextlib.contextmanager
def server(*arguments, place=None, cwd=ROOT):
    """Runs `python -m ARGUMENTS`, which prints its address, and gives the process with that attached."""
    python = Path(sys.prefix, "bin").resolve() / "python"
    command = [*(place.prefix if place else ()), python, "-m", *map(str, arguments)]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            process.address = next(line for line in process.stdout if line.startswith(READY_LINE)).split()[-1]
            yield process
        finally:
            process.kill()


def remote_sim(workload, *options, place=None, cwd=ROOT):
    options = ("--port=0", "--insecure", f"--host={place.host if place else '127.0.0.1'}", *options)
    return server("sim_cli", "serve", f"benchmarks.workloads:{workload}", *options, place=place, cwd=cwd)


def rate(step, seconds):
    began, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - began) < seconds:
        count += step()
    return count / elapsed


def race(contestants, rounds=5, seconds=0.6):
    """Median steps a second. Taking turns spreads the machine's noise over everyone."""
    rates = {name: [] for name in contestants}
    for step in contestants.values():
        rate(step, seconds / 3)
    for _ in range(rounds):
        for name, step in contestants.items():
            rates[name].append(rate(step, seconds))
    return {name: statistics.median(values) for name, values in rates.items()}


def family_memory_mb(pid=None):
    """Proportional set size, which counts shared pages once."""
    root, total = psutil.Process(pid), 0
    for process in [root, *root.children(recursive=True)]:
        with contextlib.suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def run_cases(cases):
    """Runs the cases named on the command line, or all. Each returns a dict of figures."""
    for name in sys.argv[1:] or cases:
        figures = cases[name]()
        RESULTS.mkdir(parents=True, exist_ok=True)
        (RESULTS / f"{name}.json").write_text(json.dumps(figures))
        print(name, *(f"\n  {key}: {_show(value)}" for key, value in figures.items()), flush=True)


def _show(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return [_show(item) for item in value] if isinstance(value, list) else value
