"""How many instances a runner can put to use. No I/O.

`autoconfigure` asks once, with the probe's times. A runner asks again and again, with the times that it sees.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

# The policy may take up one part in this many of the runner's time for its fixed cost for each pass.
_ROWS_FOR_PASS = 8
# Busy instances share CPUs, but a few to each keep them fed while the policy runs.
_BUSY_INSTANCES_PER_CPU = 4
# Steps vary, and those that come late must be covered by others.
_HEADROOM = 1.5
_PERIOD_S = 2.0
USUAL_PASS_S = 0.0003
_FEW_ROWS = 4
_MANY_ROWS = 64


@dataclass(frozen=True)
class Timing:
    """What one step of one instance costs."""

    wait_s: float  # by the clock
    simulator_cpu_s: float
    row_s: float  # in the runner
    pass_s: float  # the fixed cost of running the policy, which all instances that are ready share


def drivable(timing: Timing) -> int:
    """The instances that keep one runner busy."""
    return math.ceil((_HEADROOM * timing.wait_s + _ROWS_FOR_PASS * timing.pass_s) / timing.row_s)


def computable(timing: Timing, cpus: float) -> int:
    """The instances that keep so many CPUs busy, where they run on the runner's own machine."""
    cpu_s = max(timing.simulator_cpu_s, 1e-6)
    # Sharing a CPU stretches a step. If most of it is computing all the same, the rest is taken for that.
    cores_each = 1.0 if cpu_s > 0.3 * timing.wait_s else cpu_s / timing.wait_s
    return math.ceil(max(_BUSY_INSTANCES_PER_CPU * cpus / cores_each, _ROWS_FOR_PASS * timing.pass_s / cpu_s))


@dataclass
class Period:
    """What a runner saw over some time. Simulators' times are sums over all instances."""

    seconds: float = 0.0
    steps: int = 0
    passes: int = 0
    busy_s: float = 0.0
    simulator_cpu_s: float = 0.0
    starting_s: float = 0.0
    idle_cpu_s: float = 0.0  # of the runner's machine


class InstanceCount:
    """Corrects a runner's count of instances, by a factor of two at a time.

    A runner acts on whatever is ready, so the rows in a pass show its load, whatever else slows the
    machine. With few, it could serve more instances. With very many, instances queue for it.
    """

    def __init__(self, count: int, most: int, local_cpus: float | None, probed_wait_s: float | None) -> None:
        self.count = count
        self._most = most
        self._local_cpus = local_cpus
        self._unshared_wait_s = probed_wait_s or math.inf
        self.seen = Period()

    def review(self) -> str | None:
        """Changes the count if what was seen calls for it, and then says why."""
        seen = self.seen
        if seen.seconds < _PERIOD_S or seen.steps < 2 * self.count:
            return None
        self.seen = Period()
        if seen.starting_s > 0.1 * seen.busy_s:  # Starts take CPU time that steps will not.
            return None
        most = self._most
        has_cpu_to_spare = True
        if cpus := self._local_cpus:
            self._unshared_wait_s = min(self._unshared_wait_s, seen.busy_s / seen.steps)
            timing = Timing(self._unshared_wait_s, seen.simulator_cpu_s / seen.steps, 0.0, USUAL_PASS_S)
            most = min(most, computable(timing, cpus))
            is_idle = seen.idle_cpu_s > 0.25 * seen.seconds
            has_cpu_to_spare = is_idle and seen.simulator_cpu_s < 0.6 * cpus * seen.seconds
            if (
                self.count > 2 * most
                and not has_cpu_to_spare
                and timing.simulator_cpu_s > _ROWS_FOR_PASS * USUAL_PASS_S
            ):
                self.count //= 2
                return f"each step computes for {timing.simulator_cpu_s * 1000:.3g} ms on the same {cpus:g} CPUs"
        rows = seen.steps / seen.passes
        if rows < _FEW_ROWS and has_cpu_to_spare and most > 1.2 * self.count:
            self.count = min(2 * self.count, most)
            return "the runner has time for more"
        if rows > _MANY_ROWS and self.count > 2 * _MANY_ROWS:
            self.count //= 2
            return "they were queuing for the runner"
        return None
