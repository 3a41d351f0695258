"""Tickets for a server's data port. `DataPort` in simulator.proto says how they are used."""

from __future__ import annotations

import re

TICKET_BYTES = 32
# The client shows the first half, and the server answers with the second.
HALF = TICKET_BYTES // 2


def unix_address(key: str) -> str | None:
    """The abstract Unix socket of a data port. None for a key that could name some other socket."""
    return f"\0remote-sim-data-{key}" if re.fullmatch(r"[0-9a-f]{32}", key) else None
