"""Reads RLlib's `output` settings."""

from __future__ import annotations

import os
from pathlib import Path

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.extras import import_with_extra
from bridge.rllib.offline.writer import Layout, TransitionWriter
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

_LOCAL_SCHEMES = ("local", "file")
_UNSUPPORTED = ("output_filesystem", "output_filesystem_kwargs", "output_write_method_kwargs")


def check_output(config: AlgorithmConfig) -> None:
    """Makes `config.output` an absolute path, since runners may have other working folders.

    Raises:
        ConfigError: if the settings ask for anything but Parquet files in a folder.
    """
    if not config.output:
        return
    scheme, has_scheme, path = os.fspath(config.output).rpartition("://")
    if has_scheme and scheme not in _LOCAL_SCHEMES:
        raise ConfigError(f"a recording goes to a folder, not to {config.output}; mount that storage")
    for name in _UNSUPPORTED:
        if getattr(config, name):
            raise ConfigError(f"`{name}` is not supported: a recording goes to Parquet files in a folder")
    if config.output_write_method != "write_parquet":
        raise ConfigError(f"`output_write_method` can only be 'write_parquet', not {config.output_write_method!r}")
    if config.output_write_episodes:
        import_with_extra("msgpack_numpy", "rllib")
    config.output = str(Path(path).expanduser().resolve())


def open_writer(config: AlgorithmConfig, spaces: Spaces) -> TransitionWriter | None:
    """The writer for one runner, if its config records."""
    if not config.output:
        return None
    folder = Path(config.output, "evaluation" if config.in_evaluation else "training")
    layout = Layout(config.output_write_episodes, config.output_max_rows_per_file, config.normalize_actions)
    return TransitionWriter(folder, spaces, layout)
