"""`local://simulator`: a server process on this machine."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
from typing import Any, Iterator

from bridge.settings import Settings
from bridge.targets.base import split_options
from bridge.targets.owned import SERVER_OPTIONS, OwnedTarget
from sim_protocol.errors import NoServerError
from sim_protocol.transport import READY_LINE


class LocalTarget(OwnedTarget):
    def __init__(self, text: str, settings: Settings) -> None:
        self._simulator, options = split_options(text, SERVER_OPTIONS)
        self._folder = os.getcwd()
        super().__init__(settings, options, servers=1)

    @contextlib.contextmanager
    def _server(self) -> Iterator[tuple[str, Any]]:
        # Settings meant for `remote-sim serve` must not reach this server by accident.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("REMOTE_SIM_")}
        # Whatever the owner can import, the simulator can be.
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        process = subprocess.Popen(
            [sys.executable, "-m", "sim_cli", "serve", "--port=0", "--", self._simulator],
            cwd=self._folder,
            env={**inherited, **self._environment, "PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the owner's to handle.
        )
        assert process.stdin and process.stdout
        self._guard(process.stdin)
        try:
            lines = (line.decode(errors="replace") for line in process.stdout)
            ready = next((line for line in lines if line.startswith(READY_LINE)), None)
            if ready is None:
                raise NoServerError(f"the local server exited with status {process.wait()}; its error is above")
            yield ready[len(READY_LINE) :].strip(), process
        finally:
            try:
                process.communicate(timeout=20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def _has_ended(self, handle: Any) -> bool:
        return handle.poll() is not None
