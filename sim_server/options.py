"""What a server hosts, and how it listens."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Hosting:
    """The simulator, and how its instances are run."""

    simulator: str
    init: dict[str, object] = field(default_factory=dict)
    capacity: int = 64
    per_process: int = 1
    recycle_after: int = 0
    private_dirs: bool = False
    # A pickled function that builds the simulator. Only the process that started this server can give one.
    creator: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Listening:
    """The server's ports, and who is let in."""

    host: str = "127.0.0.1"
    port: int = 50051
    data_port: int = 0
    health_port: int | None = None
    metrics_port: int | None = None
    insecure: bool = False
    token: str | None = field(default=None, repr=False)
    # PEM text. With `tls_ca`, clients must show a certificate that it signed.
    tls_cert: bytes | None = field(default=None, repr=False)
    tls_key: bytes | None = field(default=None, repr=False)
    tls_ca: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class WorkerOptions:
    """What a worker is told as it starts."""

    hosting: Hosting
    threads: int  # its share of the CPUs
    open_files: int  # the limit with which the server was started


# The variables by which maths libraries are told how many threads to use. The first is the most general.
THREAD_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
LOG_FORMAT = "%(asctime)s %(message)s"
LOG_TIME_FORMAT = "%H:%M:%S"
