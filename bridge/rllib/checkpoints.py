"""Opens RLlib checkpoints of configs that went through `autoconfigure`."""

from __future__ import annotations

import pickle
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.rllib.autoconfig.configure import autoconfigure
from bridge.rllib.plan import stored_description
from bridge.settings import changed
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

LATEST_FILE = "latest"


def find_checkpoint(path: Any) -> Path:
    """Takes a checkpoint, a Tune `Checkpoint`, or the folder of a `remote-sim train` run."""
    folder = Path(getattr(path, "path", path)).expanduser().resolve()
    if (folder / LATEST_FILE).is_file():
        folder /= (folder / LATEST_FILE).read_text().strip()
    if not (folder / Algorithm.CLASS_AND_CTOR_ARGS_FILE_NAME).is_file():
        raise ConfigError(f"{path} holds no RLlib checkpoint")
    return folder


def load_config(folder: Path) -> Any:
    saved = pickle.loads((folder / Algorithm.CLASS_AND_CTOR_ARGS_FILE_NAME).read_bytes())
    if not issubclass(saved["class"], Algorithm):
        raise ConfigError(f"{folder} is one part of a checkpoint; give the whole one")
    config = AlgorithmConfig.from_state(saved["ctor_args_and_kwargs"][0][0])
    if not stored_description(config):
        raise ConfigError(f"{folder} was trained without `autoconfigure`; open it with Algorithm.from_checkpoint")
    return config


def spaces_of(config: Any) -> Spaces:
    description = stored_description(config)
    assert description
    return Spaces.unpack(description.spaces)


def restore(checkpoint: Any, target: Any = None, *, probe: bool = True, **env_config: Any) -> Any:
    """Goes on with a run, sized anew for its target or for another. Other arguments change its env config."""
    folder = find_checkpoint(checkpoint)
    saved = load_config(folder)
    saved.env_config = changed(saved.env_config, {**env_config, **({"target": target} if target else {})})
    config = autoconfigure(saved, probe=probe)
    trained, found = spaces_of(saved), spaces_of(config)
    if trained.pack() != found.pack():
        raise ConfigError(
            f"the checkpoint was trained on {trained.observation} and {trained.action}, "
            f"but {config.env_config['target']} has {found.observation} and {found.action}"
        )
    algorithm = config.build_algo()
    algorithm.restore_from_path(str(folder))
    return algorithm
