"""The instances of one stream: which worker has each, and what may be asked of it.

Workers are never shared between streams, so one client's crash cannot touch another's instances.
The session's lock guards everything here.
"""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Callable

from sim_protocol.errors import ProtocolError
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows
from sim_server.channel import Receipt
from sim_server.processes.worker_process import WorkerProcess
from sim_server.server.capacity import Capacity
from sim_server.server.stats import Stats

_QUIET_S = 10.0


@dataclass(eq=False)
class _Worker:
    process: WorkerProcess
    members: set[int] = field(default_factory=set)
    busy: set[int] = field(default_factory=set)
    leaving: set[int] = field(default_factory=set)
    # Never falls, so that replacing instances also replaces their process.
    admitted: int = 0
    has_lane: bool = False
    heard_at: float = 0.0


class Instances:
    def __init__(
        self,
        seats: Capacity,
        stats: Stats,
        per_process: int,
        start_worker: Callable[[], WorkerProcess],
    ) -> None:
        self._seats, self._stats, self._per_process, self._start_worker = seats, stats, per_process, start_worker
        self._workers: dict[WorkerProcess, _Worker] = {}
        self._newest: _Worker | None = None
        self._worker_of: dict[int, _Worker] = {}
        self._starting: set[int] = set()
        self._was_reset: set[int] = set()
        self._in_episode: set[int] = set()
        self._highest = -1
        self.news = pb.Reply()
        self.refused = False

    def __len__(self) -> int:
        return len(self._worker_of)

    def handle(self, request: pb.Request) -> list[WorkerProcess]:
        """Passes each worker its share, and returns the workers whose sockets were too full."""
        shares: defaultdict[_Worker, pb.Request] = defaultdict(pb.Request)
        for instance in request.closes:
            self._close(instance, shares)
        for instance in request.kills:
            self._kill(instance)
        for opening in request.opens:
            if worker := self._admit(opening.instance):
                shares[worker].opens.append(opening)
                worker.has_lane |= opening.wants_lane
        for reset in request.resets:
            if self._seats.draining:
                self._dismiss(reset.instance, "the server is shutting down", shares)
            elif worker := self._engage(reset.instance):
                self._was_reset.add(reset.instance)
                self._in_episode.add(reset.instance)
                shares[worker].resets.append(reset)
        for steps in request.steps:
            self._route_steps(steps, shares)
        for call in request.calls:
            if worker := self._engage(call.instance):
                shares[worker].calls.append(call)
        return self._send(shares)

    def _send(self, shares: dict[_Worker, pb.Request]) -> list[WorkerProcess]:
        now, backed_up = time.monotonic(), []
        for worker, share in shares.items():
            process = worker.process
            process.busy_since = process.busy_since or now
            process.channel.send(share.SerializeToString())
            if process.channel.unsent:
                backed_up.append(process)
        return backed_up

    def _route_steps(self, steps: pb.Steps, shares: defaultdict[_Worker, pb.Request]) -> None:
        instances, form = list(steps.instances), steps.form
        rows = Rows.parse(form, steps.rows, len(instances))
        positions: defaultdict[_Worker, list[int]] = defaultdict(list)
        for position, instance in enumerate(instances):
            if worker := self._engage(instance):
                if instance not in self._was_reset:
                    raise ProtocolError(f"instance {instance} was stepped before its first reset")
                positions[worker].append(position)
        for worker, own in positions.items():
            if len(own) == len(instances):
                shares[worker].steps.append(steps)
            else:
                shares[worker].steps.add(instances=[instances[p] for p in own], form=form, rows=rows.take(own).data)

    def _engage(self, instance: int) -> _Worker | None:
        """None for an instance that is gone: news of that crossed the request on its way."""
        worker = self._worker_of.get(instance)
        if worker is None:
            if instance > self._highest:
                raise ProtocolError(f"instance {instance} was never opened on this stream")
            return None
        if instance in worker.leaving:
            return None
        if instance in worker.busy:
            raise ProtocolError(f"instance {instance} already has a request outstanding")
        worker.busy.add(instance)
        return worker

    def _admit(self, instance: int) -> _Worker | None:
        if instance <= self._highest:
            raise ProtocolError(f"instance numbers must rise, but {instance} came after {self._highest}")
        self._highest = instance
        if len(self._worker_of) >= MAX_INSTANCES or not self._seats.take(self):
            self.refused = True
            why = "it is shutting down" if self._seats.draining else f"all {self._seats.capacity} instances are in use"
            return self._refuse(instance, pb.Failure.FULL, why)
        worker = self._newest
        if worker is None or worker.admitted >= self._per_process or worker.process.is_ending:
            try:
                worker = self._newest = _Worker(self._start_worker())
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                self._seats.give_back(self)
                return self._refuse(instance, pb.Failure.CANNOT_START, f"no worker could be started: {error}")
            self._workers[worker.process] = worker
        worker.admitted += 1
        worker.members.add(instance)
        worker.busy.add(instance)
        self._worker_of[instance] = worker
        self._starting.add(instance)
        return worker

    def _refuse(self, instance: int, cause: pb.Failure.Cause, why: str) -> _Worker | None:
        self.news.failures.add(instance=instance, cause=cause, message=why)
        self.news.closed.append(instance)
        return None

    def _close(self, instance: int, shares: defaultdict[_Worker, pb.Request]) -> None:
        worker = self._worker_of.get(instance)
        if worker is None or instance in worker.leaving:
            return
        worker.leaving.add(instance)
        if worker.leaving == worker.members:
            shares.pop(worker, None)
            worker.process.end(is_busy=bool(worker.busy))
        else:
            shares[worker].closes.append(instance)

    def _kill(self, instance: int) -> None:
        if worker := self._worker_of.get(instance):
            self._stats.add_fault(worker.process.name, pb.Failure.LOST, "stopped by its client as hung")
            for other in worker.members - worker.leaving - {instance}:
                why = f"{worker.process.name} shared its process with an instance that hung"
                self.news.failures.add(instance=other, cause=pb.Failure.LOST, message=why)
            worker.leaving |= worker.members
            worker.process.end(is_busy=True)

    def _dismiss(self, instance: int, why: str, shares: defaultdict[_Worker, pb.Request]) -> None:
        worker = self._worker_of.get(instance)
        if worker and instance not in worker.leaving:
            self.news.failures.add(instance=instance, cause=pb.Failure.LOST, message=why)
            self._close(instance, shares)

    def dismiss_idle(self) -> None:
        shares: defaultdict[_Worker, pb.Request] = defaultdict(pb.Request)
        for instance in self._worker_of.keys() - self._in_episode:
            self._dismiss(instance, "the server is shutting down", shares)
        self._send(shares)

    def call_the_quiet(self) -> None:
        """A step may lie unread on the lane of a frozen worker. An empty request makes that a call that hangs."""
        long_ago = time.monotonic() - _QUIET_S
        quiet = [w for w in self._workers.values() if w.has_lane and w.heard_at < long_ago and not w.process.busy_since]
        self._send({worker: pb.Request() for worker in quiet})

    def evict_one(self) -> None:
        if self._worker_of and not any(worker.leaving for worker in self._workers.values()):
            shares: defaultdict[_Worker, pb.Request] = defaultdict(pb.Request)
            self._dismiss(max(self._worker_of), "its place was needed for evaluation", shares)
            self._send(shares)

    def end_all(self) -> None:
        for worker in self._workers.values():
            worker.leaving |= worker.members
            worker.process.end(is_busy=bool(worker.busy))

    def note(self, process: WorkerProcess, receipt: Receipt) -> None:
        worker = self._workers[process]
        worker.busy.difference_update(receipt.answered)
        if self._starting:
            self._starting.difference_update(receipt.answered)
        for instance, is_running in receipt.in_episode.items():
            if is_running and instance in worker.members:
                self._in_episode.add(instance)
            else:
                self._in_episode.discard(instance)
        self._stats.add_steps(receipt.step_seconds)
        for _, cause, message in receipt.faults:
            self._stats.add_fault(process.name, cause, message)
        for instance in receipt.gone:
            worker.busy.discard(instance)
            worker.leaving.add(instance)
            if worker.leaving == worker.members:
                process.end(is_busy=bool(worker.busy))
            else:
                self._forget(instance)
        worker.heard_at = time.monotonic()
        process.busy_since = worker.heard_at if worker.busy else None
        process.idle_seconds = 0.0

    def bury(self, process: WorkerProcess, reason: str) -> None:
        worker = self._workers.pop(process)
        if worker is self._newest:
            self._newest = None
        message, victims = f"the process of {process.name} {reason}", worker.members - worker.leaving
        if victims:
            self._stats.add_fault(process.name, pb.Failure.CRASHED, message)
        in_lane_step = bool(process.channel.lane_step_began)
        for instance in victims:
            if instance in self._starting and worker.busy <= self._starting and not in_lane_step:
                cause = pb.Failure.CANNOT_START
            else:
                cause = pb.Failure.CRASHED if instance in worker.busy else pb.Failure.LOST
            self.news.failures.add(instance=instance, cause=cause, message=message, in_lane_step=in_lane_step)
        for instance in list(worker.members):
            self._forget(instance)

    def _forget(self, instance: int) -> None:
        worker = self._worker_of.pop(instance)
        for group in (worker.members, worker.leaving, self._starting, self._was_reset, self._in_episode):
            group.discard(instance)
        self._seats.give_back(self)
        self.news.closed.append(instance)

    def idle_seconds(self) -> dict[int, float]:
        idle = [worker for worker in self._workers.values() if worker.process.idle_seconds]
        return {instance: worker.process.idle_seconds for worker in idle for instance in worker.members}
