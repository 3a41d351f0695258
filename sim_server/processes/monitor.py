"""One thread that looks at every worker in turn. A thread for each would cost far more in wake-ups."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from pathlib import Path
from typing import Iterator

from sim_protocol.resources import held_memory_bytes, shared_fate_limits
from sim_server.processes.activity import Activity

_ROUND_S = 0.5
_MEMORY_ROUND_S = 0.05
_FULL_SHARE = 0.92


class WorkerMonitor:
    """Samples the activity of long calls, and stops a worker whose leak would get the whole pod killed."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._watched: set[Activity] = set()
        self._limits = shared_fate_limits(root)
        threading.Thread(target=self._run, daemon=True).start()

    @contextlib.contextmanager
    def watching(self, activity: Activity) -> Iterator[None]:
        self._watched.add(activity)
        try:
            yield
        finally:
            self._watched.remove(activity)

    def _run(self) -> None:
        sampled_at = 0.0
        while True:
            time.sleep(_MEMORY_ROUND_S if self._limits else _ROUND_S)
            try:
                self._guard_memory()
                if time.monotonic() >= sampled_at + _ROUND_S:
                    sampled_at = time.monotonic()
                    for activity in self._watched.copy():
                        activity.sample(time.monotonic())
            except Exception:
                logging.getLogger(__name__).exception("the workers could not be looked at")

    def _guard_memory(self) -> None:
        for cgroup, limit in self._limits:
            held = held_memory_bytes(cgroup)
            workers = self._watched.copy() if held > _FULL_SHARE * limit else set()
            if not workers or any(worker.why_killed for worker in workers):  # That one's memory is about to be free.
                continue
            sizes = {worker: worker.memory_bytes() for worker in workers}
            largest = max(sizes, key=sizes.__getitem__)
            # Otherwise something else fills the container, such as a trainer, and no kill would help.
            if sum(sizes.values()) > held / 2:
                largest.kill(
                    f"was stopped at {sizes[largest] / 1e6:,.0f} MB, since its container was about to reach its limit "
                    f"of {limit / 1e6:,.0f} MB. If it leaks, see --recycle-after"
                )
