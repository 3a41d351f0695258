"""Tokens, by which a server knows its clients.

A server on loopback that is given no token makes its own, and keeps it in a file that only its
user can read. That user's clients find the file by the server's address.
"""

from __future__ import annotations

import contextlib
import os
import socket
from pathlib import Path
from typing import Iterator

import psutil

from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file
from sim_protocol.transport.addresses import is_loopback

TOKEN_VARIABLE = "REMOTE_SIM_TOKEN"
# Set for a server that a client started: it ends when its standard input does.
OWNER_VARIABLE = "REMOTE_SIM_OWNER"


def read_token(file: str | None) -> str | None:
    """The token that the user gave, in that file or else in the environment."""
    if file:
        token = read_file(file, "token file").decode("utf-8-sig", "replace").strip()
        if not token:
            raise ConfigError(f"the token file {file} is empty")
    else:
        token = os.environ.get(TOKEN_VARIABLE, "").strip()
    # Checked here because gRPC's own complaint would quote the token.
    if not (token.isascii() and token.isprintable()):
        raise ConfigError(f"the token in {file or TOKEN_VARIABLE} must be one line of ASCII text, saved as UTF-8")
    return token or None


@contextlib.contextmanager
def published_token(token: str, address: str) -> Iterator[Path]:
    """Keeps a server's own token where its user's clients look, and gives that file."""
    folder, prefix = _place_of(address)
    file = folder / f"{prefix}{os.getpid()}"
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        for other in folder.iterdir():
            if other.name.startswith(prefix) or not _is_live(other):
                other.unlink(missing_ok=True)
        file.touch(0o600, exist_ok=False)
        file.write_text(token)
    except OSError as error:
        raise ConfigError(
            f"this server's token cannot be saved in {folder}: {error.strerror}. "
            f"Set {TOKEN_VARIABLE}, or pass --insecure"
        ) from None
    try:
        yield file
    finally:
        file.unlink(missing_ok=True)


def find_token(address: str) -> str | None:
    """The own token of the running server at that address, if it is this user's."""
    if not is_loopback(address.rpartition(":")[0]):
        return None
    folder, prefix = _place_of(address)
    for file in folder.glob(f"{prefix}*"):
        with contextlib.suppress(ConfigError):
            if _is_live(file):
                return read_token(str(file))
    return None


def _is_live(file: Path) -> bool:
    """A killed server leaves its file, whose name ends with its process id."""
    pid = file.name.rpartition("-")[2]
    return pid.isdigit() and psutil.pid_exists(int(pid))


def _place_of(address: str) -> tuple[Path, str]:
    """A folder, and how the file's name starts. Machines may share a home, so each has its own folder."""
    host, _, port = address.rpartition(":")
    if host.lower() in ("localhost", "127.0.0.1", "[::1]"):
        host = "localhost"
    folder = Path(os.path.expanduser("~"), ".remote-sim", "tokens", socket.gethostname())
    return folder, f"{host.strip('[]').replace(':', '_')}-{port}-"
