"""A first look at a target: what its simulator is like, how much room there is, and how long a step takes.

It needs neither Ray nor torch, so `train` runs it while those load.
"""

from __future__ import annotations

import contextlib
import math
import time
from dataclasses import dataclass, field

from bridge.connections.describing import describe
from bridge.connections.server_set import ServerSet
from bridge.masks import find_mask, has_choices
from bridge.pool.blocking import method_call
from bridge.pool.events import Answer, Fault, Result
from bridge.pool.pool import Pool
from bridge.settings import Settings
from bridge.tools import independence
from bridge.tools.random_actions import random_action
from sim_protocol.errors import CapacityError, ConfigError, RemoteSimError
from sim_protocol.spaces import Spaces
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows

_SECONDS = 1.0
_STEPS = 50
_ATTEMPTS = 3
_REPEATED_STEPS = 20


@dataclass(frozen=True)
class StepTimes:
    """What one step costs, on average."""

    wait_s: float  # by the clock
    cpu_s: float  # in the simulator's process and its children


@dataclass
class Survey:
    """What was found. `times` is None if no step was timed."""

    description: pb.Description
    heartbeats: list[pb.Heartbeat]
    is_owned: bool
    can_grow: bool
    times: StepTimes | None = None
    has_written: bool = False  # to a file or pipe
    first_result: Result | None = field(default=None, repr=False)


def survey_target(settings: Settings, *, probe: bool) -> Survey:
    """Describes the target. With `probe`, it also times random steps of one instance for about a second.

    The probe waits for a start, a reset and one step, however long they take.

    Raises:
        ConfigError: if the probe sees instances disturb each other.
    """
    # The claim asks for nothing; it makes servers say who else has one.
    with contextlib.closing(ServerSet(settings, pb.Claim(client="survey"))) as servers:
        description = describe(servers)
        heartbeats = [server.heartbeat for server in servers.connect() if server.heartbeat]
        survey = Survey(description, heartbeats, servers.target.is_owned, servers.target.can_grow)
        loads = [description.load, *(heartbeat.load for heartbeat in heartbeats)]
        if probe and any(load.used < load.capacity for load in loads) and _can_sample(description):
            with contextlib.closing(Pool(settings, 2, description, wants_masks=True)) as pool:
                recording = _probe(pool, survey)
                _refuse_unsent_masks(pool, survey)
                has_room = settings.max_instances != 1 and any(load.used + 1 < load.capacity for load in loads)
                # It takes a second start, so it is tried only where there is something to share.
                if has_room and (survey.has_written or pool.is_packed):
                    _refuse_clash(pool, recording)
    return survey


def _refuse_unsent_masks(pool: Pool, survey: Survey) -> None:
    """An older server cannot send what `action_masks()` returns along with each step."""
    could_apply = pool.settings.action_masks and has_choices(pool.spaces.action) and not pool.spaces.multi_agent
    if not could_apply or survey.description.HasField("has_action_masks") or survey.first_result is None:
        return
    observation, *_, info = survey.first_result.value()
    if find_mask(observation, info) is None:
        pool.call(0, method_call("action_masks"))
        if isinstance(pool.wait(1)[0], Answer):
            raise ConfigError(
                f"{survey.description.name} has action_masks(), but its server is too old to send them. Upgrade it, "
                "put the mask in the info as `action_mask`, or set `action_masks` to false in the env config"
            )


def _refuse_clash(pool: Pool, recording: independence.Recording) -> None:
    """A simulator that is merely unseeded differs with or without a neighbour, so each is tried twice."""
    try:
        for with_neighbour in (True, False, True, False):
            step = independence.first_difference(pool, recording, with_neighbour=with_neighbour)
            if (step is not None) != with_neighbour:
                return
    except RemoteSimError:  # The second instance cannot start, which training has its own rules for.
        return
    raise ConfigError(
        f"instances of {pool.description.name} disturb each other: an episode repeats when it runs alone, but not "
        f"beside a second instance. {independence.ADVICE}"
    )


def _can_sample(description: pb.Description) -> bool:
    try:
        Spaces.unpack(description.spaces).action.sample()
    except RemoteSimError:
        return False
    return True


def _probe(pool: Pool, survey: Survey) -> independence.Recording:
    """Fills in the survey, and returns the start of the longest episode.

    Faults in steps are left to training, which has the rules for them. A simulator that never starts is raised.
    """
    pool.spaces.action.seed(0)
    obeys_masks = pool.settings.action_masks and has_choices(pool.spaces.action)
    steps = faults = 0
    busy_s = cpu_s = spent_s = 0.0
    latency_s = math.inf
    latest: Result | None = None
    recording = longest = independence.Recording(0, [], [])
    while steps < _STEPS and spent_s < _SECONDS and faults < _ATTEMPTS:
        began = time.monotonic()
        if latest is None or pool.spaces.ends_episode(latest.value()):
            recording = independence.Recording(steps + faults, [], [])
            pool.reset(0, recording.seed, pool.settings.reset_options)
        else:
            recording.actions.append(random_action(pool.spaces, latest.value(), obeys_masks=obeys_masks))
            pool.step([0], Rows.of_action(recording.actions[-1]))
        [event] = pool.wait(1)
        usage = pool.take_usage()
        if isinstance(event, Fault):
            faults += 1
            if isinstance(event.error, CapacityError):  # Another trainer was quicker.
                break
            if faults == _ATTEMPTS and survey.first_result is None:
                raise event.error
            pool.release(0)
            latest = None
            continue
        assert isinstance(event, Result)
        latest = event
        survey.has_written |= usage.has_written
        if len(recording.results) <= _REPEATED_STEPS:
            recording.results.append(event.value())
            longest = max(longest, recording, key=lambda each: len(each.results))
        if survey.first_result is None:  # Its time includes the start.
            survey.first_result = event._replace(row=bytes(event.row))
            continue
        waited_s = time.monotonic() - began
        spent_s += waited_s
        if not event.is_reset:
            steps += 1
            # The simulator's own clock is the better one: this thread may have waited for its turn.
            busy_s += usage.busy_s or waited_s
            latency_s = min(latency_s, max(waited_s - usage.busy_s, 0) if usage.busy_s else 0)
            cpu_s += usage.cpu_s
    if steps:
        survey.times = StepTimes(busy_s / steps + latency_s, cpu_s / steps)
    return longest
