"""`local://simulator`: a server process on this machine."""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import subprocess
import sys
import threading
import zlib
from collections import deque
from typing import IO, Callable, Iterator

import cloudpickle

from bridge.settings import Settings
from bridge.targets.base import Option, split_options
from bridge.targets.output_log import write_output
from bridge.targets.owned import SERVER_OPTIONS, OwnedTarget
from sim_protocol.errors import ConfigError, NoServerError
from sim_protocol.transport.addresses import READY_LINE
from sim_protocol.transport.auth import OWNER_VARIABLE

# Longer than a server gives its simulators to close.
_STOP_S = 30


def hosted_target(creator: Callable[[], object], name: str = "") -> str:
    """A `local://` target for a simulator that workers cannot import, such as a class in a script or notebook.

    The target holds `creator`, pickled. Each process that uses it starts a server of its own, and gives
    it the code through a pipe, so the code crosses no network of remote-sim's.

    Raises:
        ConfigError: if `creator` cannot be pickled.
    """
    name = re.sub(r"[^\w.-]", "", name or getattr(creator, "__name__", "")) or "simulator"
    try:
        code = cloudpickle.dumps(creator)
    except Exception as error:  # Pickling runs the objects' own code.
        raise ConfigError(
            f"{name} cannot be sent to a worker: {error}. Make such objects inside the simulator's constructor"
        ) from None
    return f"local://{name}?code={base64.urlsafe_b64encode(zlib.compress(code)).decode()}"


def _decode(text: str) -> bytes:
    try:
        return zlib.decompress(base64.urlsafe_b64decode(text))
    except zlib.error:
        raise ValueError from None


class LocalTarget(OwnedTarget[subprocess.Popen]):
    """One server process, which is started again if it dies."""

    def __init__(self, text: str, settings: Settings) -> None:
        known = {**SERVER_OPTIONS, "code": Option(_decode, "what `autoconfigure` put there")}
        self._simulator, options = split_options(text, known)
        code = options.pop("code", b"")
        self._creator = code if isinstance(code, bytes) else b""
        self._folder = os.getcwd()
        self._log = settings.simulator_log
        super().__init__(settings, options, servers=1)

    @contextlib.contextmanager
    def _server(self) -> Iterator[tuple[str, subprocess.Popen]]:
        process = self._start()
        assert process.stdin and process.stdout and process.stderr
        self._guard(process.stdin)
        last_lines: deque[str] = deque(maxlen=40)
        follower = threading.Thread(target=self._follow, args=(process.stderr, last_lines), daemon=True)
        follower.start()
        try:
            with contextlib.suppress(BrokenPipeError):
                process.stdin.write(self._creator)
                process.stdin.flush()
            lines = (line.decode(errors="replace") for line in process.stdout)
            ready = next((line for line in lines if line.startswith(READY_LINE)), None)
            if ready is None:
                follower.join(5)
                raise NoServerError(f"the local server exited with status {process.wait()}:\n" + "\n".join(last_lines))
            yield ready[len(READY_LINE) :].strip(), process
        finally:
            process.stderr = None  # Or `communicate` would read it too.
            try:
                process.communicate(timeout=_STOP_S)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
            follower.join(1)

    def _start(self) -> subprocess.Popen:
        # Settings meant for `remote-sim serve` must not reach this server by accident.
        variables = {name: value for name, value in os.environ.items() if not name.startswith("REMOTE_SIM_")}
        variables.update(self._environment)
        # Whatever the owner can import, the simulator can be.
        variables["PYTHONPATH"] = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        if self._creator:
            owner = {**json.loads(variables[OWNER_VARIABLE]), "creator_bytes": len(self._creator)}
            variables[OWNER_VARIABLE] = json.dumps(owner)
        return subprocess.Popen(
            [sys.executable, "-m", "sim_cli", "serve", "--port=0", "--", self._simulator],
            cwd=self._folder,
            env=variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is the owner's to handle.
        )

    def _follow(self, output: IO[bytes], last_lines: deque[str]) -> None:
        with output:
            for line in output:
                last_lines.append(line.decode(errors="replace").rstrip())
                write_output(last_lines[-1], self._log)

    def _has_ended(self, handle: subprocess.Popen) -> bool:
        return handle.poll() is not None
