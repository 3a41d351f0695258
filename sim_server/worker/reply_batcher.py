"""Gathers a worker's results into batches, and sends them before they keep anyone waiting."""

from __future__ import annotations

import os
from time import perf_counter, process_time
from typing import Any

from sim_protocol.errors import SURVIVED, InvalidValueError
from sim_protocol.spaces.conform import Conformance
from sim_protocol.transport import reply_blocks
from sim_protocol.transport.shared_rows import Region
from sim_protocol.v1.simulator_pb2 import Failure, Reply
from sim_protocol.values.flatten import LENT_BYTES, flatten, prune
from sim_protocol.values.layout import Layout, layout_of
from sim_protocol.values.rows import Rows
from sim_server.channel import Receipt, WorkerEnd

_HOLD_S = 0.002
# A call this long may have run a solver in a process of its own.
_SOLVER_S = 0.002
_COMPRESS_FROM_BYTES = 8 << 10
_BLOCKS_BETWEEN_TRIES = 64


class _Batch:
    __slots__ = ("chunks", "instances", "layout", "seconds")

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.instances: list[int] = []
        self.seconds: list[float] = []
        self.chunks: list[Any] = []


class ReplyBatcher:
    def __init__(self, channel: WorkerEnd) -> None:
        self._channel = channel
        self.may_compress = False
        self.regions: dict[int, Region] = {}  # of the instances whose client has mapped theirs
        self._blocks_until_try = 0
        self._cpu_s = process_time()
        self._children_cpu_s = 0.0
        self._reported: set[str] = set()
        self.reply, self.receipt = Reply(), Receipt.empty()
        self._batches: dict[tuple[Any, ...], _Batch] = {}
        self._bytes, self._due = 0, 0.0

    def add_result(
        self, instance: int, result: tuple[Any, ...], is_reset: bool, began: float, conformance: Conformance
    ) -> None:
        now = perf_counter()
        chunks: list[Any] = []
        try:
            signature = flatten(result, chunks)
        except InvalidValueError:
            chunks.clear()
            signature = flatten(self._without_unsendable_info(result), chunks)
        layout = layout_of(signature)
        key = (layout.form, is_reset, conformance)
        batch = self._batches.get(key)
        if batch is None:
            batch = _Batch(layout)
            if not conformance.has_passed(layout):
                conformance.check_results(Rows(layout, b"".join(chunks), 1))
            self._batches[key] = batch
            self._due = self._due or began + _HOLD_S
        batch.instances.append(instance)
        batch.seconds.append(now - began)
        batch.chunks += chunks
        self._bytes += batch.layout.size
        # The size rule also sends lent arrays before the simulator can overwrite them.
        if now >= self._due or self._bytes >= LENT_BYTES:
            self.flush()

    def _without_unsendable_info(self, result: tuple[Any, ...]) -> tuple[Any, ...]:
        for name, part in zip(("observation", "reward", "terminated", "truncated"), result):
            Rows.of(part, name)
        dropped: dict[str, str] = {}
        info = prune(result[4], "info", dropped)
        for path in dropped.keys() - self._reported:
            if len(self._reported) < 100:  # Keys may be made up anew on every step.
                self._reported.add(path)
                self.reply.notices.append(f"{path} is left out: {dropped[path]}")
        return (*result[:4], info)

    def add_failure(self, instance: int, cause: Failure.Cause, message: str) -> None:
        message = message[-20_000:].encode(errors="backslashreplace").decode()
        self.reply.failures.add(instance=instance, cause=cause, message=message)
        self.receipt.faults.append((instance, cause, message))
        (self.receipt.answered if cause in SURVIVED else self.receipt.gone).append(instance)

    def flush(self) -> None:
        chunks: list[Any] = []
        reply, receipt = self.reply, self.receipt
        for (_, is_reset, _), batch in self._batches.items():
            instances, cpu_before, self._cpu_s = batch.instances, self._cpu_s, process_time()
            cpu_s = self._cpu_s - cpu_before
            if batch.seconds[0] > _SOLVER_S:
                cpu_s += self._take_children_cpu_s()
            results = reply.results.add(
                instances=instances, form=batch.layout.form, seconds=batch.seconds, cpu_seconds=cpu_s
            )
            block, size = batch.chunks, batch.layout.size * len(instances)
            region = self.regions.get(instances[0]) if len(instances) == 1 else None
            if region and (offset := region.write(block, size)) is not None:
                results.region_offset, block, size = offset, [], 0
            elif self.may_compress and (packed := self._compressed(block, size)):
                results.lz4, block, size = True, [packed], len(packed)
            chunks += (reply_blocks.block_header(size), *block)
            receipt.answered.extend(instances)
            if is_reset:
                results.reset = True
            else:
                receipt.step_seconds.extend(batch.seconds)
        if receipt.answered or receipt.gone:
            chunks.append(reply.SerializeToString())
            if not receipt.faults and self._channel.send_on_lane(chunks):
                receipt.answered.clear()  # The rest goes with the next receipt.
            else:
                self._send(chunks)
            self._batches.clear()
            self.reply, self._bytes, self._due = Reply(), 0, 0.0

    def forget_cpu_time(self) -> None:
        """Keeps what has been computed so far, as for a constructor, out of the next results."""
        self._cpu_s = process_time()
        self._take_children_cpu_s()

    def _take_children_cpu_s(self) -> float:
        times = os.times()
        before = self._children_cpu_s
        self._children_cpu_s = times.children_user + times.children_system
        return self._children_cpu_s - before

    def report(self) -> None:
        """Tells the server of the steps that passed it by."""
        self._send([])

    def _send(self, chunks: list[Any]) -> None:
        self._channel.send(self.receipt, chunks)
        self.receipt = Receipt.empty()

    def _compressed(self, chunks: list[Any], size: int) -> bytes | None:
        if size < _COMPRESS_FROM_BYTES:
            return None
        self._blocks_until_try -= 1
        if self._blocks_until_try > 0:
            return None
        packed = reply_blocks.compress(b"".join(chunks))
        if len(packed) < 0.7 * size:
            return packed
        self._blocks_until_try = _BLOCKS_BETWEEN_TRIES
        return None
