"""What every kind of target provides."""

from __future__ import annotations

import threading
from typing import Callable, Mapping, NamedTuple
from urllib.parse import parse_qsl

from bridge.settings import Settings, count, flag, unknown_key
from sim_protocol.errors import ConfigError
from sim_protocol.transport.auth import read_token


class Target:
    """Where a client's servers are. It is shared by the envs of one process."""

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

    def data_addresses(self, address: str, own_port: int, data_port: int) -> list[tuple[str, int]]:
        """Where the data port of the server at `address` may be reached, best first.

        The two ports are those on which the server itself listens.
        """
        host, _, dialled_port = address.rpartition(":")
        # Whoever put a proxy in between wants the steps to pass through it.
        return [(host.strip("[]"), data_port)] if int(dialled_port) == own_port else []

    def is_starting(self) -> bool:
        """More servers are known to be on their way."""
        return False

    def explain(self) -> str:
        """Why no server is usable, beyond what the connections themselves say."""
        return ""

    def close(self) -> None:
        self._closed.set()


class Option(NamedTuple):
    """One option of a target. `convert` raises a ValueError for text that is not what `expected` says."""

    convert: Callable[[str], object]
    expected: str


COUNT = Option(count, "a whole number of at least 1")
FLAG = Option(lambda text: flag(text or True), "true or false")


def split_options(text: str, known: Mapping[str, Option]) -> tuple[str, dict[str, object]]:
    """Splits `name?key=value&key=value` into the name and its checked options."""
    name, _, query = text.partition("?")
    options = {}
    for typed_key, value in parse_qsl(query, keep_blank_values=True):
        key = typed_key.strip().replace("-", "_")
        if key not in known:
            raise unknown_key(key, known, "the target's options")
        try:
            options[key] = known[key].convert(value.strip())
        except (ValueError, KeyError):
            raise ConfigError(f"the target's `{key}` must be {known[key].expected}, not {value!r}") from None
    if not name.strip():
        raise ConfigError("the target names nothing after its ://")
    return name.strip(), options
