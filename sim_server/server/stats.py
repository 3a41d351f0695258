"""Counts steps and faults, for `remote-sim status` and for Prometheus."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from typing import Any, Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.server.capacity import Capacity

_RATE_WINDOW_S = 5.0


class Stats:
    def __init__(self, name: str, seats: Capacity) -> None:
        self._name, self._seats, self._lock = name, seats, threading.Lock()
        self._steps, self._busy_s = 0, 0.0
        self._recent_seconds: deque[float] = deque(maxlen=2000)
        self._totals: deque[tuple[float, int]] = deque([(time.monotonic(), 0)])
        self._faults: Counter[str] = Counter()
        self._recent_faults: deque[pb.Status.Fault] = deque(maxlen=10)
        self._log = ThrottledLog(logging.getLogger(__name__), logging.WARNING, burst=5, period_s=60)

    def add_steps(self, seconds: list[float]) -> None:
        with self._lock:
            self._steps += len(seconds)
            self._busy_s += sum(seconds)
            self._recent_seconds.extend(seconds)

    def add_fault(self, instance: str, cause: Any, message: str) -> None:
        with self._lock:
            self._faults[pb.Failure.Cause.Name(cause).lower()] += 1
            self._recent_faults.append(
                pb.Status.Fault(unix_time=time.time(), instance=instance, cause=cause, message=message[-2000:])
            )
            self._log(f"{instance}: {message}")

    def tick(self) -> None:
        with self._lock:
            self._totals.append((time.monotonic(), self._steps))
            while self._totals[-1][0] - self._totals[0][0] > _RATE_WINDOW_S:
                self._totals.popleft()

    def status(self) -> pb.Status:
        with self._lock:
            then, steps_then = self._totals[0]
            p50, p90, p99 = np.percentile(list(self._recent_seconds) or [0.0], [50, 90, 99])
            return pb.Status(
                name=self._name,
                load=self._seats.load(),
                steps=self._steps,
                steps_per_second=(self._steps - steps_then) / max(time.monotonic() - then, 1e-3),
                step_seconds_p50=p50,
                step_seconds_p90=p90,
                step_seconds_p99=p99,
                faults=sum(self._faults.values()),
                recent_faults=list(self._recent_faults),
            )

    def collect(self) -> Iterator[Any]:
        """Makes this a Prometheus collector."""
        status = self.status()
        yield GaugeMetricFamily("remote_sim_capacity", "Instances that may run.", status.load.capacity)
        yield GaugeMetricFamily("remote_sim_instances", "Instances running.", status.load.used)
        yield CounterMetricFamily("remote_sim_steps", "Steps taken.", status.steps)
        yield CounterMetricFamily("remote_sim_busy_seconds", "Time spent in steps.", self._busy_s)
        latency = GaugeMetricFamily("remote_sim_step_seconds", "Time of recent steps.", labels=["percentile"])
        for percentile in ("50", "90", "99"):
            latency.add_metric([percentile], getattr(status, f"step_seconds_p{percentile}"))
        yield latency
        faults = CounterMetricFamily("remote_sim_faults", "Faults, by cause.", labels=["cause"])
        for cause in ("raised", "invalid", "cannot_start", "crashed", "lost"):
            faults.add_metric([cause], self._faults[cause])
        yield faults
