"""Times the real policy on a batch of the simulator's real results. It also brings early errors to the user."""

from __future__ import annotations

import contextlib
import random
import time
from typing import Iterator

import numpy as np
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.env.env_runner import EnvRunner

from bridge.batching.batch import Batch
from bridge.pool.events import Result
from bridge.rllib.recording.base import Mode

_ROWS = 16
_TRIES = 3


def offline_runner(config: AlgorithmConfig, slots: int) -> EnvRunner:
    """A runner in this process that connects to no server, and that no callback of the user's hears of."""
    quiet = config.copy(copy_frozen=False)
    for name in vars(quiet):
        if name.startswith("callbacks_on_"):
            setattr(quiet, name, None)
    quiet.callbacks_class = RLlibCallback
    quiet.seed = None
    quiet.num_envs_per_env_runner = slots
    quiet.num_gpus_per_env_runner = 0
    # A local runner that has remote ones beside it never connects.
    quiet.num_env_runners = 1
    quiet.create_env_on_local_worker = True
    return quiet.env_runner_cls(config=quiet, worker_index=0)


def time_policy(config: AlgorithmConfig, first_result: Result) -> tuple[float, float]:
    """The CPU time of one pass of the policy, and what each row in it adds. Other processes do not change these."""
    with _as_if_never_run():
        runner = offline_runner(config, _ROWS)
        one, many = (min(_time_pass(runner, first_result, rows) for _ in range(_TRIES)) for rows in (1, _ROWS))
    row_s = max(many - one, 0.0) / (_ROWS - 1)
    return max(one - row_s, 0.0), row_s


def _time_pass(runner: EnvRunner, result: Result, rows: int) -> float:
    recorder = runner.make_recorder()
    mode = Mode(explore=True, random_actions=False)
    results = [result._replace(slot=slot) for slot in range(rows)]
    for slot in range(rows):
        recorder.begin(slot, slot)
    began = time.thread_time()
    recorder.observe(results, Batch(results), (), mode)
    recorder.act(mode, 0)
    return time.thread_time() - began


@contextlib.contextmanager
def _as_if_never_run() -> Iterator[None]:
    """Runs torch on this thread alone, and afterwards puts its threads and the global generators back."""
    python = random.getstate()
    numpy = np.random.get_state()
    torchs = torch.get_rng_state()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(torchs)
