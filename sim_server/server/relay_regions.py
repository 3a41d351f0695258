"""Shared memory in which the relay takes large rows from its workers. A socket would cost a quarter of the speed."""

from __future__ import annotations

from sim_protocol.transport.reply_blocks import block_header, parse_reply
from sim_protocol.transport.shared_rows import SharedBlock
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import Buffer
from sim_protocol.values.layout import parse_layout

# Other instances, and larger rows, use the socket.
_REGIONS = 256
_ROW_BYTES = 32 << 20


class RelayRegions:
    """Those of one stream's instances."""

    def __init__(self) -> None:
        self._block: SharedBlock | None = None
        self._free = list(range(_REGIONS))
        self._taken: dict[int, int] = {}  # by instance

    def offer(self, opening: pb.Open) -> None:
        """Puts a region into the request for an instance whose steps will be relayed, if one is free."""
        opening.ClearField("region")
        self._block = self._block or SharedBlock.create(_REGIONS, _ROW_BYTES)
        if self._block and self._free:
            self._taken[opening.instance] = self._free.pop()
            opening.region.CopyFrom(self._block.offer(self._taken[opening.instance]))

    def give_back(self, instance: int) -> None:
        """Frees the region of an instance whose worker does not write to it, or no longer can."""
        if instance in self._taken:
            self._free.append(self._taken.pop(instance))

    def inline(self, message: Buffer) -> list[Buffer]:
        """A worker's reply as messages that hold all of their rows themselves."""
        reply, blocks = parse_reply(message)
        if not (self._block and any(results.HasField("region_offset") for results in reply.results)):
            return [message]
        messages: list[Buffer] = []
        for results, block in zip(reply.results, blocks):
            if not results.HasField("region_offset"):
                messages.append(_message(results, block))
                continue
            size = parse_layout(results.form).size
            for instance, seconds in zip(results.instances, results.seconds):
                own = pb.Results(instances=[instance], seconds=[seconds], form=results.form, reset=results.reset)
                own.cpu_seconds = results.cpu_seconds / len(results.instances)
                own.has_written = results.has_written
                region = self._block.region(self._taken[instance])
                messages.append(_message(own, region[results.region_offset :][:size]))
        reply.ClearField("results")
        reply.ClearField("rows")
        return [*messages, rest] if (rest := reply.SerializeToString()) else messages


def _message(results: pb.Results, block: Buffer) -> bytes:
    return b"".join([block_header(len(block)), block, pb.Reply(results=[results]).SerializeToString()])
