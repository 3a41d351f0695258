"""A small process that outlives the server, to end whatever its workers leave running.

It reads "+PID SCRATCH" as a worker starts and "-PID SCRATCH" as it ends. A worker's descendants
are known by the scratch folder in their environment, even if they left its process group. When
its input ends, the server is gone, perhaps by `kill -9`, and so everything goes.
"""

from __future__ import annotations

import contextlib
import os
import queue
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time

import psutil

SCRATCH_VARIABLE = "REMOTE_SIM_SCRATCH"


class Janitor:
    def __init__(self) -> None:
        self.root = tempfile.mkdtemp(prefix="remote-sim-")
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, self.root],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,
        )

    def tell(self, sign: str, pid: int, folder: str) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(os.fsencode(f"{sign}{pid} {os.path.join(folder, 'tmp')}\n"))

    def finish(self) -> None:
        self._process.communicate(timeout=10)


def signal_group(pid: int, *, kill: bool) -> None:
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            os.kill(pid, signal.SIGTERM)
        else:
            os.killpg(pid, signal.SIGKILL if kill else signal.SIGTERM)


def _kill_strays(scratches: set[str]) -> None:
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(SCRATCH_VARIABLE) in scratches:
                process.kill()


def _sweep_in_batches(ended: queue.SimpleQueue[str], unswept: set[str]) -> None:
    while True:
        batch = {ended.get()}
        time.sleep(0.5)  # One scan of all processes serves many workers.
        while not ended.empty():
            batch.add(ended.get())
        _kill_strays(batch)
        unswept -= batch


def _main(root: str) -> None:
    running: set[int] = set()
    unswept: set[str] = set()
    ended: queue.SimpleQueue[str] = queue.SimpleQueue()
    threading.Thread(target=_sweep_in_batches, args=(ended, unswept), daemon=True).start()
    for line in sys.stdin.buffer:
        pid, scratch = os.fsdecode(line[1:-1]).split(" ", 1)
        if line.startswith(b"+"):
            running.add(int(pid))
            unswept.add(scratch)
        else:
            running.discard(int(pid))
            ended.put(scratch)
    # Idle workers see the server go, and get a moment to close their simulators themselves.
    for kill in (False, True):
        deadline = time.monotonic() + 2
        while any(map(psutil.pid_exists, running)) and time.monotonic() < deadline:
            time.sleep(0.05)
        for worker in running:
            signal_group(worker, kill=kill)
    _kill_strays(set(unswept))
    shutil.rmtree(root, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1])
