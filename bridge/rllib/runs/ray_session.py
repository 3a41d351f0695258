"""The parts of `remote-sim train` that touch Ray."""

from __future__ import annotations

import contextlib
import logging
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, Iterator
from unittest import mock

import ray
from ray.tune.registry import get_trainable_cls

from bridge.env import RemoteSimEnv
from bridge.resources import granted_cpus
from bridge.rllib.checkpoints import LATEST_FILE

_CHECKPOINT_PREFIX = "checkpoint-"


@contextlib.contextmanager
def ray_running() -> Iterator[None]:
    """Joins the cluster that RAY_ADDRESS names, or starts one that talks to nobody else."""
    for name in ("ray.rllib", "ray.tune"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if os.environ.get("RAY_ADDRESS"):
        ray.init(logging_level=logging.ERROR)
    else:
        # Even with the dashboard and usage reports off, Ray's API server asks cloud metadata addresses.
        with mock.patch("ray._private.node.Node.start_api_server"):
            ray.init(
                "local", num_cpus=max(int(granted_cpus()), 1), include_dashboard=False, logging_level=logging.ERROR
            )
    try:
        yield
    finally:
        ray.shutdown()


def default_config(algorithm: str, env_config: dict[str, Any]) -> Any:
    config = get_trainable_cls(algorithm).get_default_config().environment(RemoteSimEnv, env_config=env_config)
    return config.debugging(log_level="ERROR", log_sys_usage=False).reporting(min_time_s_per_iteration=1)


def save_checkpoint(algorithm: Any, run: Path) -> Path:
    """Writes a new folder, and only then points `latest` at it, so an interrupted save damages nothing."""
    folder = run / f"{_CHECKPOINT_PREFIX}{algorithm.iteration:06d}-{uuid.uuid4().hex[:4]}"
    algorithm.save_to_path(str(folder.resolve()))
    pointer, previous = run / f"{LATEST_FILE}.new", run / LATEST_FILE
    pointer.write_text(folder.name)
    for path in [*folder.rglob("*"), pointer]:
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())
    kept = {folder.name, previous.read_text().strip() if previous.exists() else ""}
    pointer.replace(previous)
    for old in run.glob(f"{_CHECKPOINT_PREFIX}{'[0-9]' * 6}*-????"):
        if old.name not in kept:
            shutil.rmtree(old, ignore_errors=True)
    return folder
