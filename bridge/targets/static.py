"""`host:port`, or several of them: servers that already run."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from bridge.settings import Settings
from bridge.targets.base import Target
from sim_protocol.errors import ConfigError
from sim_protocol.transport.addresses import join_address

# `urlsplit` alone would drop whatever else stands around the host and the port.
_ADDRESS = re.compile(r"(\[[\w:.%-]+\]|[\w.-]+):\d+")


def split_address(text: str) -> tuple[str, int]:
    try:
        parts = urlsplit("//" + text.strip().strip("/"))
        if parts.hostname and parts.port and _ADDRESS.fullmatch(text.strip().strip("/")):
            return parts.hostname, parts.port
    except ValueError:
        pass
    text = text.strip()
    if text.isdigit():
        advice = f"For a server on this machine, write localhost:{text}"
    else:
        advice = f"For a server, add its port, as in {text}:50051. To start a simulator here, write local://{text}"
    raise ConfigError(f"{text!r} is not host:port. {advice}")


class StaticTarget(Target):
    def __init__(self, text: str, settings: Settings) -> None:
        super().__init__(settings)
        listed = [join_address(*split_address(address)) for address in re.split("[,;\n]", text) if address.strip()]
        self._addresses = list(dict.fromkeys(listed))

    def addresses(self) -> list[str]:
        return self._addresses

    def explain(self) -> str:
        return "Check that `remote-sim serve` runs there, with a --host that this machine can reach."
