"""One worker process as the server sees it."""

from __future__ import annotations

import contextlib
import json
import pickle
import signal
import socket
import threading
from typing import IO, Callable

from sim_server import platform
from sim_server.control import ControlSocket, Kind
from sim_server.processes.activity import Activity
from sim_server.processes.launcher import Launcher
from sim_server.processes.supervisor import Ended, Started
from sim_server.status_page import StatusPage

_LAUNCH_ATTEMPTS = 2


class WorkerProcess:
    """Its own thread does everything that may block, then calls `on_exit` with how it ended."""

    def __init__(self, launcher: Launcher, instances: int, on_exit: Callable[[WorkerProcess, str], None]) -> None:
        """`instances` is how many the server expects to run in all."""
        self._launcher = launcher
        self._on_exit = on_exit
        self.name = "instance ?"
        self.pid = 0
        self.activity: Activity | None = None
        self.is_ending = False
        self._is_hung = False
        self._supervisor: socket.socket | None = None
        self._lock = threading.Lock()  # guards the three fields above
        with contextlib.ExitStack() as on_error:  # Any of these may run out of descriptors or threads.
            ours, theirs = map(on_error.enter_context, socket.socketpair())
            page_file = on_error.enter_context(platform.new_shared_file())
            self.page = StatusPage.create(page_file.fileno(), launcher.hosting.per_process)
            self.control = ControlSocket(ours)
            self.control.tell(Kind.OPTIONS, pickle.dumps(launcher.options(instances)))
            threading.Thread(target=self._live, args=(theirs, page_file), daemon=True).start()
            on_error.pop_all()

    def end(self, *, is_hung: bool = False) -> None:
        """Has the worker close its simulators and exit. A hung one is interrupted for that."""
        with contextlib.suppress(OSError):
            self.control.socket.shutdown(socket.SHUT_WR)
        with self._lock:
            if not self.is_ending:
                self.is_ending = True
                self._is_hung = is_hung
                self._tell_supervisor()

    def _tell_supervisor(self) -> None:
        if self._supervisor and self.is_ending:
            with contextlib.suppress(OSError):
                self._supervisor.sendall(b"!" if self._is_hung else b"")
                self._supervisor.shutdown(socket.SHUT_WR)

    def _live(self, control: socket.socket, page_file: IO[bytes]) -> None:
        with control, page_file:
            try:
                ending = self._run(control, page_file)
            except Exception as error:
                self._launcher.failures_in_a_row += 1
                ending = f"could not be run: {error}"
        self._on_exit(self, ending)

    def _run(self, control: socket.socket, page_file: IO[bytes]) -> str:
        for _ in range(_LAUNCH_ATTEMPTS):  # The fork server may die with a request unread.
            with self._launcher.launch(control, page_file) as supervisor, supervisor.makefile("rb") as reports:
                if first := _next_line(reports):
                    control.close()
                    if platform.CAN_FORK:
                        page_file.close()
                    return self._follow(Started(*json.loads(first)), supervisor, reports)
        raise OSError("no process could be started; the server's log says why")

    def _follow(self, started: Started, supervisor: socket.socket, reports: IO[bytes]) -> str:
        self._launcher.failures_in_a_row = 0
        self.name = f"instance {started.number}"
        self.pid = started.pid
        self.activity = Activity(self.page, started.pid, started.root_pid)
        with self._lock:
            self._supervisor = supervisor
            self._tell_supervisor()
        with self._launcher.monitor.watching(self.activity):
            last = _next_line(reports)
        with self._lock:
            self._supervisor = None
            self.is_ending = True
        if not last:
            platform.signal_group(started.pid, kill=True)
            return "was lost, as its supervisor was killed"
        ended = Ended(*json.loads(last))
        last_words = f". Its last output:\n{ended.last_output}" if ended.last_output else ""
        return (self.activity.why_killed or _describe_exit(ended.status)) + last_words


def _next_line(reports: IO[bytes]) -> bytes:
    with contextlib.suppress(ConnectionError):
        return reports.readline()
    return b""


def _describe_exit(status: int | None) -> str:
    if status is None or status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    hints = {"SIGKILL": ", perhaps for lack of memory", "SIGBUS": ", perhaps for lack of shared memory (`shm_size`)"}
    return f"was killed by {name}{hints.get(name, '')}"
