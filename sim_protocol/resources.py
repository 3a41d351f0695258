"""The CPUs and memory that this process is really granted. A container sees its node's."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Iterator

import psutil


def granted_cpus(root: Path = Path("/")) -> float:
    limits = [float(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)]
    for folder in _cgroup_folders(root, "cpu"):
        quota, period = (
            _words(folder / "cpu.max")
            or [*_words(folder / "cpu.cfs_quota_us"), *_words(folder / "cpu.cfs_period_us")]
            or ("max", "")
        )
        if quota.isdigit():
            limits.append(int(quota) / int(period))
    return min(limits)


def free_memory_bytes(root: Path = Path("/")) -> int:
    limits = [psutil.virtual_memory().available]
    for folder in _cgroup_folders(root, "memory"):
        words = _words(folder / "memory.max") or _words(folder / "memory.limit_in_bytes")
        if words and words[0].isdigit():
            limits.append(int(words[0]) - psutil.Process().memory_info().rss)
    return max(min(limits), 0)


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, under cgroup v1 or v2: any of them may set a limit."""
    for line in _words(root / "proc/self/cgroup"):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if not controllers or controller in controllers.split(","):
            mount, own = root / "sys/fs/cgroup" / (controller if controllers else ""), Path(group.lstrip("/"))
            yield from (mount / part for part in (own, *own.parents))


def _words(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text().split()
    return []


def shared_fate_limits(root: Path = Path("/")) -> list[tuple[Path, int]]:
    """The cgroups around this process in which running out of memory kills every process, with their limits."""
    limits = []
    for folder in _cgroup_folders(root, "memory"):
        limit = _words(folder / "memory.max")
        if _words(folder / "memory.oom.group") == ["1"] and limit and limit[0].isdigit():
            limits.append((folder, int(limit[0])))
    return limits


def held_memory_bytes(cgroup: Path) -> int:
    """What a cgroup uses and the kernel cannot take back, as it can cached files."""
    words = _words(cgroup / "memory.stat")
    counts = dict(zip(words[::2], words[1::2]))
    return sum(int(counts.get(kind, 0)) for kind in ("anon", "shmem", "pagetables", "kernel_stack", "sock"))
