"""One stream to one server. Its thread only reads, and hands each reply to the pool's thread."""

from __future__ import annotations

import copy
import queue
import threading
import time
from typing import Any

import grpc

from bridge.connections.dialing import Dialer, error_from_rpc
from bridge.connections.inbox import Inbox
from sim_protocol.errors import NoServerError, ProtocolError
from sim_protocol.lanes import Lane, connect_lane
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.transport.addresses import is_loopback
from sim_protocol.transport.grpc_options import SERVICE
from sim_protocol.transport.reply_blocks import parse_reply
from sim_protocol.v1 import simulator_pb2 as pb


class ServerConnection:
    def __init__(self, address: str, dialer: Dialer, inbox: Inbox) -> None:
        self.address, self.opened_at, self._inbox = address, time.monotonic(), inbox
        self.is_near = is_loopback(address.rpartition(":")[0])
        self.heartbeat: pb.Heartbeat | None = None
        self.description: pb.Description | None = None  # of the instance that opened last
        self.most_instances = 0  # that it has held at once
        self.was_heard, self.silent_s = False, 0.0
        self.is_listed, self.is_closed = True, False
        self.avoid_until = 0.0
        self.slots: dict[int, Any] = {}  # by instance number
        self.lanes: dict[str, Lane] = {}  # by key
        self.may_share = self.is_near and not dialer.is_grpc_only
        self.instances_opened = 0
        self.queued = self.taken = 0
        self._requests: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._channel = dialer.channel(address)
        run: Any = self._channel.stream_stream(f"/{SERVICE}/Run")
        self._call = run(iter(self._requests.get, None), metadata=dialer.metadata)
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_leaving(self) -> bool:
        return not self.is_listed or (self.heartbeat is not None and self.heartbeat.load.draining)

    @property
    def is_packed(self) -> bool:
        """Whether its instances share processes, and so their crashes."""
        return self.description is not None and self.description.per_process > 1

    @property
    def recycle_after(self) -> int:
        """After how many episodes it wants an instance replaced, or 0."""
        return self.description.recycle_after if self.description else 0

    @property
    def free(self) -> int:
        """Counts this stream's own instances as they are now, not as the last heartbeat saw them."""
        beat = self.heartbeat
        return beat.load.capacity - beat.load.used + beat.held - len(self.slots) if beat else 0

    @property
    def wants_lanes(self) -> bool:
        # Whoever put a proxy in between wants the steps to pass through it.
        is_direct = self.heartbeat is not None and self.address.endswith(f":{self.heartbeat.port}")
        return self.may_share and is_direct

    def lane(self, key: str) -> Lane | None:
        if key not in self.lanes and self.wants_lanes and (lane := connect_lane(key)):
            self.lanes[key] = lane
            self._inbox.watch(self, key, lane)
        return self.lanes.get(key)

    def avoid(self) -> None:
        """For a while, new instances come here only if no other server has room."""
        self.avoid_until = time.monotonic() + 30

    def send(self, request: pb.Request) -> None:
        self._requests.put(request.SerializeToString())

    def _read(self) -> None:
        error: Exception = NoServerError(f"{self.address}: it ended the stream")
        try:
            for data in self._call:
                self.was_heard = True
                reply, blocks = parse_reply(data)
                if reply.HasField("heartbeat"):
                    is_first, self.heartbeat = self.heartbeat is None, copy.copy(reply.heartbeat)
                    reply.ClearField("heartbeat")
                    # Heartbeats must not pile up while nobody polls.
                    if not (is_first or blocks or reply.ByteSize()):
                        continue
                self.queued += 1
                if self.queued - self.taken > 3 * min(self.instances_opened, MAX_INSTANCES) + 100:
                    raise ProtocolError("it sends replies that were not asked for")
                self._inbox.put(self, reply, blocks)
        except grpc.RpcError as failure:
            error = error_from_rpc(failure, self.address)
        except ProtocolError as violation:
            error = ProtocolError(f"{self.address}: {violation}")
        self._inbox.put(self, error)

    def close(self) -> None:
        self.is_closed = True
        self._call.cancel()
        self._requests.put(None)
        if self._reader is not threading.current_thread():
            self._reader.join(1)
        self._channel.close()
        for lane in self.lanes.values():
            self._inbox.drop(lane)
