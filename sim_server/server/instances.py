"""The instances of one stream: which worker has each, and how each ends.

Workers are never shared between streams, so one client's crash cannot touch another's instances.
The session's lock guards everything here.
"""

from __future__ import annotations

import itertools
import time
from dataclasses import dataclass, field
from typing import Callable

from sim_protocol.errors import SURVIVED, ProtocolError
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.transport.framed_socket import FramedSocket
from sim_protocol.v1 import simulator_pb2 as pb
from sim_server import platform
from sim_server.control import Kind
from sim_server.processes.worker_process import WorkerProcess
from sim_server.server.relay_regions import RelayRegions
from sim_server.server.shared import Shared

# Kept free for the streams, data connections and health checks of the clients that are there.
_SPARE_DESCRIPTORS = 100
_DESCRIPTORS_TO_START = 7
_SHUTTING_DOWN = "the server is shutting down"


@dataclass(eq=False)
class Worker:
    """A worker process, and its place on the stream."""

    process: WorkerProcess
    number: int
    members: dict[int, int] = field(default_factory=dict)  # each instance's position on the status page
    starting: set[int] = field(default_factory=set)
    leaving: set[int] = field(default_factory=set)
    # Never falls, so that replacing instances also replaces their process.
    admitted: int = 0
    ticket: bytes = b""
    relay: FramedSocket | None = None
    with_regions: set[int] = field(default_factory=set)  # the instances that may write to one of the relay's

    def tell(self, request: pb.Request) -> None:
        self.process.control.tell(Kind.REQUEST, request.SerializeToString())


class Instances:
    """Grants and ends instances. What the client is to be told gathers in `news`."""

    def __init__(self, shared: Shared, start_worker: Callable[[int, int, bool], Worker]) -> None:
        """`start_worker` takes the worker's number, the instances to expect in all, and whether it needs a ticket."""
        self._capacity = shared.capacity
        self._stats = shared.stats
        self._per_process = shared.launcher.hosting.per_process
        self._start_worker = start_worker
        self._numbers = itertools.count(1)
        self._newest: Worker | None = None
        self._worker_of: dict[int, Worker] = {}
        self._highest = -1
        self._spare_descriptors = 0
        self._seen_between_episodes: set[int] = set()
        self.workers: dict[WorkerProcess, Worker] = {}
        self.told: set[Worker] = set()  # whose control sockets may have something unsent
        self.regions = RelayRegions()
        self.news = pb.Reply()
        self.was_refused = False

    def __len__(self) -> int:
        return len(self._worker_of)

    # Requests

    def open_and_close(self, request: pb.Request) -> None:
        """Handles a request's closes, kills and opens."""
        for instance in request.closes:
            self._close(instance)
        for instance in request.kills:
            self._kill(instance)
        expected = max(self._capacity.used + len(request.opens), self._capacity.claimed())
        if request.opens:  # Counting them takes time, so it is done once for all.
            self._spare_descriptors = platform.spare_descriptors()
        for opening in request.opens:
            self._open(opening, expected)

    def ready_worker(self, instance: int) -> Worker | None:
        """The worker that can be asked for that instance. None if it is gone, and that news crossed the request."""
        worker = self._worker_of.get(instance)
        if worker is None:
            if instance > self._highest:
                raise ProtocolError(f"instance {instance} was never opened on this stream")
            return None
        if instance in worker.leaving:
            return None
        if instance in worker.starting:
            raise ProtocolError(f"instance {instance} already has a request outstanding")
        return worker

    def _open(self, opening: pb.Open, expected: int) -> None:
        instance = opening.instance
        if instance <= self._highest:
            raise ProtocolError(f"instance numbers must rise, but {instance} came after {self._highest}")
        self._highest = instance
        if len(self._worker_of) >= MAX_INSTANCES or not self._capacity.take(self):
            self.was_refused = True
            why = _SHUTTING_DOWN if self._capacity.draining else f"all {self._capacity.capacity} instances are in use"
            return self._refuse(instance, pb.Failure.FULL, why)
        worker = self._newest
        if worker is None or worker.admitted >= self._per_process or worker.process.is_ending:
            try:
                if self._spare_descriptors < _SPARE_DESCRIPTORS + len(self.workers):
                    raise OSError("the server is near its limit of open files. Raise that, or use --per-process")
                worker = self._newest = self._start_worker(next(self._numbers), expected, opening.wants_ticket)
            except (OSError, RuntimeError) as error:  # Out of descriptors or threads.
                self._capacity.give_back(self)
                return self._refuse(instance, pb.Failure.CANNOT_START, f"no worker could be started: {error}")
            self._spare_descriptors -= _DESCRIPTORS_TO_START
            self.workers[worker.process] = worker
            self._stats.add_worker(worker.process.page)
        worker.members[instance] = worker.admitted
        worker.admitted += 1
        worker.starting.add(instance)
        self._worker_of[instance] = worker
        if not worker.ticket:
            self.regions.offer(opening)
            worker.with_regions.add(instance)
        worker.tell(pb.Request(opens=[opening]))
        self.told.add(worker)

    def _refuse(self, instance: int, cause: pb.Failure.Cause, why: str) -> None:
        self.news.failures.add(instance=instance, cause=cause, message=why)
        self.news.closed.append(instance)

    def _close(self, instance: int) -> None:
        worker = self._worker_of.get(instance)
        if worker is None or instance in worker.leaving:
            return
        worker.leaving.add(instance)
        if len(worker.leaving) == len(worker.members):
            worker.process.end()
        else:
            worker.tell(pb.Request(closes=[instance]))
            self.told.add(worker)

    def _kill(self, instance: int) -> None:
        if worker := self._worker_of.get(instance):
            self._stats.add_fault(worker.process.name, pb.Failure.LOST, "stopped by its client as hung")
            for other in worker.members.keys() - worker.leaving - {instance}:
                why = f"{worker.process.name} shared its process with an instance that hung"
                self.news.failures.add(instance=other, cause=pb.Failure.LOST, message=why)
            worker.leaving.update(worker.members)
            worker.process.end(is_hung=True)

    # Ends that the client did not ask for

    def evict(self, instance: int, why: str) -> None:
        worker = self._worker_of.get(instance)
        if worker and instance not in worker.leaving:
            self.news.failures.add(instance=instance, cause=pb.Failure.LOST, message=why)
            self._close(instance)

    def evict_for_evaluation(self) -> None:
        if self._worker_of and not any(worker.leaving for worker in self.workers.values()):
            self.evict(max(self._worker_of), "its place was needed for evaluation")

    def drain(self) -> None:
        """Lets no episode start, and ends the instances that were in none at the last call either.

        The wait between two calls lets an episode's last result reach the client first.
        """
        between_episodes = set()
        for worker in self.workers.values():
            page = worker.process.page
            page.begin_draining()
            between_episodes |= {instance for instance, at in worker.members.items() if not page.in_episode[at]}
        for instance in between_episodes & self._seen_between_episodes:
            self.evict(instance, _SHUTTING_DOWN)
        self._seen_between_episodes = between_episodes

    def end_all(self) -> None:
        for worker in self.workers.values():
            worker.leaving.update(worker.members)
            worker.process.end()

    # What workers say and do

    def take_reply(self, worker: Worker, reply: pb.Reply) -> None:
        """Takes in a reply from a worker's control socket."""
        for opened in reply.opened:
            worker.starting.discard(opened.instance)
            if not opened.maps_region:
                worker.with_regions.discard(opened.instance)
                self.regions.give_back(opened.instance)
            opened.worker = worker.number
            opened.ticket = worker.ticket
            self.news.opened.append(opened)
        for failure in reply.failures:
            if failure.cause != pb.Failure.LOST:
                self._stats.add_fault(worker.process.name, failure.cause, failure.message)
            if failure.cause not in SURVIVED:  # The others went on the data connection.
                self.news.failures.append(failure)
        for instance in reply.closed:
            worker.leaving.add(instance)
            if len(worker.leaving) == len(worker.members):
                worker.process.end()  # Its last instances are free only when it is gone.
            else:
                self._forget(instance)

    def on_worker_exit(self, worker: Worker, ending: str) -> None:
        """Blames the instance whose call was running, and frees them all."""
        process = worker.process
        del self.workers[process]
        self._stats.remove_worker(process.page)
        for instance in worker.with_regions:
            self.regions.give_back(instance)
        if worker is self._newest:
            self._newest = None
        message = f"the process of {process.name} {ending}"
        victims = worker.members.keys() - worker.leaving
        if victims:
            self._stats.add_fault(process.name, pb.Failure.CRASHED, message)
        culprit, _ = process.page.running_call() or (None, 0.0)
        has_ever_run = len(worker.starting) < worker.admitted
        for instance in sorted(victims):
            if instance in worker.starting and (instance == culprit or not has_ever_run):
                cause = pb.Failure.CANNOT_START
            else:
                cause = pb.Failure.CRASHED if instance == culprit else pb.Failure.LOST
            self.news.failures.add(instance=instance, cause=cause, message=message)
        self.news.ended_workers.append(worker.number)
        for instance in list(worker.members):
            self._forget(instance)

    def _forget(self, instance: int) -> None:
        worker = self._worker_of.pop(instance)
        del worker.members[instance]
        worker.leaving.discard(instance)
        worker.starting.discard(instance)
        self._capacity.give_back(self)
        self.news.closed.append(instance)

    def report_calls(self, heartbeat: pb.Heartbeat) -> None:
        """Fills in how long calls have run, and how long workers have done nothing."""
        now = time.monotonic()
        heartbeat.tracks_calls = self._per_process > 1
        for worker in self.workers.values():
            process = worker.process
            if call := process.page.running_call():
                instance, began = call
                if heartbeat.tracks_calls:
                    heartbeat.running_seconds[instance] = now - began
                if process.activity and (idle_s := process.activity.idle_seconds(began)):
                    heartbeat.idle_seconds[instance] = idle_s
            elif (idle_s := now - process.page.call_ended) > 1:  # A request may lie unread, if it is frozen.
                heartbeat.idle_seconds.update(dict.fromkeys(worker.members, idle_s))
