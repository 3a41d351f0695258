"""What a server hosts, and how it listens."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Hosting:
    simulator: str
    init: dict[str, Any] = field(default_factory=dict)
    capacity: int = 64
    per_process: int = 1
    recycle_after: int = 0


@dataclass(frozen=True)
class Listening:
    host: str = "127.0.0.1"
    port: int = 50051
    health_port: int | None = None
    metrics_port: int | None = None
    insecure: bool = False
    token: str | None = field(default=None, repr=False)
    # PEM text. With `tls_ca`, clients must show a certificate that it signed.
    tls_cert: bytes | None = field(default=None, repr=False)
    tls_key: bytes | None = field(default=None, repr=False)
    tls_ca: bytes | None = field(default=None, repr=False)
