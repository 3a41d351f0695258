"""Times a few steps of one instance with the real policy. It also brings early errors to the user."""

from __future__ import annotations

import random
from typing import Any

import numpy as np
import torch
from ray.rllib.callbacks.callbacks import RLlibCallback

from bridge.rllib.autoconfig.sizing import Timing
from bridge.rllib.plan import plan_of
from bridge.rllib.sampling.metrics import RESULTS_KEY

_WARM_UP_S, _MEASURE_S, _STEPS = 4.0, 1.0, 50


def quiet_copy(config: Any) -> Any:
    """A config for a runner in this process that no callback of the user's hears of."""
    copy = config.copy(copy_frozen=False)
    for name in vars(copy):
        if name.startswith("callbacks_on_"):
            setattr(copy, name, None)
    copy.callbacks_class, copy.seed = RLlibCallback, None
    copy.num_env_runners, copy.num_envs_per_env_runner, copy.num_gpus_per_env_runner = 0, 1, 0
    return copy


def measure(config: Any) -> Timing:
    trial = quiet_copy(config)
    trial.batch_mode = "truncate_episodes"
    random_states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    runner = trial.env_runner_cls(config=trial, worker_index=0)
    try:
        for steps, seconds in ((1, _WARM_UP_S), (_STEPS, _MEASURE_S)):
            runner.config.remote_sim = {**plan_of(trial), "probe_s": seconds}
            taken = sum(map(len, runner.sample(num_timesteps=steps)))
            times = {name: stats.peek() for name, stats in runner.get_metrics()[RESULTS_KEY].items()}
    finally:
        runner.stop()
        random.setstate(random_states[0])
        np.random.set_state(random_states[1])
        torch.set_rng_state(random_states[2])
    if not taken:
        return Timing(wait_s=2 * _MEASURE_S, compute_s=0.001, cpu_share=0.0)
    return Timing(
        wait_s=times["wait_s"] / taken,
        compute_s=max(times["sample_s"] - times["wait_s"], 1e-6) / taken,
        cpu_share=times["simulator_cpu_s"] / max(times["simulator_busy_s"], 1e-9),
    )
