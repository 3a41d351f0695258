"""Opens RLlib checkpoints of configs that went through `autoconfigure`."""

from __future__ import annotations

import os
from pathlib import Path

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core import COMPONENT_ENV_RUNNER

from bridge.rllib.autoconfig.configure import autoconfigure
from bridge.rllib.plan import stored_description
from bridge.rllib.runs.run_folder import find_checkpoint
from bridge.rllib.runs.unpickling import load_leniently
from bridge.rllib.sampling.metrics import RESULTS_KEY
from bridge.settings import Settings, changed
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces


def load_config(folder: Path, *, for_training: bool) -> AlgorithmConfig:
    """A checkpoint's config. Only for training must all the code that it names be importable."""
    saved, missing = load_leniently(folder / Algorithm.CLASS_AND_CTOR_ARGS_FILE_NAME)
    if missing and for_training:
        raise ConfigError(f"this run needs {missing[0]}, which cannot be imported here; add its folder to PYTHONPATH")
    arguments = saved["ctor_args_and_kwargs"][0]
    if not (arguments and isinstance(arguments[0], dict) and "class" in arguments[0]):
        raise ConfigError(f"{folder} is one part of a checkpoint; give the whole one")
    config = AlgorithmConfig.from_state(arguments[0])
    if not stored_description(config):
        raise ConfigError(f"{folder} was trained without `autoconfigure`; open it with Algorithm.from_checkpoint")
    return config


def last_reset_options(folder: Path, config: AlgorithmConfig) -> object:
    """The scenario that training had when a checkpoint was saved."""
    states = load_leniently(folder / f"{Algorithm.STATE_FILE_NAME}.pkl")[0].get(RESULTS_KEY)
    runners_file = folder / COMPONENT_ENV_RUNNER / "state.pkl"
    if not states and runners_file.is_file():  # Format 1 has it only there.
        states = [load_leniently(runners_file)[0][RESULTS_KEY]]
    return states[0]["reset_options"] if states else config.env_config.get("reset_options")


def spaces_of(config: AlgorithmConfig) -> Spaces:
    """The simulator's spaces that a config was made for."""
    description = stored_description(config)
    assert description
    return Spaces.unpack(description.spaces)


def resumed_config(saved: AlgorithmConfig, env_config: dict[str, object], *, probe: bool) -> AlgorithmConfig:
    """A checkpoint's config, with changes to its env config, sized anew."""
    saved.env_config = changed(saved.env_config, env_config)
    config = autoconfigure(saved, probe=probe)
    trained = spaces_of(saved)
    found = spaces_of(config)
    if trained.pack() != found.pack():
        raise ConfigError(
            f"the checkpoint was trained on {trained.observation} and {trained.action}, "
            f"but {Settings.parse(config.env_config).target_name} has {found.observation} and {found.action}"
        )
    return config


def restore(
    checkpoint: str | os.PathLike[str], target: str | None = None, *, probe: bool = True, **env_config: object
) -> Algorithm:
    """Goes on with a run, sized anew for its target or for another.

    Args:
        checkpoint: a checkpoint, a Tune `Checkpoint`, or the folder of a `remote-sim train` run.
        target: any target with the same spaces. By default it is the run's own.
        probe: whether to time a few steps first.
        env_config: changes to the run's env config.

    Returns:
        The algorithm, with the checkpoint's state.

    Raises:
        RemoteSimError: if the checkpoint cannot be opened, or the target cannot be used.
    """
    folder = find_checkpoint(checkpoint)
    changes = {**env_config, "target": target} if target else env_config
    algorithm = resumed_config(load_config(folder, for_training=True), changes, probe=probe).build_algo()
    algorithm.restore_from_path(str(folder))
    return algorithm
