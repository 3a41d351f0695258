"""What all streams of a server share."""

from __future__ import annotations

from dataclasses import dataclass

from sim_server.processes.launcher import Launcher
from sim_server.server.capacity import Capacity
from sim_server.server.data_port import DataPort
from sim_server.server.sources import SourceWatch
from sim_server.server.stats import Stats


@dataclass
class Shared:
    """Each part has a lock of its own."""

    launcher: Launcher
    capacity: Capacity
    stats: Stats
    sources: SourceWatch
    port: int = 0  # gRPC's, once it listens
    data_port: DataPort | None = None  # None with TLS
