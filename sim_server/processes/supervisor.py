"""Sees one worker through to its end, and leaves nothing of it behind.

A supervisor follows the worker's output, stops it when the server says so or is gone, ends whatever
it left running, and removes its folder. On Linux it is the worker's parent process, and adopts its
orphans, so it works even after `kill -9` of the server. Elsewhere it is a thread of the server.

It has one socket to the server. It sends two lines of JSON there, `Started` and then `Ended`. The
server sends a byte for a hung worker, or hangs up to let it close in peace.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import threading
import time
from typing import Callable, NamedTuple

import psutil

from sim_server import platform
from sim_server.processes.output import Output
from sim_server.processes.scratch import Scratch
from sim_server.status_page import StatusPage

# A running call may take this long to finish, and then `close()` as long again.
CLOSE_S = 10.0
# From SIGTERM to SIGKILL.
TERMINATE_S = 3.0
LONGEST_END_S = 2 * CLOSE_S + TERMINATE_S + 3
_UNWIND_S = 1.0
_LEFTOVERS_S = 1.0


class Started(NamedTuple):
    """The first report."""

    number: int  # its REMOTE_SIM_INSTANCE
    pid: int
    root_pid: int  # the process from which everything that it starts descends


class Ended(NamedTuple):
    """The last report."""

    status: int | None  # negative for a signal
    last_output: str


class Supervisor:
    """Takes what a worker needs before it starts: a number and a folder."""

    def __init__(self, server: socket.socket, page: StatusPage) -> None:
        self._server = server
        self._page = page
        self._exited = threading.Event()
        self.scratch = Scratch()
        self.number, self._return_number = platform.claim_number()

    def forget(self) -> None:
        """In a forked worker, closes what belongs to the supervisor."""
        self._server.close()
        self._return_number()
        self.scratch.unlock()

    def supervise(self, started: Started, output_pipe: int, wait: Callable[[], int]) -> None:
        """Returns once the worker and all that it started are gone. `wait` gives the worker's exit status."""
        self._report(started)
        output = Output(output_pipe, f"instance {self.number}")
        follower = threading.Thread(target=output.follow, daemon=True)
        follower.start()
        threading.Thread(target=self._stop_when_told, args=(started.pid,), daemon=True).start()
        status = wait()
        self._exited.set()
        if started.root_pid != started.pid:
            _end_adopted()
        platform.signal_group(started.pid, kill=True)
        follower.join(1)
        self.scratch.remove()
        self._return_number()
        self._report(Ended(status, output.tail))

    def _report(self, report: Started | Ended) -> None:
        with contextlib.suppress(OSError):
            self._server.sendall(json.dumps(report).encode() + b"\n")

    def _stop_when_told(self, pid: int) -> None:
        is_hung = False
        with contextlib.suppress(OSError):
            is_hung = bool(self._server.recv(1))
        if not is_hung and self._exits_within(CLOSE_S):
            return
        # The worker alone at first, which unwinds its call, so that `close()` still has its solver.
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGTERM)
        if self._exits_within(_UNWIND_S):
            return
        platform.signal_group(pid, kill=False)
        if not self._exits_within(TERMINATE_S - _UNWIND_S):
            platform.signal_group(pid, kill=True)

    def _exits_within(self, seconds: float) -> bool:
        """A worker that has begun to close its simulators by then gets its full time for that."""
        return self._exited.wait(seconds) or self._exited.wait(self._page.exit_began + CLOSE_S - time.monotonic())


def wait_and_reap(pid: int) -> int:
    """Waits for one child, and meanwhile reaps the adopted ones, so that they do not seem to live on."""
    while True:
        ended, status = os.waitpid(-1, 0)
        if ended == pid:
            return -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)


def _end_adopted() -> None:
    """Asks every descendant to end, and then kills those that are left."""
    kill_at = time.monotonic() + _LEFTOVERS_S
    asked: set[psutil.Process] = set()
    while _has_children() and time.monotonic() < kill_at + _LEFTOVERS_S:
        for process in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > kill_at:
                    process.kill()
                elif process not in asked:
                    asked.add(process)
                    process.terminate()
        time.sleep(0.05)


def _has_children() -> bool:
    try:
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass
    except ChildProcessError:
        return False
    return True
