"""One worker process as the server sees it, from its start to the end of its process group."""

from __future__ import annotations

import contextlib
import getpass
import itertools
import mmap
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
import time
from multiprocessing import connection, reduction
from typing import Any, Callable

from filelock import FileLock, Timeout

from sim_server.channel import SHARED_BYTES, ServerEnd
from sim_server.janitor import Janitor, signal_group
from sim_server.options import Hosting
from sim_server.processes.activity import Activity
from sim_server.processes.monitor import WorkerMonitor
from sim_server.processes.output import Output
from sim_server.worker import main as worker

CLOSE_S = 10.0
TERMINATE_S = 3.0
_BUSY_S = 0.5


class Launcher:
    """Forks workers from a process that has NumPy and Gymnasium loaded, and no gRPC threads.

    The simulator's module is not preloaded: importing one often starts threads or takes a licence.
    """

    def __init__(self, hosting: Hosting) -> None:
        self.hosting, self.janitor, self.patrol = hosting, Janitor(), WorkerMonitor()
        self.context: Any = multiprocessing.get_context("forkserver" if sys.platform == "linux" else "spawn")
        self.context.set_forkserver_preload([worker.__name__])
        # multiprocessing polls every child on each start, which is not safe across threads.
        self.lock = threading.Lock()
        self._numbers: dict[int, FileLock] = {}
        self._returned: list[int] = []
        self._untried = itertools.count()
        user = os.getuid() if sys.platform != "win32" else getpass.getuser()
        self._number_folder = os.path.join(tempfile.gettempdir(), f"remote-sim.numbers.{user}")

    def take_number(self) -> int:
        """A low number that no worker on this machine has, since it may pick a port."""
        os.makedirs(self._number_folder, 0o700, exist_ok=True)
        if not self._numbers:
            self._returned, self._untried = [], itertools.count()
        # Numbers that other servers held are not tried again, or starting n workers would take n² tries.
        while True:
            number = self._returned.pop() if self._returned else next(self._untried)
            lock = FileLock(os.path.join(self._number_folder, str(number)), thread_local=False)
            with contextlib.suppress(Timeout):
                lock.acquire(blocking=False)
                self._numbers[number] = lock
                return number

    def return_number(self, number: int) -> None:
        with self.lock:
            self._numbers.pop(number).release()
            self._returned.append(number)


class WorkerProcess:
    """Its own thread does everything that may block, then calls `on_ended` with the reason."""

    def __init__(self, launcher: Launcher, on_ended: Callable[[WorkerProcess, str], None]) -> None:
        self._launcher, self._on_ended = launcher, on_ended
        self.name = "instance ?"
        self.busy_since: float | None = None
        self.idle_seconds = 0.0
        self._ending = threading.Event()
        self._was_busy = False
        with contextlib.ExitStack() as on_error:  # Any of these may run out of descriptors or threads.
            ours, self._their_socket = map(on_error.enter_context, socket.socketpair())
            self._shared_fd = os.memfd_create("replies") if hasattr(os, "memfd_create") else None
            shared = None
            if self._shared_fd is not None:
                on_error.callback(os.close, self._shared_fd)
                os.ftruncate(self._shared_fd, SHARED_BYTES)
                shared = on_error.enter_context(mmap.mmap(self._shared_fd, SHARED_BYTES))
            self.channel = ServerEnd(ours, shared)
            threading.Thread(target=self._live, daemon=True).start()
            on_error.pop_all()

    @property
    def is_ending(self) -> bool:
        return self._ending.is_set()

    def end(self, *, is_busy: bool) -> None:
        """Lets the worker close its simulators. A busy one gets only a moment before SIGTERM."""
        self._was_busy = is_busy
        with contextlib.suppress(OSError):
            self.channel.socket.shutdown(socket.SHUT_WR)
        self._ending.set()

    def _live(self) -> None:
        with contextlib.ExitStack() as cleanup:
            try:
                reason = self._run(cleanup)
            except Exception as error:
                reason = f"could not be run: {error!r}"
        self._on_ended(self, reason)

    def _run(self, cleanup: contextlib.ExitStack) -> str:
        launcher = self._launcher
        with launcher.lock, self._their_socket, contextlib.ExitStack() as after_start:
            shared = None
            if self._shared_fd is not None:
                after_start.callback(os.close, self._shared_fd)
                shared = _Inherited(self._shared_fd)
            number = launcher.take_number()
            cleanup.callback(launcher.return_number, number)
            folder = tempfile.mkdtemp(prefix=f"{number}-", dir=launcher.janitor.root)
            cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
            self.name = f"instance {number}"
            process = launcher.context.Process(
                target=worker.main, args=(launcher.hosting, self._their_socket, shared, folder, number)
            )
            process.start()
        launcher.janitor.tell("+", process.pid, folder)
        output, activity = Output(os.path.join(folder, worker.OUTPUT_FILE), self.name), Activity(process.pid)

        def has_exited(timeout: float) -> bool:
            return bool(connection.wait([process.sentinel], timeout))

        def look() -> None:
            output.follow()
            since, now = self.channel.lane_step_began or self.busy_since, time.monotonic()
            self.idle_seconds = activity.idle_seconds(since, now) if since and now - since > 1 else 0.0
            if has_exited(0):  # Its children may hold its socket open.
                self._ending.set()

        with launcher.patrol.calling(look):
            self._ending.wait()
        if not has_exited(_BUSY_S) and (
            self._was_busy or self.channel.lane_step_began or not has_exited(CLOSE_S - _BUSY_S)
        ):
            signal_group(process.pid, kill=False)
            if not has_exited(TERMINATE_S):
                process.kill()
                has_exited(CLOSE_S)
        signal_group(process.pid, kill=True)
        launcher.janitor.tell("-", process.pid, folder)
        output.follow()
        with launcher.lock:
            status = process.exitcode
        last_words = f". Its last output:\n{output.tail.rstrip()}" if output.tail.strip() else ""
        return _describe_exit(status) + last_words


class _Inherited:
    """Pickles as a descriptor that the starting process inherits."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def __reduce__(self) -> tuple[Any, ...]:
        return (_same, (reduction.DupFd(self._descriptor),))


def _same(value: Any) -> Any:
    return value


def _describe_exit(status: int | None) -> str:
    if status is None or status >= 0:
        return f"exited with status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return f"was killed by {name}" + (", perhaps for lack of memory" if name == "SIGKILL" else "")
