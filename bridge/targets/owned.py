"""Servers that this process starts, restarts, and takes with it.

Each watches its standard input, which the system closes however this process ends.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import threading
import weakref
from typing import ContextManager, Generic, Protocol, TypeVar

from bridge.settings import Settings
from bridge.targets.base import COUNT, FLAG, Target
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.files import read_file
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.transport.auth import OWNER_VARIABLE, TOKEN_VARIABLE

SERVER_OPTIONS = {"capacity": COUNT, "per_process": COUNT, "recycle_after": COUNT, "private_dirs": FLAG}
# What a kind of target keeps of a server that it has started.
Handle = TypeVar("Handle")


class Lifeline(Protocol):
    """This process's end of a server's standard input."""

    def fileno(self) -> int: ...


_lifelines: weakref.WeakSet[Lifeline] = weakref.WeakSet()


def _drop_inherited_lifelines() -> None:
    """A forked child must not keep its parent's servers alive."""
    for lifeline in list(_lifelines):
        with contextlib.suppress(OSError, ValueError), open(os.devnull, "wb") as nothing:
            os.dup2(nothing.fileno(), lifeline.fileno(), inheritable=False)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_inherited_lifelines)


class OwnedTarget(Target, Generic[Handle]):
    """A thread for each server starts it, and starts it again if it ends."""

    is_owned = True
    connect_timeout_s = 60.0

    def __init__(self, settings: Settings, options: dict[str, object], servers: int) -> None:
        super().__init__(settings)
        self.token = secrets.token_urlsafe(32)
        if settings.tls_ca and not settings.tls_cert:
            raise ConfigError("to use TLS with a server that is started for you, give `tls_cert` and `tls_key` too")
        tls = {name: getattr(settings, name) for name in ("tls_cert", "tls_key", "tls_ca") if settings.tls_ca}
        self._environment = {
            **{
                f"REMOTE_SIM_{key.upper()}": str(value) for key, value in {"capacity": MAX_INSTANCES, **options}.items()
            },
            TOKEN_VARIABLE: self.token,
            OWNER_VARIABLE: json.dumps({name: read_file(path, name).decode() for name, path in tls.items()}),
        }
        self._running: dict[str, Handle] = {}
        self._error: RemoteSimError | None = None
        self._has_worked = False
        self._keepers = [threading.Thread(target=self._keep, daemon=True) for _ in range(servers)]
        for keeper in self._keepers:
            keeper.start()

    def _server(self) -> ContextManager[tuple[str, Handle]]:
        """Starts a server, and gives its address and a handle. Leaving the context ends it."""
        raise NotImplementedError

    def _has_ended(self, handle: Handle) -> bool:
        raise NotImplementedError

    def _guard(self, lifeline: Lifeline) -> None:
        _lifelines.add(lifeline)

    def _keep(self) -> None:
        delay_s = 0.5
        while not self._closed.is_set():
            try:
                with self._server() as (address, handle):
                    self._running[address] = handle
                    self._has_worked = True
                    delay_s = 0.5
                    try:
                        while not self._closed.wait(0.5) and not self._has_ended(handle):
                            pass
                    finally:
                        del self._running[address]
            except RemoteSimError as error:
                self._error = error
            except Exception as error:  # Nobody would see it in this thread.
                self._error = RemoteSimError(f"the server cannot be started: {error}")
            self._closed.wait(delay_s)
            delay_s = min(2 * delay_s, 30)

    def addresses(self) -> list[str]:
        if self._error and not self._has_worked:
            raise self._error
        return list(self._running)

    def is_starting(self) -> bool:
        return not self._error and len(self._running) < len(self._keepers)

    def explain(self) -> str:
        return str(self._error or "")

    def close(self) -> None:
        super().close()
        for keeper in self._keepers:
            if keeper is not threading.current_thread():
                keeper.join(40)
