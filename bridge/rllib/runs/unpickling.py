"""Reads a checkpoint's config where some of the code that it names is missing."""

from __future__ import annotations

import importlib
import pickle
from pathlib import Path
from typing import BinaryIO, NoReturn

from ray.rllib.utils.typing import StateDict

from sim_protocol.errors import ConfigError


def load_leniently(file: Path) -> tuple[StateDict, list[str]]:
    """The pickled value, and the names in it that could not be imported.

    Each of those becomes a class that raises a ConfigError when it is used.
    """
    with file.open("rb") as opened:
        unpickler = _Unpickler(opened)
        value = unpickler.load()
    unpickler.is_done = True
    return value, unpickler.missing


class _Unpickler(pickle.Unpickler):
    """Puts a stand-in for each name that cannot be imported, and lists those in `missing`."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self.missing: list[str] = []
        self.is_done = False

    def find_class(self, module: str, name: str) -> object:
        if name == "subimport" and "cloudpickle" in module:  # How a function that was saved whole names a module.
            return self._import
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            return self._stand_in(f"{module}.{name}")

    def _import(self, name: str) -> object:
        try:
            return importlib.import_module(name)
        except ImportError:
            return self._stand_in(name)

    def _stand_in(self, name: str) -> type:
        self.missing.append(name)
        unpickler = self

        def refuse() -> NoReturn:
            raise ConfigError(f"this policy needs {name}, which cannot be imported here; add its folder to PYTHONPATH")

        class MissingType(type):
            def __getattr__(cls, attribute: str) -> object:
                if attribute.startswith("_"):
                    raise AttributeError(attribute)
                return refuse() if unpickler.is_done else cls

        class Missing(metaclass=MissingType):
            def __init__(self, *args: object, **kwargs: object) -> None:
                if unpickler.is_done:
                    refuse()

            def __call__(self, *args: object, **kwargs: object) -> NoReturn:
                refuse()

            def __setstate__(self, state: object) -> None:
                pass

        return Missing
