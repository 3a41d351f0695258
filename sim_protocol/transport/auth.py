"""Tokens, by which a server knows its clients."""

from __future__ import annotations

import os

from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file

TOKEN_VARIABLE = "REMOTE_SIM_TOKEN"
# Set for a server that a client started: it ends when its standard input does.
OWNER_VARIABLE = "REMOTE_SIM_OWNER"


def read_token(file: str | None) -> str | None:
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
