"""Counts steps and faults, for `remote-sim status` and for Prometheus."""

from __future__ import annotations

import logging
import threading
import time
from collections import Counter, deque
from typing import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server.server.capacity import Capacity
from sim_server.status_page import StatusPage

_RATE_WINDOW_S = 5.0
_RATE_SAMPLE_S = 0.5
_RECENT_STEPS = 2000


class Stats:
    """Steps are read from the workers' status pages when they are asked for, so the counts are never behind."""

    def __init__(self, name: str, capacity: Capacity) -> None:
        self._name = name
        self._capacity = capacity
        self._lock = threading.Lock()
        self._pages: set[StatusPage] = set()
        # Of the workers that have ended.
        self._past_steps = 0
        self._past_busy_s = 0.0
        self._past_seconds: deque[float] = deque(maxlen=_RECENT_STEPS)
        self._totals: deque[tuple[float, int]] = deque([(time.monotonic(), 0)])
        self._faults: Counter[str] = Counter()
        self._recent_faults: deque[pb.Status.Fault] = deque(maxlen=10)
        self._log = ThrottledLog(logging.getLogger(__name__), logging.WARNING, burst=5, period_s=60)

    def add_worker(self, page: StatusPage) -> None:
        with self._lock:
            self._pages.add(page)

    def remove_worker(self, page: StatusPage) -> None:
        with self._lock:
            self._pages.remove(page)
            self._past_steps += page.steps
            self._past_busy_s += page.busy_s
            self._past_seconds += page.recent_step_seconds()

    def add_fault(self, instance: str, cause: pb.Failure.Cause, message: str) -> None:
        with self._lock:
            self._faults[pb.Failure.Cause.Name(cause).lower()] += 1
            self._recent_faults.append(
                pb.Status.Fault(unix_time=time.time(), instance=instance, cause=cause, message=message[-2000:])
            )
            self._log(f"{instance}: {message}")

    def tick(self) -> None:
        """Notes the count of steps now and then, for their rate."""
        now = time.monotonic()
        with self._lock:
            if now >= self._totals[-1][0] + _RATE_SAMPLE_S:
                self._totals.append((now, self._steps()))
            while now - self._totals[0][0] > _RATE_WINDOW_S:
                self._totals.popleft()

    def _steps(self) -> int:
        return self._past_steps + sum(page.steps for page in self._pages)

    def status(self) -> pb.Status:
        with self._lock:
            then, steps_then = self._totals[0]
            steps = self._steps()
            recent = [seconds for page in self._pages for seconds in page.recent_step_seconds()]
            p50, p90, p99 = np.percentile(recent or list(self._past_seconds) or [0.0], [50, 90, 99])
            return pb.Status(
                name=self._name,
                load=self._capacity.load(),
                steps=steps,
                steps_per_second=(steps - steps_then) / max(time.monotonic() - then, 1e-3),
                step_seconds_p50=p50,
                step_seconds_p90=p90,
                step_seconds_p99=p99,
                faults=sum(self._faults.values()),
                recent_faults=list(self._recent_faults),
            )

    def collect(self) -> Iterator[Metric]:
        """Makes this a Prometheus collector."""
        status = self.status()
        with self._lock:
            busy_s = self._past_busy_s + sum(page.busy_s for page in self._pages)
        yield GaugeMetricFamily("remote_sim_capacity", "Instances that may run.", status.load.capacity)
        yield GaugeMetricFamily("remote_sim_instances", "Instances running.", status.load.used)
        yield CounterMetricFamily("remote_sim_steps", "Steps taken.", status.steps)
        yield CounterMetricFamily("remote_sim_busy_seconds", "Time spent in steps.", busy_s)
        latency = GaugeMetricFamily("remote_sim_step_seconds", "Time of recent steps.", labels=["percentile"])
        for percentile in ("50", "90", "99"):
            latency.add_metric([percentile], getattr(status, f"step_seconds_p{percentile}"))
        yield latency
        faults = CounterMetricFamily("remote_sim_faults", "Faults, by cause.", labels=["cause"])
        for cause in ("raised", "invalid", "cannot_start", "crashed", "lost"):
            faults.add_metric([cause], self._faults[cause])
        yield faults
