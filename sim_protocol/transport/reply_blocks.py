"""Writes and reads the row blocks of a Reply without protobuf's copies.

Protobuf copies a `bytes` field twice each way, which is a third of the cost of a camera frame.
Serialized messages that are laid end to end read as one merged message, so the blocks can be
framed here, and a server can pass its workers' replies on without parsing them.
"""

from __future__ import annotations

from typing import NamedTuple

import lz4.block
from google.protobuf.message import DecodeError

from sim_protocol.errors import ProtocolError
from sim_protocol.limits import MAX_MESSAGE_BYTES
from sim_protocol.v1.simulator_pb2 import Reply, Results
from sim_protocol.values.flatten import LENT_BYTES, Buffer, Chunks
from sim_protocol.values.layout import parse_layout
from sim_protocol.values.rows import Rows

_LENGTH_DELIMITED = 2
_ROWS_TAG = Reply.ROWS_FIELD_NUMBER << 3 | _LENGTH_DELIMITED


class ParsedReply(NamedTuple):
    """A reply, and a block of rows for each of its results."""

    reply: Reply
    blocks: Chunks


def block_header(size: int) -> bytes:
    """What goes before a block of that size, to make it an entry of `Reply.rows`."""
    if size <= 0x7F:
        return bytes((_ROWS_TAG, size))
    header = [_ROWS_TAG]
    while size > 0x7F:
        header.append(size & 0x7F | 0x80)
        size >>= 7
    return bytes([*header, size])


def parse_reply(data: Buffer) -> ParsedReply:
    """The reply and its blocks, which are views of `data` if it is large."""
    blocks, rest = _lift_blocks(data) if len(data) >= LENT_BYTES else ([], data)
    try:
        reply = Reply.FromString(bytes(rest))
    except (DecodeError, UnicodeError) as error:
        raise ProtocolError(f"a reply is unreadable: {error}") from None
    blocks += reply.rows[:]
    if len(blocks) != len(reply.results):
        raise ProtocolError(f"a reply has {len(reply.results)} results but {len(blocks)} blocks of rows")
    return ParsedReply(reply, blocks)


def _lift_blocks(data: Buffer) -> tuple[Chunks, Buffer]:
    view = memoryview(data)
    blocks: Chunks = []
    rest = []
    at = 0
    # Stops at anything but a short tag with a length, and leaves the remainder to protobuf.
    while at < len(data) and data[at] & 0x87 == _LENGTH_DELIMITED:
        size = 0
        start = at + 1
        for shift, byte in enumerate(data[start : start + 5]):
            size |= (byte & 0x7F) << 7 * shift
            start += 1
            if byte < 0x80:
                break
        if start + size > len(data) or data[start - 1] >= 0x80:
            break
        if data[at] == _ROWS_TAG:
            blocks.append(view[start : start + size])
        else:
            rest.append(view[at : start + size])
        at = start + size
    return blocks, b"".join([*rest, view[at:]])


def compress(block: bytes) -> bytes:
    """A block as `Results.lz4` says."""
    return lz4.block.compress(block, store_size=False)


def read_results(results: Results, block: Buffer, count: int) -> Rows:
    """The rows of `count` results, which may be compressed."""
    if results.lz4:
        size = parse_layout(results.form).size * count
        if size > MAX_MESSAGE_BYTES:
            raise ProtocolError(f"a compressed block would take {size:,} bytes")
        try:
            block = lz4.block.decompress(block, uncompressed_size=size)
        except (lz4.block.LZ4BlockError, ValueError) as error:
            raise ProtocolError(f"a compressed block is unreadable: {error}") from None
    return Rows.parse(results.form, block, count)
