"""Starts workers, each under a supervisor."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
from typing import IO

from sim_protocol.resources import granted_cpus
from sim_server import platform
from sim_server.options import Hosting, WorkerOptions
from sim_server.processes.monitor import WorkerMonitor
from sim_server.processes.supervisor import Started, Supervisor
from sim_server.status_page import StatusPage

_FAILURES_UNTIL_BROKEN = 3
# Each worker takes four descriptors, and the usual limit is 1,024.
_WANTED_OPEN_FILES = 1 << 17


class Launcher:
    """Owns the fork server, and starts it again if it has died."""

    def __init__(self, hosting: Hosting) -> None:
        self.hosting = hosting
        self.monitor = WorkerMonitor()
        self.failures_in_a_row = 0
        self._cpus = granted_cpus()
        self._open_files = platform.open_files_limit()
        platform.set_open_files_limit(max(self._open_files, _WANTED_OPEN_FILES))
        self._lock = threading.Lock()
        self._fork_server: _ForkServer | None = _ForkServer() if platform.CAN_FORK else None

    @property
    def is_broken(self) -> bool:
        """Whether it has stopped being able to start any process."""
        return self.failures_in_a_row >= _FAILURES_UNTIL_BROKEN

    def options(self, instances: int) -> WorkerOptions:
        """For a worker that will share the CPUs with so many instances in all."""
        workers = -(-min(instances, self.hosting.capacity) // self.hosting.per_process)
        return WorkerOptions(self.hosting, max(int(self._cpus / max(workers, 1)), 1), self._open_files)

    def launch(self, control: socket.socket, page_file: IO[bytes]) -> socket.socket:
        """Starts a worker with that control socket and status page. Returns the socket to its supervisor."""
        ours, theirs = socket.socketpair()
        with contextlib.ExitStack() as on_error, theirs:
            on_error.enter_context(ours)
            if self._fork_server:
                self._fork(self._fork_server, [control.fileno(), theirs.fileno(), page_file.fileno()])
            else:
                _spawn(control, theirs.dup(), page_file)
            on_error.pop_all()
        return ours

    def _fork(self, fork_server: _ForkServer, descriptors: list[int]) -> None:
        with self._lock:
            try:
                fork_server.ask(descriptors)
            except OSError:
                fork_server.restart()
                fork_server.ask(descriptors)

    def close(self) -> None:
        if self._fork_server:
            self._fork_server.close()


class _ForkServer:
    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._requests.settimeout(60)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "sim_server.processes.fork_server", str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def ask(self, descriptors: list[int]) -> None:
        platform.send_descriptors(self._requests, b"!", descriptors)

    def restart(self) -> None:
        self.close()
        self._start()

    def close(self) -> None:
        self._requests.close()
        self._process.kill()
        self._process.wait()


def _spawn(control: socket.socket, server: socket.socket, page_file: IO[bytes]) -> None:
    """Starts a worker as a new Python, with a thread as its supervisor."""
    supervisor = Supervisor(server, StatusPage(page_file.fileno()))
    output, printing_end = os.pipe()
    arguments = [page_file.name, supervisor.scratch.path, str(supervisor.number)]
    with open(printing_end, "wb") as printed:
        process = subprocess.Popen(
            [sys.executable, "-m", "sim_server.worker.main", *arguments],
            stdin=subprocess.PIPE,
            stdout=printed,
            stderr=printed,
            pass_fds=[control.fileno()] if platform.PASSES_DESCRIPTORS else [],
        )
    assert process.stdin
    with process.stdin:
        process.stdin.write(platform.share_socket(control, process.pid))

    def supervise() -> None:
        with server:
            supervisor.supervise(Started(supervisor.number, process.pid, process.pid), output, process.wait)

    threading.Thread(target=supervise, daemon=True).start()
