"""The Ray that `remote-sim train` runs on."""

from __future__ import annotations

import contextlib
import logging
import math
import os
from typing import ContextManager, Iterator

import ray
import torch
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.rllib import compat
from sim_protocol.errors import ConfigError
from sim_protocol.resources import granted_cpus


@contextlib.contextmanager
def ray_running(least_cpus: int = 1) -> Iterator[None]:
    """Joins the cluster that RAY_ADDRESS names, or starts one that talks to nobody else."""
    if os.environ.get("RAY_ADDRESS"):
        ray.init(logging_level=logging.ERROR)
    else:
        with compat.without_api_server():
            cpus = max(int(granted_cpus()), least_cpus)
            ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR)
    try:
        yield
    finally:
        ray.shutdown()


def ray_for(config: AlgorithmConfig) -> ContextManager[None]:
    """As much of Ray as a config needs, which is none if all its parts run in this process."""
    if ray.is_initialized():
        return contextlib.nullcontext()
    aggregators = config.num_aggregator_actors_per_learner * max(config.num_learners, 1)
    if not (config.num_env_runners or config.evaluation_num_env_runners or config.num_learners or aggregators):
        return compat.without_cluster()
    # Ray would wait for ever, and silently, for what this machine does not have.
    evaluation = config.get_evaluation_config_object()
    gpus = config.num_learners * config.num_gpus_per_learner
    each_learner = 1 if config.num_cpus_per_learner == "auto" else config.num_cpus_per_learner
    cpus = aggregators + config.num_learners * each_learner
    for group in (config, evaluation):
        cpus += group.num_env_runners * group.num_cpus_per_env_runner
        gpus += group.num_env_runners * group.num_gpus_per_env_runner
        if group.num_env_runners and group.custom_resources_per_env_runner:
            raise ConfigError("`custom_resources_per_env_runner` needs a Ray cluster that has them; set RAY_ADDRESS")
    if gpus > torch.cuda.device_count():
        raise ConfigError(f"these settings need {gpus:g} GPUs, but this machine has {torch.cuda.device_count()}")
    return ray_running(least_cpus=math.ceil(cpus))
