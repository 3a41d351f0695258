"""Reads the scenarios file of `remote-sim evaluate`."""

from __future__ import annotations

from ruamel.yaml import YAML

from sim_cli.options import read_settings
from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file
from sim_protocol.values.rows import pack_value


def read_scenarios(file: str) -> dict[str, dict[str, object]]:
    """The reset options for each name in a YAML or JSON file.

    Raises:
        ConfigError: if the file holds anything else.
    """
    found = read_settings(file)
    if not (isinstance(found, dict) and found):
        raise ConfigError(f"{file} must give a name and reset options for each scenario, as in `cold: {{setpoint: 5}}`")
    names = list(found)
    if not all(isinstance(name, str) for name in names):  # YAML reads the names 007 and 1.10 as numbers.
        names = list(YAML(typ="base", pure=True).load(read_file(file, "scenarios file")))
    scenarios = {}
    for name, options in zip(names, found.values()):
        if not (options is None or isinstance(options, dict)):
            raise ConfigError(
                f"the scenario {name!r} in {file} must hold reset options, as in `cold: {{setpoint: 5}}`, "
                f"not {options!r:.60}"
            )
        pack_value(options, f"the scenario {name!r}")  # So that a value that cannot be sent fails before any episode.
        scenarios[name] = options or {}
    return scenarios
