"""The config that a simulator written for RLlib is given."""

from __future__ import annotations

import os
from typing import Mapping


class EnvContext(dict):
    """An `env_config` with the attributes that RLlib's own has. `worker_index` is the instance's number."""

    vector_index = 0
    num_workers = 0
    remote = False
    recreated_worker = False

    @property
    def worker_index(self) -> int:
        """No two running instances of a server have the same."""
        return int(os.environ.get("REMOTE_SIM_INSTANCE", 0))

    def set_defaults(self, defaults: Mapping[str, object]) -> None:
        """Adds the keys that are missing."""
        for key, value in defaults.items():
            self.setdefault(key, value)
