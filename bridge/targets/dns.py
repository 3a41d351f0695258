"""`dns://name:port`: every address of a name, looked up again as servers come and go."""

from __future__ import annotations

import socket
import threading

from bridge.settings import Settings
from bridge.targets.base import Target
from bridge.targets.static import split_address
from sim_protocol.transport.addresses import join_address

REFRESH_S = 2.0


class DnsTarget(Target):
    can_grow = True

    def __init__(self, text: str, settings: Settings) -> None:
        super().__init__(settings)
        self._host, self._port = split_address(text)
        self._addresses: list[str] = []
        self._problem = ""
        threading.Thread(target=self._follow, daemon=True).start()

    def _follow(self) -> None:
        while not self._closed.is_set():
            try:
                records = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
            except (OSError, UnicodeError) as error:  # Servers that are known stay in use meanwhile.
                self._problem = f"{self._host} cannot be resolved: {error}"
            else:
                # A server with addresses of both families must not count twice.
                chosen = [record for record in records if record[0] == socket.AF_INET] or records
                self._addresses = sorted({join_address(str(record[4][0]), self._port) for record in chosen})
                self._problem = ""
            self._closed.wait(REFRESH_S)

    def addresses(self) -> list[str]:
        return self._addresses

    def explain(self) -> str:
        return self._problem
