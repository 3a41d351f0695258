"""The gRPC settings and names that both sides share."""

from __future__ import annotations

import ipaddress
import os
from pathlib import Path

import numpy as np

from sim_protocol.errors import ConfigError
from sim_protocol.limits import MAX_MESSAGE_BYTES

SERVICE = "sim_protocol.v1.Simulator"
TOKEN_VARIABLE = "REMOTE_SIM_TOKEN"
# Set for a server that a client started: it ends when its standard input does.
OWNER_VARIABLE = "REMOTE_SIM_OWNER"
# Starts the line that a server prints, with its address, once it listens.
READY_LINE = "listening on "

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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def join_address(host: str, port: int | str) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def read_file(path: str, what: str) -> bytes:
    try:
        return Path(path).expanduser().read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read the {what} {path}: {error.strerror}") from None


def read_token(file: str | None) -> str | None:
    if file:
        token = read_file(file, "token file").decode("utf-8-sig", "replace").strip()
        if not token:
            raise ConfigError(f"the token file {file} is empty")
    else:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
    # Checked here because gRPC's own complaint would quote the token.
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"the token in {file or TOKEN_VARIABLE} must be one line of ASCII text, saved as UTF-8")
    return token or None
