"""The Ray that `remote-sim train` runs on."""

from __future__ import annotations

import contextlib
import logging
import os
from typing import ContextManager, Iterator

import ray
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.resources import granted_cpus
from bridge.rllib import compat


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
    actors = (
        config.num_env_runners
        + config.evaluation_num_env_runners
        + config.num_learners
        + config.num_aggregator_actors_per_learner * max(config.num_learners, 1)
    )
    # Ray would wait for ever, and silently, for CPUs that this machine does not have.
    return ray_running(least_cpus=actors) if actors else compat.without_cluster()
