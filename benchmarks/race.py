"""Seconds from launch to a fixed return: `python -m benchmarks.race [TASK...]`, or `TASK:TRAINER` for one trainer.

`TASK@short` runs one seed against the quickest rival.

The simulators log their own episodes, so one referee judges every trainer. remote-sim gets no settings, and
its simulators run in a container, whose start counts.
"""

import contextlib
import functools
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import ROOT, run_cases
from benchmarks.rivals.trainers import DOCUMENTED, TUNED
from benchmarks.tasks import LOG_VARIABLE, TASKS

OURS = "remote-sim"
# The same with simulators in processes, as the rivals have them, and not in a container.
OURS_LOCAL = "remote-sim-local"
BEST_RIVAL = "sample-factory-tuned"
SEEDS = 3
# A rival is stopped once it has taken this many times as long, which is past the target.
PATIENCE = {**dict.fromkeys(DOCUMENTED, 2.1), **dict.fromkeys(TUNED, 1.6)}
# These take under 300 steps a second here whatever the seed, so one that is stopped is not run again.
WAIT_FOR_THE_SLOWEST = ("stable-baselines3", "stable-baselines3-tuned", "rllib")
SAMPLE_FACTORY = ROOT / "build" / "sample-factory"


@functools.lru_cache(maxsize=None)
def tasks_image():
    from tests.deploy.images import docker, server_image

    recipe = f'FROM {server_image()}\nCOPY . benchmarks/\nCMD ["benchmarks.tasks:remote"]'
    docker("build", "-qf-", "-t", "remote-sim-race", "benchmarks", input=recipe)
    return "remote-sim-race"


def command_of(trainer, task, seed, folder):
    train = ["-m", "sim_cli", "train", f"--init=name={task}", f"--seed={seed}"]
    if trainer == OURS:  # The two keys only let the referee see the episodes.
        referee = [f"--env=environment={LOG_VARIABLE}", f"--env=mounts={folder}:{folder}"]
        return [*train, f"docker://{tasks_image()}", *referee]
    if trainer == OURS_LOCAL:
        return [*train, "local://benchmarks.tasks:remote"]
    return ["-m", "benchmarks.rivals.trainers", trainer, task, str(seed)]


@contextlib.contextmanager
def launched(trainer, task, seed):
    """Starts a trainer, and gives the file that its simulators log to."""
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "episodes")
        log.touch()
        path = [SAMPLE_FACTORY, ROOT] if trainer.startswith("sample-factory") else [ROOT]
        environment = {**os.environ, LOG_VARIABLE: str(log), "PYTHONPATH": os.pathsep.join(map(str, path))}
        with Path(folder, "output").open("w+") as output:
            command = [sys.executable, *command_of(trainer, task, seed, folder)]
            process = psutil.Popen(command, cwd=folder, env=environment, stdout=output, stderr=subprocess.STDOUT)
            try:
                yield log, process
            finally:
                if process.poll() is not None:
                    output.seek(0)
                    raise RuntimeError(f"{trainer} stopped by itself:\n{output.read()[-3000:]}")
                family = [process, *process.children(recursive=True)]
                for member in family:
                    with contextlib.suppress(psutil.Error):
                        member.kill()
                psutil.wait_procs(family, timeout=3)


def judge(log, task):
    """When the goal was reached, or None, and when the tenth instance took its first step.

    Probes and checks of an env use fewer than ten, so that is when training has begun.
    """
    rows = [line.split() for line in log.read_text().rpartition("\n")[0].splitlines()]
    first_steps = [float(row[1]) for row in rows if row[0] == "step"]
    episodes = [(float(row[1]), float(row[2])) for row in rows if row[0] == "episode"]
    total, reached_at = 0.0, None
    for index, (ended_at, gained) in enumerate(episodes):
        total += gained - (episodes[index - task.episodes][1] if index >= task.episodes else 0)
        if index + 1 >= task.episodes and total / task.episodes >= task.goal:
            reached_at = ended_at
            break
    return reached_at, first_steps[9] if len(first_steps) > 9 else math.inf


def seconds_to_goal(trainer, task, seed, limit_s):
    """The seconds to the goal, which are infinite past the limit, and to the start of training."""
    if trainer == OURS:
        tasks_image()
    began = time.time()
    with launched(trainer, task, seed) as (log, process):
        reached_at, training_at = None, math.inf
        while reached_at is None and time.time() - began < limit_s and process.poll() is None:
            time.sleep(0.5)
            reached_at, training_at = judge(log, TASKS[task])
    return (reached_at or math.inf) - began, training_at - began


def runs_of(trainer, task, limit_s):
    runs = []
    for seed in range(SEEDS):
        stopped = sum(seconds == math.inf for seconds, _ in runs)
        if stopped <= (0 if trainer in WAIT_FOR_THE_SLOWEST else SEEDS // 2):  # Otherwise the median is known.
            runs.append(seconds_to_goal(trainer, task, seed, limit_s))
    return [seconds for seconds, _ in runs], statistics.median(start for _, start in runs)


def race(task):
    seconds, start_s = runs_of(OURS, task, 300)
    ours = statistics.median(seconds)
    figures = {OURS: seconds, f"{OURS}, start-up": start_s}
    for kind, trainers in (("documented", DOCUMENTED), ("tuned", TUNED)):
        best = math.inf
        for trainer in trainers:
            figures[trainer], figures[f"{trainer}, start-up"] = runs_of(trainer, task, PATIENCE[trainer] * ours)
            best = min(best, statistics.median(figures[trainer]))
        figures[f"x the best {kind}"] = best / ours if best < math.inf else f"over {PATIENCE[trainer]}"
    return figures


def against_the_best(task):
    """One seed against the quickest rival alone, which takes about a minute."""
    ours, start_s = seconds_to_goal(OURS, task, 0, 120)
    limit = max(PATIENCE.values())
    theirs, their_start_s = seconds_to_goal(BEST_RIVAL, task, 0, min(limit * ours, 120))
    if their_start_s == math.inf:
        raise RuntimeError(f"{BEST_RIVAL} never began to train")
    ratio = theirs / ours if theirs < math.inf else f"over {limit}"
    return {OURS: ours, "start-up": start_s, BEST_RIVAL: theirs, "its start-up": their_start_s, "x": ratio}


def alone(task, trainer):
    return dict(zip((trainer, "start-up"), runs_of(trainer, task, 300)))


if __name__ == "__main__":
    cases = {task: lambda task=task: race(task) for task in TASKS}
    single = {name: lambda name=name: alone(*name.split(":")) for name in sys.argv[1:] if ":" in name}
    short = {
        name: lambda name=name: against_the_best(name.partition("@")[0])
        for name in sys.argv[1:]
        if name.endswith("@short")
    }
    run_cases({**cases, **single, **short})
