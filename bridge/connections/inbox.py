"""Where replies reach a pool's thread: from the threads that read streams, and from lanes."""

from __future__ import annotations

import contextlib
import queue
import selectors
import socket
from typing import Any, Iterator, Tuple

from sim_protocol.errors import ProtocolError
from sim_protocol.lanes import Lane
from sim_protocol.transport.reply_blocks import parse_reply

# The link, then a reply with its blocks of rows, or the error that ends the link.
News = Tuple[Any, Any, Any]


class Inbox:
    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[News] = queue.SimpleQueue()
        self._lanes: set[Lane] = set()
        self._selector, self._is_selecting = selectors.DefaultSelector(), False
        self._bell, self._bell_button = socket.socketpair()
        self._bell_button.setblocking(False)
        self._selector.register(self._bell, selectors.EVENT_READ)

    def put(self, link: Any, news: Any, blocks: Any = None) -> None:
        """The one method for other threads."""
        self._queue.put((link, news, blocks))
        if self._is_selecting:
            with contextlib.suppress(OSError):
                self._bell_button.send(b"!")

    def watch(self, link: Any, key: str, lane: Lane) -> None:
        self._selector.register(lane.socket, selectors.EVENT_READ, (link, key, lane))
        self._lanes.add(lane)

    def drop(self, lane: Lane) -> None:
        if lane in self._lanes:
            self._lanes.remove(lane)
            self._selector.unregister(lane.socket)
            lane.socket.close()

    def take(self, timeout_s: float) -> Iterator[News]:
        """Waits for something to come, then gives all that has."""
        queued = self._queue
        if self._lanes:
            self._is_selecting = True
            ready = self._selector.select(timeout_s if queued.empty() else 0)
            self._is_selecting = False
            yield from self._read(ready)
            count = queued.qsize()
            if count:  # A worker's last results go before the stream's news of its end.
                yield from self.empty_lanes()
        else:
            try:
                first = queued.get(timeout=timeout_s)
            except queue.Empty:
                return
            first[0].taken += 1
            yield first
            count = queued.qsize()
        for _ in range(count):
            news = queued.get()
            news[0].taken += 1
            yield news

    def empty_lanes(self) -> Iterator[News]:
        while self._lanes and (ready := self._selector.select(0)):
            yield from self._read(ready)

    def _read(self, ready: list[Any]) -> Iterator[News]:
        for entry, _ in ready:
            if entry.data is None:
                self._bell.recv(4096)
                continue
            link, key, lane = entry.data
            if message := lane.receive():
                try:
                    yield (link, *parse_reply(message))
                except ProtocolError as violation:
                    yield link, ProtocolError(f"{link.address}: {violation}"), None
            else:  # The worker has ended, and the stream will say why.
                link.lanes.pop(key, None)
                self.drop(lane)

    def close(self) -> None:
        for closable in (self._selector, self._bell, self._bell_button):
            closable.close()
