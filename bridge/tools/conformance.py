"""Tests any server against the protocol and the Gymnasium rules, for `remote-sim check`."""

from __future__ import annotations

import contextlib
import time
from typing import Any, Callable, Iterator, NamedTuple

import numpy as np
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence

from bridge.batching.batch import Batch
from bridge.batching.finite import find_non_finite
from bridge.connections.inbox import Inbox
from bridge.connections.server_connection import ServerConnection
from bridge.fitting import describe_fit
from bridge.masks import find_mask, has_choices, legal_choices, sample_legal
from bridge.pool.events import Fault, Result
from bridge.pool.pool import Pool
from bridge.settings import Settings
from sim_protocol.errors import CapacityError, ProtocolError, RemoteSimError
from sim_protocol.limits import HEARTBEAT_S
from sim_protocol.spaces import EVERYONE, Spaces, of_actors
from sim_protocol.spaces.conform import inside, own_form
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows

_PROMPT_S = 5.0


class Finding(NamedTuple):
    name: str
    outcome: str  # "ok", "FAIL" or "skip"
    detail: str


class _FailedError(Exception):
    """Its message says what to change."""


class _SkippedError(Exception):
    pass


def check_target(settings: Settings, steps: int) -> Iterator[Finding]:
    try:
        pool = Pool(settings, 2, wants_masks=True)
    except RemoteSimError as error:
        yield Finding("describe", "FAIL", str(error))
        return
    with contextlib.closing(pool):
        checker = _Checker(pool, steps)
        yield Finding("describe", "ok", f"{pool.description.name}: {pool.spaces.observation} -> {pool.spaces.action}")
        for name, test in checker.tests().items():
            try:
                yield Finding(name, "ok", test())
            except (_SkippedError, CapacityError) as reason:
                yield Finding(name, "skip", str(reason))
            except (_FailedError, RemoteSimError) as error:
                yield Finding(name, "FAIL", str(error))


class _Checker:
    def __init__(self, pool: Pool, steps: int) -> None:
        self._pool, self._steps, self._spaces = pool, steps, pool.spaces
        self._seconds: dict[bool, list[float]] = {True: [], False: []}
        self._actions: list[Any] = []
        self._reference: list[Any] = []
        self._repeats = False

    def tests(self) -> dict[str, Callable[[], str]]:
        return {
            "heartbeats": self._heartbeats,
            "values": self._values,
            "training": lambda: describe_fit(self._spaces),
            "seeding": self._seeding,
            "independence": self._independence,
            "times": self._times,
            "close": self._close,
            "step before reset": lambda: self._refuses(lambda step: [step], "a step before the first reset"),
            "wrong size": lambda: self._refuses(_too_long, "rows whose size disagrees with their form"),
            "unknown instance": lambda: self._refuses(_for_stranger, "a step for an instance that was never opened"),
            "freed with the stream": self._freed_with_stream,
        }

    # The Gymnasium rules

    def _ask(self, send: Callable[[], None]) -> Result:
        began = time.monotonic()
        send()
        events: Any = self._pool.wait(1)
        if isinstance(events[0], Fault):
            raise events[0].error
        self._seconds[events[0].is_reset].append(time.monotonic() - began)
        return events[0]

    def _reset(self, slot: int, seed: int) -> Result:
        return self._ask(lambda: self._pool.reset(slot, seed, self._pool.settings.reset_options))

    def _step(self, slot: int, action: Any) -> Result:
        return self._ask(lambda: self._pool.step([slot], Rows.of(action, "action")))

    def _random_action(self, result: tuple[Any, ...]) -> object:
        return random_action(self._spaces, result, obeys_masks=self._pool.settings.action_masks)

    def _values(self) -> str:
        self._spaces.action.seed(0)
        result = self._reset(0, 1)
        self._seconds[True].clear()  # That one included the start.
        while True:
            value = result.value()
            self._reference.append(value)
            if bad := find_non_finite(Batch([result]), allow_infinite_observations=True):
                raise _FailedError(
                    f"{bad[0]} after {len(self._actions)} steps. Return finite numbers, or raise an error"
                )
            if problem := next(_outside(self._spaces.observation, value[0], "observation"), None):
                raise _FailedError(f"{problem}. Widen the space, or clip the value")
            if self._spaces.multi_agent and not result.is_reset and EVERYONE not in value[2]:
                raise _FailedError('terminated has no "__all__". Add it, true once the episode is over')
            if result.is_reset and self._spaces.ends_episode(value):
                raise _FailedError("a reset came back with a flag set. Send both as false")
            if self._spaces.ends_episode(value) or len(self._actions) >= self._steps:
                return f"{len(self._actions)} random steps fit the spaces"
            self._actions.append(self._random_action(value))
            result = self._step(0, self._actions[-1])

    def _replay(self, between: Callable[[int], None]) -> int | None:
        """The first step that differs from the reference, if any."""
        if len(self._reference) != len(self._actions) + 1:
            raise _SkippedError("no episode could be run")
        for step, expected in enumerate(self._reference):
            result = self._step(0, self._actions[step - 1]) if step else self._reset(0, 1)
            if not data_equivalence(result.value()[:4], expected[:4]):
                return step
            between(step)
        return None

    def _seeding(self) -> str:
        if (step := self._replay(lambda step: None)) is not None:
            raise _FailedError(
                f"the same seed and actions gave another result at step {step}. Seed every generator in reset(), "
                "as with super().reset(seed=seed) and self.np_random, and clear all state there"
            )
        self._repeats = True
        return "the same seed and actions repeat an episode"

    def _independence(self) -> str:
        if not self._repeats:
            raise _SkippedError("it takes repeatable episodes")
        other: Any = None

        def disturb(step: int) -> None:
            nonlocal other
            if other is None or self._spaces.ends_episode(other):
                other = self._reset(1, 2 + step).value()
            other = self._step(1, self._random_action(other)).value()

        if (step := self._replay(disturb)) is not None:
            raise _FailedError(
                f"running a second instance changed the first one's step {step}. Give each its own state, files and "
                "ports (see REMOTE_SIM_INSTANCE), and do not pack them with --per-process"
            )
        return "a second instance changes nothing in the first"

    def _times(self) -> str:
        if not all(self._seconds.values()):
            raise _SkippedError("too little could be run")
        return "; ".join(
            f"{name} median {np.median(seconds) * 1000:.3g} ms, slowest {max(seconds) * 1000:.3g} ms"
            for name, seconds in (("step", self._seconds[False]), ("reset", self._seconds[True]))
        )

    def _close(self) -> str:
        for slot in self._pool.slots:
            self._pool.release(slot.index)
        deadline = time.monotonic() + 3 * _PROMPT_S
        while self._pool.held and time.monotonic() < deadline:
            self._pool.poll(0.05)
        if self._pool.held:
            self._pool.start_over()
            raise _FailedError("a close was not answered. List the instance in Reply.closed")
        return "instances are closed on request"

    # The protocol's rules, on streams of their own

    @contextlib.contextmanager
    def _stream(self) -> Iterator[_Stream]:
        address = self._pool.servers.connect()[0].address
        stream = _Stream(address, self._pool)
        try:
            stream.wait(lambda: stream.link.heartbeat, _PROMPT_S, "no heartbeat came. Send one as a stream opens")
            yield stream
        finally:
            stream.close()

    def _heartbeats(self) -> str:
        with self._stream() as stream:
            for _ in range(2):
                stream.await_heartbeat()
            if not stream.load().capacity:
                raise _FailedError("the heartbeat's capacity is 0. Fill in Heartbeat.load")
        return "at least one a second"

    def _refuses(self, spoil: Callable[[pb.Request], list[pb.Request]], what: str) -> str:
        rows = Rows.of(own_form(self._spaces.action, self._spaces.action.sample(), "action"))
        step = pb.Request(steps=[pb.Steps(instances=[1], form=rows.layout.form, rows=rows.data)])
        with self._stream() as stream:
            stream.open()
            for request in spoil(step):
                stream.replies.clear()
                stream.link.send(request)
                stream.wait(lambda: stream.error or stream.replies, stream.limit_s, f"no answer to {what}")
            if not isinstance(stream.error, ProtocolError):
                seen = f"it ended with: {stream.error}" if stream.error else "it was answered"
                raise _FailedError(f"{what} must end the stream with INVALID_ARGUMENT, but {seen}")
        return "refused"

    def _freed_with_stream(self) -> str:
        with self._stream() as watcher:
            with self._stream() as stream:
                stream.open()
                for _ in range(2):
                    watcher.await_heartbeat()
                if not (used := watcher.load().used):
                    raise _FailedError("an open instance is not counted. Count it in Load.used")
            advice = "an instance outlived its stream. Free a stream's instances however it ends"
            watcher.wait(lambda: watcher.load().used < used, 3 * _PROMPT_S, advice)
        return "instances go when their stream does"


class _Stream:
    def __init__(self, address: str, pool: Pool) -> None:
        self._inbox = Inbox()
        self._setup, self.link = pool.servers.setup, ServerConnection(address, pool.servers.dialer, self._inbox)
        self.limit_s = pool.settings.start_timeout_s or pool.settings.hang_timeout_s
        self.replies: list[pb.Reply] = []
        self.error: Exception | None = None

    def load(self) -> pb.Load:
        assert self.link.heartbeat
        return self.link.heartbeat.load

    def wait(self, condition: Callable[[], Any], seconds: float, advice: str) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.error or time.monotonic() > deadline:
                raise _FailedError(f"{advice} ({self.error})" if self.error else advice)
            for _, news, _ in self._inbox.take(0.02):
                if isinstance(news, Exception):
                    self.error = news
                elif news.results or news.opened or news.failures:  # A refusal may close instances first.
                    self.replies.append(news)

    def close(self) -> None:
        self.link.close()
        self._inbox.close()

    def await_heartbeat(self) -> None:
        last = self.link.heartbeat
        self.wait(lambda: self.link.heartbeat is not last, 3 * HEARTBEAT_S, "heartbeats stopped. Send one every second")

    def open(self) -> None:
        with contextlib.suppress(_FailedError):  # The previous test's instance may still be closing.
            self.wait(lambda: self.link.free > 0, _PROMPT_S, "")
        self.link.send(pb.Request(opens=[pb.Open(instance=1, setup=self._setup)]))
        self.wait(lambda: self.replies, self.limit_s, "an Open was not answered. Reply with Opened")
        if self.replies[0].failures:
            raise _SkippedError(f"no instance could be opened: {self.replies[0].failures[0].message}")


def _too_long(step: pb.Request) -> list[pb.Request]:
    step.steps[0].rows += b"\0"
    return [pb.Request(resets=[pb.Reset(instance=1)]), step]


def _for_stranger(step: pb.Request) -> list[pb.Request]:
    step.steps[0].instances[0] = 99
    return [step]


def random_action(of: Spaces, result: tuple[Any, ...], *, obeys_masks: bool = True) -> object:
    """A random action for a result, which respects an action mask in its observation or info."""

    def sample(space: spaces.Space, observation: object, info: object) -> object:
        mask = find_mask(observation, info) if obeys_masks and has_choices(space) else None
        return space.sample() if mask is None else sample_legal(space, legal_choices(space, mask))

    observation, *_, info = result
    if not of.multi_agent:
        return sample(of.action, observation, info)
    return {agent: sample(of.action[agent], own, (info or {}).get(agent)) for agent, own in of_actors(result).items()}


def _outside(space: Any, value: Any, path: str) -> Iterator[str]:
    if isinstance(space, spaces.Dict):
        for key in [key for key in space.spaces if key in value]:
            yield from _outside(space[key], value[key], inside(path, key))
    elif isinstance(space, spaces.Tuple):
        for index, member in enumerate(space):
            yield from _outside(member, value[index], inside(path, index))
    elif not space.contains(own_form(space, value, path)):
        yield f"{path} is {np.array2string(np.asarray(value, object), threshold=12)}, outside {space}"
