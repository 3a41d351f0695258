"""A socket straight from a client to a worker process, when both are one user's on one Linux machine.

A step on the stream passes ten threads, and on a lane two. A lane takes a message whole and at
once, or not at all. What it refuses goes on the stream, so neither side ever waits or buffers.
"""

from __future__ import annotations

import contextlib
import os
import re
import secrets
import socket
import struct
import sys

from sim_protocol.limits import MAX_LANE_MESSAGE_BYTES

_NAME = "\0remote-sim-lane-"
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


class Lane:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection

    def send(self, message: bytes) -> bool:
        try:
            return len(message) <= MAX_LANE_MESSAGE_BYTES and self.socket.send(message, socket.MSG_NOSIGNAL) > 0
        except OSError:
            return False

    def receive(self) -> bytes:
        """For a lane that is ready to be read. Empty once it is closed."""
        try:
            return self.socket.recv(MAX_LANE_MESSAGE_BYTES)
        except ConnectionResetError:  # The peer left a message unread. What it had sent is still there.
            return self.receive()
        except OSError:
            return b""


class LaneOffer:
    """The worker's side, until its client has had the chance to connect."""

    def __init__(self) -> None:
        self.key, self._listener = secrets.token_hex(16), _new_socket()
        self._listener.bind(_NAME + self.key)
        self._listener.listen(1)

    def settle(self) -> Lane | None:
        with self._listener, contextlib.suppress(BlockingIOError):
            while not _is_own(connection := self._listener.accept()[0]):
                connection.close()
            return Lane(connection)
        return None


def connect_lane(key: str) -> Lane | None:
    """The client's side. None if the server is in a container, or is another user's."""
    if sys.platform != "linux" or not re.fullmatch(r"[0-9a-f]{32}", key):
        return None
    with contextlib.suppress(OSError), _new_socket() as connection:
        # Half of the descriptors are left to the program that this runs in.
        if connection.fileno() < os.sysconf("SC_OPEN_MAX") // 2:
            connection.connect(_NAME + key)
            if _is_own(connection):
                return Lane(socket.socket(fileno=connection.detach()))
    return None


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _is_own(connection: socket.socket) -> bool:
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return bool(_CREDENTIALS.unpack(credentials)[1] == os.geteuid())
