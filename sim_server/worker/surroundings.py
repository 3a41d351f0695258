"""Makes a worker look, to its simulator, like `python simulator.py`, but for a folder and a number of its own."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import tempfile
import threading
import time

import numpy as np
import psutil
from threadpoolctl import ThreadpoolController

from sim_protocol.transport.grpc_options import keep_large_buffers
from sim_server import platform
from sim_server.options import THREAD_VARIABLES, WorkerOptions
from sim_server.status_page import StatusPage

_IDLE_THREADS_S = 0.4
# The maths libraries that were loaded before the simulator had its say.
_PRELOADED = ThreadpoolController()


def prepare(options: WorkerOptions, page: StatusPage, folder: str, number: int) -> None:
    """Sets up this process, before any of the simulator's code runs."""
    platform.leave_terminal()
    platform.yield_to_others()
    platform.set_open_files_limit(options.open_files)
    _unwind_on_sigterm(page)
    sys.argv[:] = [options.hosting.simulator.rpartition(":")[0] or options.hosting.simulator]
    os.environ.update(dict.fromkeys(("TMPDIR", "TEMP", "TMP"), folder))
    tempfile.tempdir = None
    os.environ["REMOTE_SIM_INSTANCE"] = str(number)
    # Only the most general one, or it would overrule what the simulator sets.
    os.environ.setdefault(THREAD_VARIABLES[0], str(options.threads))
    apply_thread_count()
    # By lines, so that a crash loses none.
    sys.stdout = sys.__stdout__ = open(1, "w", 1, "utf-8", "backslashreplace", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    sys.stderr = sys.__stderr__ = open(2, "w", 1, "utf-8", "backslashreplace", closefd=False)  # type: ignore[misc]  # noqa: SIM115
    faulthandler.enable()
    np.random.seed()  # Forked workers would otherwise all draw the same numbers.
    keep_large_buffers()


def apply_thread_count() -> None:
    """Gives the libraries that are already loaded the thread count that they would now read from the environment."""
    for library in _PRELOADED.lib_controllers:
        asked = os.environ.get(f"{library.internal_api.upper()}_NUM_THREADS") or os.environ.get(THREAD_VARIABLES[0], "")
        with contextlib.suppress(ValueError):
            count = int(asked.partition(",")[0])
            if 0 < count != library.num_threads:
                library.set_num_threads(count)


def _unwind_on_sigterm(page: StatusPage) -> None:
    """A running step is left by an exception, so that `close()` can still hand a licence back."""

    def unwind(*_: object) -> None:
        if not page.exit_began:
            sys.exit(128 + signal.SIGTERM)

    def restore() -> None:
        if signal.getsignal(signal.SIGTERM) is unwind:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)

    signal.signal(signal.SIGTERM, unwind)
    platform.after_fork_in_child(restore)


def skip_idle_threads_at_exit() -> None:
    """Python waits for every thread that is no daemon before it runs `atexit`. This ends that wait once they idle."""
    main = threading.main_thread()
    if all(thread.daemon or thread is main for thread in threading.enumerate()):
        return
    is_past_threads = threading.Event()
    atexit.register(is_past_threads.set)  # The last to be registered runs first.

    def stop_waiting(*_: object) -> None:
        if not is_past_threads.is_set():
            sys.unraisablehook = lambda _: None  # Python would print this exception, and then go on with its exit.
            raise SystemExit

    def interrupt_once_idle() -> None:
        while True:
            cpu_s = time.process_time()
            writes = count_writes()
            if is_past_threads.wait(_IDLE_THREADS_S):
                return
            if time.process_time() - cpu_s < 0.02 * _IDLE_THREADS_S and count_writes() == writes and main.ident:
                platform.interrupt_main_thread(main.ident)

    signal.signal(signal.SIGTERM, stop_waiting)
    threading.Thread(target=interrupt_once_idle, daemon=True).start()


def count_writes() -> int:
    """How often this process, and its children that have ended, wrote to a file or pipe."""
    with contextlib.suppress(psutil.Error, AttributeError):  # macOS does not count them.
        return psutil.Process().io_counters().write_count
    return 0
