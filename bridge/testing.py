"""A pytest fixture that gives your own tests a simulator server.

from bridge.testing import sim_server

def test_boiler(sim_server):
    env = RemoteSimEnv(sim_server("local://boiler:Boiler"))  # or "docker://boiler:latest"
"""

from __future__ import annotations

import contextlib
from pathlib import Path
from typing import Callable, Iterator

import pytest

from bridge.connections.describing import describe
from bridge.connections.server_set import ServerSet
from bridge.settings import Settings


@pytest.fixture
def sim_server(tmp_path: Path) -> Iterator[Callable[..., dict[str, object]]]:
    """Starts a server and returns an env config for it, which other processes can use too."""
    with contextlib.ExitStack() as cleanup:

        def start(target: str, **config: object) -> dict[str, object]:
            settings = Settings.parse(config, target=target if "://" in target else f"local://{target}")
            servers = cleanup.enter_context(contextlib.closing(ServerSet(settings)))
            describe(servers)
            token_file = tmp_path / f"token-{id(servers)}"
            token_file.touch(0o600)
            token_file.write_text(servers.target.token or "")
            secret = {"token_file": str(token_file)} if servers.target.token else {}
            return {**config, "target": ",".join(servers.connections), **secret}

        yield start
