"""A page of shared memory in which a worker shows its server what it is doing.

Steps need not pass through the server, so this is all that it knows of them. It reads the page to
tell slow calls from hung ones, to name the instance that crashed, to count steps, and to drain.
Times are those of `time.monotonic`, which the two processes share.
"""

from __future__ import annotations

import mmap
import os
import time

# Indices into `StatusPage.times`.
CALL_BEGAN = 0  # 0 while no call runs
_CALL_ENDED = 1
_EXIT_BEGAN = 2
_BUSY_S = 3
_RECENT = 4
_RECENT_STEPS = 64
# Indices into `StatusPage.counts`.
INSTANCE = 0  # whose call runs
_STEPS = 1
_IS_DRAINING = 2  # the one field that the server writes

_TIMES_BYTES = 8 * (_RECENT + _RECENT_STEPS)
_HEADER_BYTES = _TIMES_BYTES + 8 * 3


class StatusPage:
    """Either side's view of the page. The worker's step loop writes `times` and `counts` itself, to save a call."""

    def __init__(self, descriptor: int) -> None:
        page = memoryview(mmap.mmap(descriptor, 0))
        self.times = page[:_TIMES_BYTES].cast("d")
        self.counts = page[_TIMES_BYTES:_HEADER_BYTES].cast("Q")
        # For each instance, in the order in which they were opened.
        self.in_episode = page[_HEADER_BYTES:]

    @classmethod
    def create(cls, descriptor: int, instances: int) -> StatusPage:
        """Makes an empty file the page of a worker with so many instances."""
        os.write(descriptor, bytes(_HEADER_BYTES + instances))
        page = cls(descriptor)
        page.end_call()
        return page

    # The worker's side

    def begin_call(self, instance: int) -> float:
        """Returns the time."""
        self.times[CALL_BEGAN] = now = time.monotonic()
        self.counts[INSTANCE] = instance
        return now

    def end_call(self) -> None:
        self.times[_CALL_ENDED] = time.monotonic()
        self.times[CALL_BEGAN] = 0.0

    def add_steps(self, seconds: list[float]) -> None:
        times = self.times
        steps = self.counts[_STEPS]
        self.counts[_STEPS] = steps + len(seconds)
        times[_BUSY_S] += sum(seconds)
        for each in seconds:
            times[_RECENT + steps % _RECENT_STEPS] = each
            steps += 1

    def begin_exit(self) -> None:
        """Says that the worker has begun to close all its instances. A call that caused this stays on the page."""
        self.times[_EXIT_BEGAN] = time.monotonic()

    @property
    def is_draining(self) -> bool:
        return bool(self.counts[_IS_DRAINING])

    # The server's side

    def begin_draining(self) -> None:
        """Has the worker refuse new episodes."""
        self.counts[_IS_DRAINING] = 1

    def running_call(self) -> tuple[int, float] | None:
        """The instance whose call runs, and when that began."""
        instance = self.counts[INSTANCE]
        began = self.times[CALL_BEGAN]
        return (instance, began) if began else None

    @property
    def call_ended(self) -> float:
        return self.times[_CALL_ENDED]

    @property
    def exit_began(self) -> float:
        """0 until then."""
        return self.times[_EXIT_BEGAN]

    @property
    def steps(self) -> int:
        return self.counts[_STEPS]

    @property
    def busy_s(self) -> float:
        """The time in all its steps."""
        return self.times[_BUSY_S]

    def recent_step_seconds(self) -> list[float]:
        return list(self.times[_RECENT : _RECENT + min(self.steps, _RECENT_STEPS)])
