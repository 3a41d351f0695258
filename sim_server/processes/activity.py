"""Tells a slow call from a hung one, by whether its processes use CPU or move bytes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict

import psutil

from sim_server import platform
from sim_server.status_page import StatusPage

# Above the stirrings of a timer or a licence heartbeat.
_ACTIVE_CPU_SHARE = 0.01
_LONG_CALL_S = 1.0
# A worker's control socket and data connection.
_WORKERS_SOCKETS = 2


class Activity:
    """That of one worker, and of every process that descends from `root_pid`."""

    def __init__(self, page: StatusPage, pid: int, root_pid: int) -> None:
        self._page = page
        self._pid = pid
        self._root_pid = root_pid
        self._call_began = 0.0
        self._sampled_at = 0.0
        self._active_at = 0.0
        self._cpu_s = 0.0
        self._moved = 0
        self.why_killed = ""

    def idle_seconds(self, call_began: float) -> float:
        """For how long that call is known to have done nothing."""
        return self._sampled_at - self._active_at if call_began == self._call_began else 0.0

    def sample(self, now: float) -> None:
        """Looks at a call that has run for a while. Samples thin out as it goes on."""
        _, began = self._page.running_call() or (0, now)
        is_new_call = began != self._call_began
        is_due = is_new_call or now - self._sampled_at >= min((now - began) / 10, 10)
        if now - began < _LONG_CALL_S or not is_due:
            return
        cpu_s, moved = self._usage()
        has_computed = abs(cpu_s - self._cpu_s) > _ACTIVE_CPU_SHARE * (now - self._sampled_at)
        if is_new_call or has_computed or moved != self._moved:
            self._active_at = now
        self._sampled_at = now
        self._call_began = began
        self._cpu_s = cpu_s
        self._moved = moved

    def _usage(self) -> tuple[float, int]:
        cpu_s = 0.0
        moved = 0
        for pid in _families.family_of(self._root_pid):
            with contextlib.suppress(psutil.Error, OSError, AttributeError):  # macOS counts no bytes.
                process = psutil.Process(pid)
                cpu_s += sum(process.cpu_times()[:4])
                moved += sum(process.io_counters()[2:])
                moved += platform.socket_wakeups(pid, _WORKERS_SOCKETS if pid in (self._pid, self._root_pid) else 0)
        return cpu_s, moved

    def memory_bytes(self) -> int:
        """What the whole family holds."""
        total = 0
        for pid in _families.family_of(self._root_pid):
            with contextlib.suppress(psutil.Error):
                total += psutil.Process(pid).memory_info().rss
        return total

    def kill(self, why: str) -> None:
        """Ends the worker at once. `why` takes the place of its exit status in errors."""
        self.why_killed = why
        platform.signal_group(self._pid, kill=True)


class _Families:
    """Who is whose child. That takes a scan of all processes, which may use 1% of a core."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        self._scanning = threading.Lock()
        self._fresh_until = 0.0

    def family_of(self, root: int) -> list[int]:
        with self._scanning:
            if time.monotonic() >= self._fresh_until:
                self._scan()
            family = [root]
            for member in family:
                family.extend(child for child in self._children.get(member, ()) if child not in family)
            return family

    def _scan(self) -> None:
        began = time.thread_time()
        self._children = defaultdict(list)
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error):
                self._children[psutil.Process(pid).ppid()].append(pid)
        self._fresh_until = time.monotonic() + 100 * (time.thread_time() - began)


_families = _Families()
