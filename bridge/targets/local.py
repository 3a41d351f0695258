"""`local://simulator`: a server process on this machine."""

from __future__ import annotations

import contextlib
import os
import subprocess
import sys
import threading
from collections import deque
from typing import IO, Any, Iterator

from bridge.settings import Settings
from bridge.targets.base import split_options
from bridge.targets.output_log import write_output
from bridge.targets.owned import SERVER_OPTIONS, OwnedTarget
from sim_protocol.errors import NoServerError
from sim_protocol.transport.addresses import READY_LINE


class LocalTarget(OwnedTarget):
    def __init__(self, text: str, settings: Settings) -> None:
        self._simulator, options = split_options(text, SERVER_OPTIONS)
        self._folder = os.getcwd()
        self._log = settings.simulator_log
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
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the owner's to handle.
        )
        assert process.stdin and process.stdout
        self._guard(process.stdin)
        last_lines: deque[str] = deque(maxlen=40)
        # Taken from the process, or `communicate` would read it too.
        output, process.stderr = process.stderr, None
        follower = threading.Thread(target=self._follow, args=(output, last_lines), daemon=True)
        follower.start()
        try:
            lines = (line.decode(errors="replace") for line in process.stdout)
            ready = next((line for line in lines if line.startswith(READY_LINE)), None)
            if ready is None:
                follower.join(5)
                raise NoServerError(f"the local server exited with status {process.wait()}:\n" + "\n".join(last_lines))
            yield ready[len(READY_LINE) :].strip(), process
        finally:
            try:
                process.communicate(timeout=20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            follower.join(1)

    def _follow(self, output: IO[bytes], last_lines: deque[str]) -> None:
        with output:
            for line in output:
                last_lines.append(line.decode(errors="replace").rstrip())
                write_output(last_lines[-1], self._log)

    def _has_ended(self, handle: Any) -> bool:
        return handle.poll() is not None
