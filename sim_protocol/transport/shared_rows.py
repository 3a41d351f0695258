"""Shared memory for large rows, between workers and their reader on the same Linux machine.

The reader, which is a client or the relay, owns one block, with a region for each instance.
A worker writes each row there once, and sends only where it starts. A region has two halves that
are written in turn, so a row stays whole until the next but one.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import re
import secrets
import sys
import weakref

from gymnasium import Space, spaces

from sim_protocol.spaces.walk import leaves_of
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import LENT_BYTES, Chunks

if sys.platform == "linux":
    import fcntl

_NAME = "remote-sim-rows-"
# Some builds of Python lack these, conda's among them.
_IS_POSSIBLE = sys.platform == "linux" and hasattr(os, "memfd_create") and hasattr(fcntl, "F_GET_SEALS")


def large_row_bytes(space: Space) -> int:
    """What an observation of that space takes, or 0 if that is too little for shared memory to be worth it."""
    size = sum(leaf.low.nbytes for leaf in leaves_of(space) if isinstance(leaf, spaces.Box))
    return size if size >= LENT_BYTES else 0


class SharedBlock:
    """The reader's side. Pages that no row has touched cost no memory."""

    def __init__(self, regions: int, half_bytes: int) -> None:
        self.regions = regions
        self._half_bytes = half_bytes
        self._key = secrets.token_hex(16)
        self._descriptor = os.memfd_create(_NAME + self._key, os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
        weakref.finalize(self, os.close, self._descriptor)
        os.ftruncate(self._descriptor, regions * 2 * half_bytes)
        fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
        self._memory = memoryview(mmap.mmap(self._descriptor, 0))

    @classmethod
    def create(cls, regions: int, row_bytes: int) -> SharedBlock | None:
        """A block for rows of up to that size, or None where there can be none."""
        pages = -(-row_bytes // mmap.ALLOCATIONGRANULARITY)
        with contextlib.suppress(OSError):
            return cls(regions, pages * mmap.ALLOCATIONGRANULARITY) if _IS_POSSIBLE else None
        return None

    def offer(self, index: int) -> pb.Region:
        """What a worker needs to map one region."""
        path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        return pb.Region(path=path, key=self._key, offset=index * 2 * self._half_bytes, half_bytes=self._half_bytes)

    def region(self, index: int) -> memoryview:
        """One region's memory."""
        return self._memory[index * 2 * self._half_bytes :][: 2 * self._half_bytes]


class RegionWriter:
    """The worker's side."""

    def __init__(self, memory: mmap.mmap, starts_in_second_half: bool) -> None:
        self._memory = memory
        self._half_bytes = len(memory) // 2
        self._offset = 0 if starts_in_second_half else self._half_bytes  # of the row before

    @classmethod
    def open(cls, offer: pb.Region) -> RegionWriter | None:
        """Maps the region. None if the client is in another container, or is another user's."""
        if not _IS_POSSIBLE or not re.fullmatch(r"/proc/\d+/fd/\d+", offer.path):
            return None
        # The name keeps a client from pointing at any other file. The seal keeps it from being cut short.
        name = f"/memfd:{_NAME}{offer.key} (deleted)"
        with contextlib.suppress(OSError, ValueError, OverflowError):
            if os.readlink(offer.path) != name:
                return None
            with open(offer.path, "r+b") as file:
                if file.fileno() >= os.sysconf("SC_OPEN_MAX") // 2:  # Each map keeps one, and simulators need theirs.
                    return None
                is_same = os.readlink(f"/proc/self/fd/{file.fileno()}") == name
                if is_same and fcntl.fcntl(file, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK and offer.half_bytes:
                    memory = mmap.mmap(file.fileno(), 2 * offer.half_bytes, offset=offer.offset)
                    return cls(memory, offer.starts_in_second_half)
        return None

    def write(self, chunks: Chunks, size: int) -> int | None:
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
