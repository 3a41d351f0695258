"""Imports the parts that need an optional install."""

from __future__ import annotations

import importlib
from typing import Any

from sim_protocol.errors import RemoteSimError


class MissingExtraError(RemoteSimError, ImportError):
    """An optional dependency is not installed."""


def import_with_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f'{error}. Install it with: pip install "remote-sim[{extra}]"') from error
