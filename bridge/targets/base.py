"""What every kind of target provides."""

from __future__ import annotations

import threading
from urllib.parse import parse_qsl

from bridge.settings import Settings, count, unknown_key
from sim_protocol.errors import ConfigError
from sim_protocol.transport import read_token


class Target:
    # Servers may be added later, so today's capacity is no ceiling.
    can_grow = False
    # Each process starts servers of its own.
    is_owned = False
    connect_timeout_s = 5.0

    def __init__(self, settings: Settings) -> None:
        self.token = read_token(settings.token_file)
        self.users = 0
        self._closed = threading.Event()

    def addresses(self) -> list[str]:
        """The servers that take new episodes now. Never blocks; raises if waiting is pointless."""
        raise NotImplementedError

    def is_starting(self) -> bool:
        """More servers are known to be on their way."""
        return False

    def explain(self) -> str:
        """Why no server is usable, beyond what the connections themselves say."""
        return ""

    def close(self) -> None:
        self._closed.set()


def split_options(text: str, known: tuple[str, ...]) -> tuple[str, dict[str, int]]:
    name, _, query = text.partition("?")
    options = {}
    for typed_key, value in parse_qsl(query, keep_blank_values=True):
        key = typed_key.strip().replace("-", "_")
        if key not in known:
            raise unknown_key(key, known, "the target's options")
        try:
            options[key] = count(value)
        except ValueError:
            raise ConfigError(f"the target's `{key}` must be a whole number of at least 1, not {value!r}") from None
    if not name.strip():
        raise ConfigError("the target names nothing after its ://")
    return name.strip(), options
