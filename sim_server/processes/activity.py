"""Tells a slow call from a hung one, by whether its processes use CPU or move bytes."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import defaultdict

import psutil

# Above the stirrings of a timer or a licence heartbeat.
_ACTIVE_CPU_SHARE = 0.01


class Activity:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._call_began = self._sampled_at = self._active_at = 0.0
        self._cpu_s, self._bytes = 0.0, 0

    def idle_seconds(self, call_began: float, now: float) -> float:
        is_new_call = call_began != self._call_began
        # Samples thin out as a call goes on.
        if is_new_call or now - self._sampled_at >= min((now - call_began) / 10, 10):
            cpu_s, moved = _usage(self._pid)
            busy = abs(cpu_s - self._cpu_s) > _ACTIVE_CPU_SHARE * (now - self._sampled_at) or moved != self._bytes
            if is_new_call or busy:
                self._active_at = now
            self._call_began, self._sampled_at, self._cpu_s, self._bytes = call_began, now, cpu_s, moved
        return self._sampled_at - self._active_at


def _usage(pid: int) -> tuple[float, int]:
    children, family = _families.children_by_parent(), [pid]
    cpu_s, moved = 0.0, 0
    for member in family:
        family.extend(child for child in children.get(member, ()) if child not in family)
        with contextlib.suppress(psutil.Error, AttributeError):  # macOS counts no bytes.
            process = psutil.Process(member)
            cpu_s += sum(process.cpu_times()[:4])
            moved += sum(process.io_counters()[2:])
    return cpu_s, moved


class _Families:
    """Who is whose child. That takes a scan of all processes, which may use 1% of a core."""

    def __init__(self) -> None:
        self._children: dict[int, list[int]] = {}
        self._scanning, self._fresh_until = threading.Lock(), 0.0

    def children_by_parent(self) -> dict[int, list[int]]:
        with self._scanning:
            if time.monotonic() >= self._fresh_until:
                began, self._children = time.thread_time(), defaultdict(list)
                for pid in psutil.pids():
                    with contextlib.suppress(psutil.Error):
                        self._children[psutil.Process(pid).ppid()].append(pid)
                self._fresh_until = time.monotonic() + 100 * (time.thread_time() - began)
            return self._children


_families = _Families()
