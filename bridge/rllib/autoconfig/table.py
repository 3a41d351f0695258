"""The settings that are chosen for a config, each with its reason."""

from __future__ import annotations

import logging
import math
from typing import NamedTuple

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.nested import Nested
from bridge.rllib.autoconfig import explicit_settings

log = logging.getLogger("bridge.autoconfigure")
log.setLevel(logging.INFO)

AS_SET = "as you set it"


class Choice(NamedTuple):
    """A value and the reason for it."""

    value: Nested
    why: str


class Table:
    """Sets what the user has not, and keeps a row for each setting."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._defaults = type(config)()
        self.rows: dict[str, Choice] = {}
        self.chosen: dict[str, object] = {}

    def is_given(self, name: str) -> bool:
        """Whether the user set a setting."""
        return name not in self.chosen and explicit_settings.is_given(self._config, self._defaults, name)

    def undo(self, chosen: dict[str, object]) -> None:
        """Takes back the choices of an earlier call, unless the user has changed them since."""
        for name, value in chosen.items():
            if hasattr(self._defaults, name) and getattr(self._config, name) == value:
                setattr(self._config, name, getattr(self._defaults, name))

    def choose(self, name: str, choice: Choice) -> None:
        """Makes a setting that depends on the machine or the target, and so is made anew for a resumed run."""
        if self.set_once(name, choice):
            self.chosen[name] = choice.value

    def set_once(self, name: str, choice: Choice) -> bool:
        """Makes a setting that a resumed run keeps. Returns False if it is the user's."""
        if self.is_given(name):
            self.rows[name] = Choice(getattr(self._config, name), AS_SET)
            return False
        setattr(self._config, name, choice.value)
        self.rows[name] = choice
        return True

    def log(self, title: str) -> None:
        """Logs all rows as one message."""
        values = {name: _show(choice.value) for name, choice in self.rows.items()}
        name_width = max(map(len, values))
        lines = [f"  {name:<{name_width}}  {values[name]:>10}  {why}" for name, (_, why) in self.rows.items()]
        if not log.hasHandlers():  # Python would otherwise show only warnings.
            log.addHandler(logging.StreamHandler())
        log.info("%s:\n%s", title, "\n".join(lines))


def _show(value: object) -> str:
    return f"{value:g}" if isinstance(value, float) and math.isfinite(value) else str(value)
