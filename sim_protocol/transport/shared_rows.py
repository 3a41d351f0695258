"""Shared memory for an instance's large rows, when its client is on the same Linux machine.

gRPC copies a camera frame six times on its way. From a region, the client copies it once. A region
has two halves that are written in turn, so a row stays whole until the next but one.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import secrets
import sys
from typing import Any

from gymnasium import spaces

from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import LENT_BYTES

_NAME = "remote-sim-rows-"


class Region:
    """The worker's side."""

    def __init__(self, half_bytes: int) -> None:
        import fcntl

        key, self._half_bytes, self._offset = secrets.token_hex(16), half_bytes, 0
        self._descriptor = os.memfd_create(_NAME + key, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        os.ftruncate(self._descriptor, 2 * half_bytes)
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = mmap.mmap(self._descriptor, 2 * half_bytes)
        self.offer = pb.Region(path=f"/proc/{os.getpid()}/fd/{self._descriptor}", key=key)

    @classmethod
    def for_space(cls, space: Any) -> Region | None:
        size = _bytes_in(space)
        # With room for an info, or for wider types than the space's. Untouched pages cost nothing.
        return cls(8 * size) if size >= LENT_BYTES and hasattr(os, "memfd_create") else None

    def write(self, chunks: list[Any], size: int) -> int | None:
        """Returns where the row starts, or None if it does not fit."""
        if size > self._half_bytes:
            return None
        self._offset = self._half_bytes - self._offset
        self._memory.seek(self._offset)
        for chunk in chunks:
            self._memory.write(chunk)
        return self._offset

    def close(self) -> None:
        self._memory.close()
        os.close(self._descriptor)


def map_region(offer: pb.Region) -> memoryview | None:
    """The client's side. None if the server is in a container, or is another user's."""
    if sys.platform != "linux" or not re.fullmatch(r"/proc/\d+/fd/\d+", offer.path):
        return None
    import fcntl

    with contextlib.suppress(OSError, ValueError):
        # The name keeps a server from pointing at any other file. The seal keeps it from being cut short.
        if os.readlink(offer.path) == f"/memfd:{_NAME}{offer.key} (deleted)":
            with open(offer.path, "rb") as file:
                if fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
                    return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    return None


def _bytes_in(space: Any) -> int:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        return sum(map(_bytes_in, space.spaces.values() if isinstance(space, spaces.Dict) else space.spaces))
    return int(space.low.nbytes) if isinstance(space, spaces.Box) else 0
