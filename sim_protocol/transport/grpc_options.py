"""The gRPC settings and names that both sides share."""

from __future__ import annotations

import numpy as np

from sim_protocol.limits import MAX_MESSAGE_BYTES

SERVICE = "sim_protocol.v1.Simulator"

GRPC_OPTIONS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    ("grpc.max_send_message_length", MAX_MESSAGE_BYTES),
    # A frame then crosses in one piece, without waiting for flow control to warm up.
    ("grpc.http2.max_frame_size", 4 << 20),
    ("grpc.http2.lookahead_bytes", 8 << 20),
    ("grpc.http2.bdp_probe", 0),
    ("grpc.enable_channelz", 0),
]


def keep_large_buffers() -> None:
    """Makes glibc reuse frame-sized buffers, which halves the cost of moving one.

    It maps and unmaps each large buffer until it has seen a larger one freed (mallopt(3)).
    """
    np.empty(30 << 20, np.uint8)
