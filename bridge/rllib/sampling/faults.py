"""What a fault costs in training: who is to blame, what is logged and saved, and when the run must stop."""

from __future__ import annotations

import logging
import shlex
import time
from collections import Counter

from bridge.pool.events import Cause, Fault, Result
from bridge.pool.pool import Pool
from bridge.pool.state import State
from bridge.rllib.sampling.episodes import Episode
from bridge.rllib.sampling.failures import FailurePolicy
from bridge.rllib.sampling.quota import Quota
from bridge.tools.fault_file import FaultFile
from sim_protocol.errors import RemoteSimError
from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.spaces import EVERYONE, of_actors

log = logging.getLogger(__name__)

FAULT_KEY = "remote_sim_fault"
_SAVED_FAULTS = 100
_STARTING = (State.OPENING, State.RESETTING)


class FaultHandler:
    """Applies the failure policy to a pool."""

    def __init__(self, pool: Pool, policy: FailurePolicy, *, allows_infinity: bool) -> None:
        self._pool = pool
        self._settings = pool.settings
        self._saved = 0
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)
        self.policy = policy
        self.allows_infinity = allows_infinity
        self.counts: Counter[str] = Counter()
        self.stalled_s = 0.0
        # A remote runner's disk may go with its pod, so the driver saves its faults.
        self.has_driver = False
        self.files_for_driver: list[FaultFile] = []

    def handle(self, fault: Fault, episode: Episode, seen: set[str], quota: Quota) -> Result | None:
        """Gives up the instance. Returns a last step for the episode, if crashes are to be penalised.

        `seen` holds the incidents of the faults that came with this one.

        Raises:
            RemoteSimError: if the run cannot go on.
        """
        error = fault.error
        server = fault.server
        is_first_report = not fault.incident or fault.incident not in seen
        seen.add(fault.incident)
        # Where the culprit is unknown, the first instance to report the end of a process stands for all.
        is_blamed = fault.cause is Cause.OWN or (fault.cause is Cause.SHARED and is_first_report)
        self._pool.release(fault.slot)
        self.counts["faults"] += is_first_report
        if is_blamed and (episode.latest or self.policy.has_worked):
            self._warn(f"{error}{self._save(episode, error)}")

        if episode.latest is None:
            episode.retry_s = self.policy.start_failed(fault.slot, error)
            starting = [slot.index for slot in self._pool.slots if slot.state in _STARTING]
            if self.policy.never_starts(starting) and not quota.others_worked_within(5):
                raise error
        elif server and is_blamed:
            episode.is_penalised = self._settings.crash_penalty is not None and fault.cause is Cause.OWN
            episode.retry_s = self.policy.episode_failed(
                server.address, server.most_instances, episode.steps, is_penalised=episode.is_penalised
            )
            if self.policy.all_are_broken(usable.address for usable in self._pool.servers.usable()):
                advice = "" if episode.is_penalised else "\nIf the policy's actions cause that, set `crash_penalty`."
                raise type(error)(
                    f"on every server, ten or more episodes in a row have failed. In the last, {error}{advice}"
                )
        if server and is_blamed:
            server.avoid(time.monotonic())
        return self._penalty(episode.latest, error) if episode.latest and episode.is_penalised else None

    def _penalty(self, latest: Result, error: RemoteSimError) -> Result:
        penalty = self._settings.crash_penalty
        info = {FAULT_KEY: str(error)}
        self.counts["episodes_penalised"] += 1
        if not self._pool.spaces.multi_agent:
            return Result.made_up(latest.slot, (latest.value()[0], penalty, True, False, info))
        actors = of_actors(latest.value())
        rewards = dict.fromkeys(actors, penalty)
        return Result.made_up(latest.slot, (actors, rewards, {EVERYONE: True}, {}, dict.fromkeys(actors, info)))

    def _save(self, episode: Episode, error: RemoteSimError) -> str:
        self._saved += 1
        if self._saved > _SAVED_FAULTS:
            return ""
        file = episode.actions.as_file(self._settings.init, error, self.allows_infinity)
        try:
            if self.has_driver:
                self.files_for_driver.append(file)
            else:
                file.save(self._settings.fault_dir)
        except OSError as problem:
            return f"\nThe episode could not be saved: {problem}"
        path = file.path_in(self._settings.fault_dir)
        return f"\nTo repeat it: remote-sim replay {shlex.quote(str(path))} {shlex.quote(self._settings.target_name)}"

    def is_starting(self) -> bool:
        """Whether an instance is on its way, with no failed start since the last episode began."""
        return not self.policy.start_error and any(slot.state in _STARTING for slot in self._pool.slots)

    def stalled(self, seconds: float, wanted: int, quota: Quota | None) -> None:
        """Counts time without a running episode, and stops the run once that is too long.

        With a quota, the run goes on as long as another runner does.
        """
        fleet = self._pool.servers
        before = self.stalled_s
        self.stalled_s += seconds
        is_hopeless = not (self.policy.has_worked or fleet.usable())
        limit_s = fleet.connect_timeout_s if is_hopeless else self._settings.server_wait_s
        if self.stalled_s > limit_s:
            self.stalled_s = seconds
            if quota is None or not quota.others_worked_within(limit_s):
                cause = self.policy.start_error or fleet.shortage(wanted)
                raise type(cause)(f"no simulator has run for {limit_s:g} s: {cause}")
        elif before < 10 <= self.stalled_s:
            cause = self.policy.start_error or fleet.shortage(wanted)
            self._warn(f"this runner has no simulator, and waits up to {limit_s:g} s for one: {cause}")
