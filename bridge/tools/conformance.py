"""Tests any server against the protocol and the Gymnasium rules, for `remote-sim check`."""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Iterator

import numpy as np

from bridge.batching.batch import Batch
from bridge.batching.finite import find_non_finite
from bridge.fitting import describe_fit
from bridge.pool.events import Fault, Result
from bridge.pool.pool import Pool
from bridge.pool.timeouts import CLOSE_S
from bridge.settings import Settings
from bridge.tools import independence
from bridge.tools.bounds import first_outside
from bridge.tools.findings import FailedError, Finding, SkippedError
from bridge.tools.protocol_rules import ProtocolRules
from bridge.tools.random_actions import random_action
from sim_protocol.errors import CapacityError, RemoteSimError
from sim_protocol.spaces import EVERYONE
from sim_protocol.values.rows import Rows

_SEED = 1


def check_target(settings: Settings, steps: int) -> Iterator[Finding]:
    """Runs every test, on an episode of at most so many steps."""
    try:
        pool = Pool(settings, 2, wants_masks=True)
    except RemoteSimError as error:
        yield Finding("describe", "FAIL", str(error))
        return
    with contextlib.closing(pool):
        yield Finding("describe", "ok", f"{pool.description.name}: {pool.spaces.observation} -> {pool.spaces.action}")
        for name, test in _tests(pool, steps).items():
            try:
                yield Finding(name, "ok", test())
            except (SkippedError, CapacityError) as reason:
                yield Finding(name, "skip", str(reason))
            except (FailedError, RemoteSimError) as error:
                yield Finding(name, "FAIL", str(error))


def _tests(pool: Pool, steps: int) -> dict[str, Callable[[], str]]:
    simulator = _GymnasiumRules(pool, steps)
    protocol = ProtocolRules(pool)
    return {
        "heartbeats": protocol.heartbeats,
        "values": simulator.values,
        "training": lambda: describe_fit(pool.spaces),
        "seeding": simulator.seeding,
        "independence": simulator.independence,
        "times": simulator.times,
        "close": simulator.close,
        "step before reset": protocol.step_before_reset,
        "wrong size": protocol.wrong_size,
        "unknown instance": protocol.unknown_instance,
        "freed with the stream": protocol.freed_with_stream,
    }


class _GymnasiumRules:
    """Each public method is a test, which returns what it found or raises. Later ones build on `values`."""

    def __init__(self, pool: Pool, steps: int) -> None:
        self._pool = pool
        self._steps = steps
        self._spaces = pool.spaces
        self._recording = independence.Recording(_SEED, [], [])
        self._step_seconds: list[float] = []
        self._reset_seconds: list[float] = []
        self._repeats = False

    def _await_result(self, seconds: list[float]) -> Result:
        began = time.monotonic()
        [event] = self._pool.wait(1)
        if isinstance(event, Fault):
            raise event.error
        assert isinstance(event, Result)
        seconds.append(time.monotonic() - began)
        return event

    def values(self) -> str:
        _, actions, results = self._recording
        self._spaces.action.seed(0)
        self._pool.reset(0, _SEED, self._pool.settings.reset_options)
        result = self._await_result([])  # Its time includes the start.
        while True:
            value = result.value()
            results.append(value)
            if bad := find_non_finite(Batch([result]), allow_infinite_observations=True):
                raise FailedError(f"{bad[0]} after {len(actions)} steps. Return finite numbers, or raise an error")
            if problem := first_outside(self._spaces.observation, value[0]):
                raise FailedError(f"{problem}. Widen the space, or clip the value")
            if self._spaces.multi_agent and not result.is_reset and EVERYONE not in value[2]:
                raise FailedError('terminated has no "__all__". Add it, true once the episode is over')
            if result.is_reset and self._spaces.ends_episode(value):
                raise FailedError("a reset came back with a flag set. Send both as false")
            if self._spaces.ends_episode(value) or len(actions) >= self._steps:
                return f"{len(actions)} random steps fit the spaces"
            actions.append(random_action(self._spaces, value, obeys_masks=self._pool.settings.action_masks))
            self._pool.step([0], Rows.of_action(actions[-1]))
            result = self._await_result(self._step_seconds)

    def seeding(self) -> str:
        if len(self._recording.results) != len(self._recording.actions) + 1:
            raise SkippedError("no episode could be run")
        self._pool.reset(0, _SEED + 1, self._pool.settings.reset_options)
        self._await_result(self._reset_seconds)
        if (step := independence.first_difference(self._pool, self._recording, with_neighbour=False)) is not None:
            raise FailedError(
                f"the same seed and actions gave another result at step {step}. Seed every generator in reset(), "
                "as with super().reset(seed=seed) and self.np_random, and clear all state there"
            )
        self._repeats = True
        return "the same seed and actions repeat an episode"

    def independence(self) -> str:
        if not self._repeats:
            raise SkippedError("it takes repeatable episodes")
        if self._pool.settings.max_instances == 1:
            raise SkippedError("`max_instances` allows no second instance")
        if (step := independence.first_difference(self._pool, self._recording, with_neighbour=True)) is not None:
            raise FailedError(f"running a second instance changed the first one's step {step}. {independence.ADVICE}")
        return "a second instance that runs at the same time changes nothing in the first"

    def times(self) -> str:
        if not (self._step_seconds and self._reset_seconds):
            raise SkippedError("too little could be run")
        return "; ".join(
            f"{name} median {_in_ms(float(np.median(seconds)))}, slowest {_in_ms(max(seconds))}"
            for name, seconds in (("step", self._step_seconds), ("reset", self._reset_seconds))
        )

    def close(self) -> str:
        for slot in self._pool.slots:
            self._pool.release(slot.index)
        deadline = time.monotonic() + CLOSE_S / 2
        while self._pool.held and time.monotonic() < deadline:
            self._pool.poll(0.05)
        if self._pool.held:
            self._pool.start_over()
            raise FailedError("a close was not answered. List the instance in Reply.closed")
        return "instances are closed on request"


def _in_ms(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.1 else f"{seconds * 1000:,.0f} ms"
