"""Gathers a worker's results into batches, and sends them before they keep anyone waiting."""

from __future__ import annotations

import os
from time import monotonic, process_time

from sim_protocol.errors import InvalidValueError
from sim_protocol.limits import MAX_PARTS_IN_VALUE
from sim_protocol.spaces.conform import Conformance
from sim_protocol.transport import reply_blocks
from sim_protocol.transport.shared_rows import RegionWriter
from sim_protocol.v1.simulator_pb2 import Answer, Failure, Reply
from sim_protocol.values.flatten import LENT_BYTES, Chunks, flatten_result, prune
from sim_protocol.values.layout import Layout, layout_of
from sim_protocol.values.plain import to_numbers
from sim_protocol.values.rows import Rows
from sim_server.status_page import StatusPage
from sim_server.worker.connections import Connections
from sim_server.worker.surroundings import count_writes

_HOLD_S = 0.002
# A call this long may have run a solver in a process of its own.
_SOLVER_S = 0.002
_COMPRESS_FROM_BYTES = 8 << 10
_BLOCKS_BETWEEN_TRIES = 64
# Keys may be made up anew on every step.
_MOST_NOTICES = 100
_FIRST_RESULTS = 4


class _Batch:
    """Results of one form."""

    __slots__ = ("chunks", "instances", "is_reset", "layout", "region_offset", "seconds")

    def __init__(self, layout: Layout, is_reset: bool, region_offset: int | None) -> None:
        self.layout = layout
        self.region_offset = region_offset  # set if the rows are in shared memory, and not in `chunks`
        self.is_reset = is_reset
        self.instances: list[int] = []
        self.seconds: list[float] = []
        self.chunks: Chunks = []


class ReplyBatcher:
    """Everything that a worker sends on its data connection passes through here."""

    def __init__(self, connections: Connections, page: StatusPage) -> None:
        self._connections = connections
        self._page = page
        self.may_compress = False
        self.regions: dict[int, RegionWriter] = {}  # by instance
        self._blocks_until_try = 0
        self._cpu_s = process_time()
        self._children_cpu_s = 0.0
        self._writes = count_writes()
        self._looks_at_writes = _FIRST_RESULTS
        self._noticed: set[str] = set()
        self._reply = Reply()
        self._batches: dict[tuple[Layout, bool, int | None], _Batch] = {}
        self._bytes = 0
        self._due = 0.0  # 0 while nothing waits

    def add_result(self, instance: int, result: tuple, is_reset: bool, began: float, conformance: Conformance) -> None:
        """Raises an InvalidValueError, and adds nothing, if the result cannot be sent or does not fit its space."""
        now = monotonic()
        chunks: Chunks = []
        try:
            signature = flatten_result(result, chunks)
        except InvalidValueError:
            chunks.clear()
            signature = flatten_result(self._without_unsendable_info(result), chunks)
        try:
            layout = layout_of(signature)
        except InvalidValueError as error:
            raise InvalidValueError(f"the result, with its info, cannot be sent: {error}") from None
        if layout is not conformance.latest_result:
            row = b"" if conformance.has_passed(layout) else b"".join(chunks)
            conformance.check_results(Rows(layout, row, 1))
        region = self.regions.get(instance) if self.regions else None
        offset = region.write(chunks, layout.size) if region and not self._is_compression_due() else None
        batch = self._batches.get((layout, is_reset, offset))
        if batch is None:
            batch = self._batches[layout, is_reset, offset] = _Batch(layout, is_reset, offset)
            self._bytes += len(layout.form)
            self._due = self._due or began + _HOLD_S
        batch.instances.append(instance)
        batch.seconds.append(now - began)
        if offset is None:
            batch.chunks += chunks
            self._bytes += layout.size
        self._bytes += layout.root.parts  # They may take no bytes, but a batch has a limit on them too.
        # The size rule also sends lent arrays before the simulator can overwrite them.
        if now >= self._due or self._bytes >= LENT_BYTES:
            self.flush()

    def _without_unsendable_info(self, result: tuple) -> tuple:
        for name, part in zip(("observation", "reward", "terminated", "truncated"), result):
            Rows.of(part, name, to_numbers)
        dropped: dict[str, str] = {}
        info = prune(result[4], "info", dropped)
        for path, reason in dropped.items():
            if f"{MAX_PARTS_IN_VALUE:,}" in reason:  # Too much data is a failure, since it would be missed.
                raise InvalidValueError(f"{path} cannot be sent: {reason}")
            if path not in self._noticed and len(self._noticed) < _MOST_NOTICES:
                self._noticed.add(path)
                notice = f"{path} is left out: {reason}"
                self._reply.notices.append(notice.encode(errors="backslashreplace").decode())
        return (*result[:4], info)

    def add_answer(self, answer: Answer) -> None:
        self._reply.answers.append(answer)
        self._due = monotonic()
        self.flush()

    def add_failure(self, failure: Failure) -> None:
        self._reply.failures.append(failure)
        self._due = monotonic()
        self.flush()

    def flush(self) -> None:
        """Sends what waits. From here on, a crash is no longer the last call's."""
        if not self._due:
            return
        chunks: Chunks = []
        size = 0
        for batch in self._batches.values():
            size += self._add_block(batch, chunks)
        message = self._reply.SerializeToString()
        chunks.append(message)
        self._reply = Reply()
        self._batches.clear()
        self._bytes = 0
        self._due = 0.0
        self._page.end_call()
        self._connections.send(chunks, size + len(message))

    def _add_block(self, batch: _Batch, chunks: Chunks) -> int:
        """Adds a batch to the reply, and its rows to the chunks. Returns the bytes that these take."""
        instances = batch.instances
        cpu_before = self._cpu_s
        self._cpu_s = process_time()
        cpu_s = self._cpu_s - cpu_before
        if batch.seconds[0] > _SOLVER_S:
            cpu_s += self._take_children_cpu_s()
        results = self._reply.results.add(
            instances=instances, form=batch.layout.form, seconds=batch.seconds, cpu_seconds=cpu_s
        )
        if self._looks_at_writes:
            self._looks_at_writes -= 1
            results.has_written = count_writes() != self._writes
        if batch.is_reset:
            results.reset = True
        else:
            self._page.add_steps(batch.seconds)
        block = batch.chunks
        size = batch.layout.size * len(instances)
        if batch.region_offset is not None:
            results.region_offset = batch.region_offset
            size = 0
        elif size >= _COMPRESS_FROM_BYTES and self._is_compression_due() and (packed := self._compressed(block, size)):
            results.lz4 = True
            block = [packed]
            size = len(packed)
        header = reply_blocks.block_header(size)
        chunks.append(header)
        chunks += block
        return len(header) + size

    def forget_cpu_time(self) -> None:
        """Keeps what has been computed so far, as for a constructor, out of the next results."""
        self._cpu_s = process_time()
        self._take_children_cpu_s()

    def _take_children_cpu_s(self) -> float:
        times = os.times()
        before = self._children_cpu_s
        self._children_cpu_s = times.children_user + times.children_system
        return self._children_cpu_s - before

    def _is_compression_due(self) -> bool:
        """After a block that would not shrink, the next ones are not tried."""
        self._blocks_until_try -= 1
        return self.may_compress and self._blocks_until_try <= 0

    def _compressed(self, chunks: Chunks, size: int) -> bytes | None:
        packed = reply_blocks.compress(b"".join(chunks))
        if len(packed) < 0.7 * size:
            return packed
        self._blocks_until_try = _BLOCKS_BETWEEN_TRIES
        return None
