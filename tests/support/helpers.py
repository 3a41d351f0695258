import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time

import grpc
import numpy as np
import psutil
import pytest

from sim_protocol.transport.addresses import READY_LINE
from sim_protocol.transport.auth import find_token
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.v1.simulator_pb2_grpc import SimulatorStub
from tests import ROOT

CLI = [sys.executable, "-m", "sim_cli"]


class Server:
    def __init__(self, *arguments, port=0, env=None, command=None, cwd=ROOT):
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            command or [*CLI, "serve", *map(str, arguments), f"--port={port}"],
            stdout=subprocess.PIPE,
            stderr=self._log,
            text=True,
            cwd=cwd,
            env={**os.environ, **(env or {})},
        )
        line = self.process.stdout.readline()
        assert line.startswith(READY_LINE), self.log()
        self.address = line.split()[-1]
        self.port = int(self.address.rpartition(":")[2])

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def status(self):
        with channel(self.address) as opened:
            metadata = [("authorization", f"Bearer {find_token(self.address)}")]
            return SimulatorStub(opened).GetStatus(pb.StatusRequest(), timeout=10, metadata=metadata)

    def family(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self._log.close()


class Interrupter:
    """Raises what Ctrl-C does, once on each line of those modules."""

    def __init__(self, *modules):
        self._files, self.lines = {module.__file__ for module in modules}, []

    def _trace(self, frame, event, _):
        line = frame.f_code.co_filename, frame.f_lineno
        if event == "line" and line not in self.lines:
            self.lines.append(line)
            raise KeyboardInterrupt
        return self._trace if line[0] in self._files else None

    def cuts_short(self, call):
        """False once the call reaches no new line."""
        sys.settrace(self._trace)
        try:
            call()
        except KeyboardInterrupt:
            return True
        finally:
            sys.settrace(None)
        return False


def channel(address, *options):
    return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0), *options])


def cli(*arguments, timeout=200, **options):
    command = [*CLI, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=timeout, **options)


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return outcome


def is_gone(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    return True


def free_port():
    """Below the range that the system hands out, so that no other test is given it meanwhile."""
    while True:
        port = 20_000 + secrets.randbelow(12_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def require(is_there, what):
    """Skips, except in CI, which must run everything."""
    if not is_there:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def require_programs(*names):
    for name in names:
        require(shutil.which(name), f"`{name}` on the PATH")


def assert_identical(got, expected, path="value"):
    """Equal in value, type, dtype, shape and key order."""
    assert type(got) is type(expected), f"{path}: {type(got)} is not {type(expected)}"
    if isinstance(expected, dict):
        assert list(got) == list(expected), path
        for key in expected:
            assert_identical(got[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, (list, tuple)) or getattr(expected, "dtype", None) == np.dtype(object):
        assert len(got) == len(expected), path
        for index, pair in enumerate(zip(got, expected)):
            assert_identical(*pair, f"{path}[{index}]")
    elif isinstance(expected, (np.ndarray, np.generic, float)):
        got, expected = np.asarray(got), np.asarray(expected)
        assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), path
    else:
        assert got == expected, path
