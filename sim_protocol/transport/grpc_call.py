"""One gRPC call, made in this process or in a helper process.

gRPC cannot be used in a child that was forked after its parent had used it: the child may hang, or
abort. Such a child has each call made by a new Python, which runs this module.
"""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Iterator, NamedTuple, Protocol

import grpc


class CallSpec(NamedTuple):
    """Everything that a call needs but its requests."""

    address: str
    method: str
    options: list[tuple[str, int | str]]
    tls: tuple[bytes | None, ...] | None  # the authority, key and certificate, as PEM
    metadata: tuple[tuple[str, str], ...]
    timeout_s: float | None


class CallFailedError(Exception):
    """A call has ended with a status other than OK. Its arguments are that status and the details."""


class Call(Protocol):
    """A unary call is one with a single request and reply, as it is on the wire."""

    def replies(self) -> Iterator[bytes]:
        """Gives the serialized replies, and raises a CallFailedError unless the call ends well."""

    def cancel(self) -> None:
        """Ends the call. Any thread may do so."""

    def close(self) -> None:
        """Frees what is left, once nobody reads the replies."""


_FORK_VARIABLE = "GRPC_ENABLE_FORK_SUPPORT"
_preparing = threading.Lock()
_first_user: list[int] = []  # the process that used gRPC first


def prepare_grpc() -> None:
    """Starts gRPC without its own fork handlers, which now and then abort a child that has no use for gRPC.

    gRPC reads the variable once. It is not left set, since simulators and other programs would inherit it.
    """
    with _preparing:
        if not _first_user:
            was_given = _FORK_VARIABLE in os.environ
            os.environ.setdefault(_FORK_VARIABLE, "0")
            grpc.insecure_channel("dns:///localhost").close()  # It connects to nothing.
            if not was_given:
                del os.environ[_FORK_VARIABLE]
            _first_user.append(os.getpid())


def start_call(spec: CallSpec, requests: Iterator[bytes]) -> Call:
    """Starts the call. The requests are read on another thread."""
    if not _first_user:
        prepare_grpc()
    return _OwnCall(spec, requests) if _first_user == [os.getpid()] else _HelpersCall(spec, requests)


def open_channel(spec: CallSpec) -> grpc.Channel:
    """A channel for that call."""
    if not _first_user:
        prepare_grpc()
    # The scheme keeps a host that is called "unix" or "dns" from being read as one.
    target = f"dns:///{spec.address}"
    if spec.tls:
        return grpc.secure_channel(target, grpc.ssl_channel_credentials(*spec.tls), spec.options)
    return grpc.insecure_channel(target, spec.options)


class _OwnCall:
    def __init__(self, spec: CallSpec, requests: Iterator[bytes]) -> None:
        self._channel = open_channel(spec)
        method: grpc.StreamStreamMultiCallable[bytes, bytes] = self._channel.stream_stream(spec.method)
        self._call = method(requests, timeout=spec.timeout_s, metadata=spec.metadata)

    def replies(self) -> Iterator[bytes]:
        try:
            yield from self._call
        except grpc.RpcError as error:
            raise CallFailedError(error.code(), error.details() or "") from None

    def cancel(self) -> None:
        self._call.cancel()

    def close(self) -> None:
        self._channel.close()


class _HelpersCall:
    def __init__(self, spec: CallSpec, requests: Iterator[bytes]) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is this process's to handle.
            )
        self._pipe = Connection(ours.detach())
        threading.Thread(target=self._send, args=(spec, requests), daemon=True).start()

    def _send(self, spec: CallSpec, requests: Iterator[bytes]) -> None:
        with contextlib.suppress(OSError):
            self._pipe.send(tuple(spec))
            for request in requests:
                self._pipe.send(request)
            self._pipe.send(None)

    def replies(self) -> Iterator[bytes]:
        try:
            while isinstance(reply := self._pipe.recv(), bytes):
                yield reply
        except (EOFError, OSError):
            reply = grpc.StatusCode.CANCELLED, "the process that made the call has ended"
        if reply:
            raise CallFailedError(*reply)

    def cancel(self) -> None:
        self._helper.kill()

    def close(self) -> None:
        self._helper.kill()
        self._helper.wait()  # The pipe goes with its last user, since the sending thread may still hold it.


def _help(pipe: Connection) -> None:
    def requests() -> Iterator[bytes]:
        with contextlib.suppress(EOFError, OSError):
            yield from iter(pipe.recv, None)
            threading.Thread(target=exit_with_caller, daemon=True).start()
            return
        os._exit(0)

    def exit_with_caller() -> None:
        pipe.poll(None)
        os._exit(0)

    with contextlib.suppress(EOFError, OSError):
        try:
            for reply in _OwnCall(CallSpec(*pipe.recv()), requests()).replies():
                pipe.send(reply)
            pipe.send(None)
        except CallFailedError as failure:
            pipe.send(failure.args)
    os._exit(0)


if __name__ == "__main__":
    _help(Connection(int(sys.argv[1])))
