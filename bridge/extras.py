"""Imports the parts that need an optional install."""

from __future__ import annotations

import importlib
import importlib.util
from types import ModuleType

from sim_protocol.errors import RemoteSimError


class MissingExtraError(RemoteSimError, ImportError):
    """An optional dependency is not installed."""


def require_extra(extra: str, *packages: str) -> None:
    """Raises a MissingExtraError if one of an extra's packages is missing, without loading any that is there."""
    for package in packages:
        if importlib.util.find_spec(package) is None:
            import_with_extra(package, extra)


def import_with_extra(module: str, extra: str) -> ModuleType:
    """Imports a module, or raises a MissingExtraError that says what to install."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(f'{error}. Install it with: pip install "remote-sim[{extra}]"') from error
