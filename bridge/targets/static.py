"""`host:port`, or several of them: servers that already run."""

from __future__ import annotations

from urllib.parse import urlsplit

from bridge.settings import Settings
from bridge.targets.base import Target
from sim_protocol.errors import ConfigError
from sim_protocol.transport import join_address


def split_address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit("//" + text.strip().strip("/"))
        if parts.hostname and parts.port and not (parts.path or parts.query or " " in parts.netloc):
            return parts.hostname, parts.port
    except ValueError:
        pass
    raise ConfigError(f"{text!r} is not host:port. To start a simulator on this machine, write local://{text}")


class StaticTarget(Target):
    def __init__(self, text: str, settings: Settings) -> None:
        super().__init__(settings)
        listed = [join_address(*split_address(address)) for address in text.split(",") if address.strip()]
        self._addresses = list(dict.fromkeys(listed))

    def addresses(self) -> list[str]:
        return self._addresses

    def explain(self) -> str:
        return "Check that `remote-sim serve` runs there, with a --host that this machine can reach."
