"""Tests a server against the protocol's rules, on streams of their own."""

from __future__ import annotations

import contextlib
import time
from typing import Callable, Iterator

from bridge.connections.inbox import Inbox
from bridge.connections.server_connection import ServerConnection
from bridge.pool.pool import Pool
from bridge.tools.findings import FailedError, SkippedError
from sim_protocol.errors import ProtocolError
from sim_protocol.limits import HEARTBEAT_S
from sim_protocol.spaces.conform import own_form
from sim_protocol.transport.reply_blocks import ParsedReply
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import Rows

_PROMPT_S = 5.0


class ProtocolRules:
    """Each public method is a test, which returns what it found or raises."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._spaces = pool.spaces

    def step_before_reset(self) -> str:
        return self._refuses(lambda step: [step], "a step before the first reset")

    def wrong_size(self) -> str:
        return self._refuses(_too_long, "rows whose size disagrees with their form")

    def unknown_instance(self) -> str:
        return self._refuses(_for_stranger, "a step for an instance that was never opened")

    @contextlib.contextmanager
    def _stream(self) -> Iterator[_Stream]:
        address = self._pool.servers.connect()[0].address
        stream = _Stream(address, self._pool)
        try:
            stream.wait(lambda: stream.server.heartbeat, _PROMPT_S, "no heartbeat came. Send one as a stream opens")
            yield stream
        finally:
            stream.close()

    def heartbeats(self) -> str:
        with self._stream() as stream:
            for _ in range(2):
                stream.await_heartbeat()
            if not stream.load().capacity:
                raise FailedError("the heartbeat's capacity is 0. Fill in Heartbeat.load")
        return "at least one a second"

    def _refuses(self, spoil: Callable[[pb.Request], list[pb.Request]], what: str) -> str:
        rows = Rows.of(own_form(self._spaces.action, self._spaces.action.sample(), "action"))
        step = pb.Request(steps=[pb.Steps(instances=[1], form=rows.layout.form, rows=bytes(rows.data))])
        with self._stream() as stream:
            stream.open()
            for request in spoil(step):
                stream.replies.clear()
                stream.server.send(request)
                stream.wait(lambda: stream.error or stream.replies, stream.limit_s, f"no answer to {what}")
            if not isinstance(stream.error, ProtocolError):
                seen = f"it ended with: {stream.error}" if stream.error else "it was answered"
                raise FailedError(f"{what} must end the stream with INVALID_ARGUMENT, but {seen}")
        return "refused"

    def freed_with_stream(self) -> str:
        with self._stream() as watcher:
            with self._stream() as stream:
                stream.open()
                for _ in range(2):
                    watcher.await_heartbeat()
                if not (used := watcher.load().used):
                    raise FailedError("an open instance is not counted. Count it in Load.used")
            advice = "an instance outlived its stream. Free a stream's instances however it ends"
            watcher.wait(lambda: watcher.load().used < used, 3 * _PROMPT_S, advice)
        return "instances go when their stream does"


class _Stream:
    def __init__(self, address: str, pool: Pool) -> None:
        self._inbox = Inbox()
        self._setup = pool.servers.setup
        self.server = ServerConnection(address, pool.servers.dialer, self._inbox)
        self.limit_s = pool.settings.start_timeout_s or pool.settings.hang_timeout_s
        self.replies: list[pb.Reply] = []
        self.error: Exception | None = None

    def load(self) -> pb.Load:
        assert self.server.heartbeat
        return self.server.heartbeat.load

    def wait(self, condition: Callable[[], object], seconds: float, advice: str) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            if self.error or time.monotonic() > deadline:
                raise FailedError(f"{advice} ({self.error})" if self.error else advice)
            for _, news in self._inbox.take(0.02):
                if isinstance(news, Exception):
                    self.error = news
                elif isinstance(news, ParsedReply) and (news.blocks or news.reply.opened or news.reply.failures):
                    self.replies.append(news.reply)  # Not others, since a refusal may close instances first.

    def close(self) -> None:
        self.server.close()
        self._inbox.close()

    def await_heartbeat(self) -> None:
        last = self.server.heartbeat
        self.wait(
            lambda: self.server.heartbeat is not last, 3 * HEARTBEAT_S, "heartbeats stopped. Send one every second"
        )

    def open(self) -> None:
        with contextlib.suppress(FailedError):  # The previous test's instance may still be closing.
            self.wait(lambda: self.server.free > 0, _PROMPT_S, "")
        self.server.send(pb.Request(opens=[pb.Open(instance=1, setup=self._setup)]))
        self.wait(lambda: self.replies, self.limit_s, "an Open was not answered. Reply with Opened")
        if self.replies[0].failures:
            raise SkippedError(f"no instance could be opened: {self.replies[0].failures[0].message}")


def _too_long(step: pb.Request) -> list[pb.Request]:
    step.steps[0].rows += b"\0"
    return [pb.Request(resets=[pb.Reset(instance=1)]), step]


def _for_stranger(step: pb.Request) -> list[pb.Request]:
    step.steps[0].instances[0] = 99
    return [step]
