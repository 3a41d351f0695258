"""Carries a worker's data connection on the gRPC stream, for a client that has no direct one.

The server then holds the other end of that connection. It splits each request between the workers
that it concerns, and passes their replies on. It reads those only to fill in rows from shared memory.
"""

from __future__ import annotations

import socket
from collections import defaultdict
from typing import Callable, Hashable, TypeVar

from sim_protocol.errors import ProtocolError
from sim_protocol.transport.framed_socket import FramedSocket
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.flatten import Buffer
from sim_protocol.values.rows import Rows

Worker = TypeVar("Worker", bound=Hashable)

# Small replies share a message. Joining large ones would cost more than it saves.
_JOINED_BYTES = 256 << 10
# A camera frame then crosses in one piece, where the system allows so much.
_SOCKET_BYTES = 4 << 20


def open_relay() -> tuple[FramedSocket, socket.socket]:
    """The server's end of a new data connection, and the worker's."""
    ours, theirs = socket.socketpair()
    theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BYTES)
    return FramedSocket(ours), theirs


def split(request: pb.Request, worker_of: Callable[[int], Worker | None]) -> dict[Worker, pb.Request]:
    """Each worker's share of the resets, steps and calls. `worker_of` gives None for an instance that is gone."""
    shares: defaultdict[Worker, pb.Request] = defaultdict(pb.Request)
    for reset in request.resets:
        if worker := worker_of(reset.instance):
            shares[worker].resets.append(reset)
    for steps in request.steps:
        instances = steps.instances[:]
        positions: defaultdict[Worker, list[int]] = defaultdict(list)
        for position, instance in enumerate(instances):
            if worker := worker_of(instance):
                positions[worker].append(position)
        rows = Rows.parse(steps.form, steps.rows, len(instances))
        for worker, own in positions.items():
            if len(own) == len(instances):
                shares[worker].steps.append(steps)
            else:
                own_rows = bytes(rows.take(own).data)
                shares[worker].steps.add(instances=[instances[at] for at in own], form=steps.form, rows=own_rows)
    for call in request.calls:
        if worker := worker_of(call.instance):
            shares[worker].calls.append(call)
    return shares


def forward(relay: FramedSocket, share: pb.Request, instances: int) -> None:
    """Sends a worker with so many instances its share."""
    message = share.SerializeToString()
    relay.send([message], len(message))
    # A waiting message is at most two buffers. Beyond one for each instance, they could pile up without end.
    if len(relay.unsent) > 2 * instances:
        raise ProtocolError("an instance that already has a request outstanding was sent another")


def join(replies: list[Buffer]) -> list[bytes]:
    """The replies as messages for the stream. Serialized messages that are laid end to end read as one."""
    groups: list[list[Buffer]] = []
    room = 0
    for reply in replies:
        if len(reply) > room:
            groups.append([])
            room = _JOINED_BYTES
        groups[-1].append(reply)
        room -= len(reply)
    return [b"".join(group) for group in groups]
