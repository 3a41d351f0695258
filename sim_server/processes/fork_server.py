"""The program that forks workers on Linux. It has NumPy and Gymnasium loaded, and no threads.

The simulator's module is not loaded here, since importing one often starts threads or takes a
licence. Each request is three descriptors. It forks a supervisor, which forks the worker. Neither
needs this process afterwards, so its death harms nobody.
"""

from __future__ import annotations

import gc
import logging
import os
import signal
import socket
import sys
import traceback
from typing import Callable

from sim_server import platform
from sim_server.options import LOG_FORMAT, LOG_TIME_FORMAT, THREAD_VARIABLES
from sim_server.processes.supervisor import Started, Supervisor, wait_and_reap
from sim_server.status_page import StatusPage


def _main() -> None:
    run_worker = _load_worker()
    gc.freeze()  # A collection would write to every inherited object, and so copy its page.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The system then reaps supervisors.
    with platform.open_shared_socket(sys.argv[1].encode()) as requests:
        while True:
            data, descriptors = platform.receive_descriptors(requests, 1)
            if not data:
                return
            if _fork() == 0:
                break
            for descriptor in descriptors:
                os.close(descriptor)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    # Only a worker comes back from this. It ends as any program does, by leaving this function.
    run_worker(*_fork_worker(*descriptors))


def _load_worker() -> Callable[[socket.socket, StatusPage, str, int], None]:
    """Loads NumPy with one thread. Each worker then sets its own count."""
    original = dict(os.environ)
    os.environ.update(dict.fromkeys(THREAD_VARIABLES, "1"))
    from sim_server.worker.main import run_worker

    for name in THREAD_VARIABLES:
        del os.environ[name]
    os.environ.update(original)
    return run_worker


def _fork() -> int:
    try:
        return os.fork()
    except OSError:  # The server sees its request go unanswered.
        traceback.print_exc()
        return -1


def _fork_worker(control: int, server: int, page_file: int) -> tuple[socket.socket, StatusPage, str, int]:
    platform.adopt_orphans()
    page = StatusPage(page_file)
    os.close(page_file)
    supervisor = Supervisor(socket.socket(fileno=server), page)
    output, printing_end = os.pipe()
    pid = os.fork()
    if pid == 0:
        platform.end_with_parent()
        supervisor.forget()
        os.dup2(printing_end, 1)
        os.dup2(printing_end, 2)
        os.close(printing_end)
        os.close(output)
        return socket.socket(fileno=control), page, supervisor.scratch.path, supervisor.number
    os.close(printing_end)
    os.close(control)
    # A SIGTERM to every process, as a service manager sends, must not cut the cleaning up short.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    logging.basicConfig(level=logging.INFO, format=LOG_FORMAT, datefmt=LOG_TIME_FORMAT)
    supervisor.supervise(Started(supervisor.number, pid, os.getpid()), output, lambda: wait_and_reap(pid))
    os._exit(0)


if __name__ == "__main__":
    _main()
