"""Finds the files that a simulator is made of, without running it.

Only these go into its image. The rest of its folder may hold keys, data sets or a venv.
"""

from __future__ import annotations

import ast
import contextlib
from pathlib import Path
from typing import Iterator

from sim_protocol.errors import ConfigError


def find_sources(simulator: str, folder: Path) -> set[Path]:
    """The simulator's module or package in `folder`, and all those beside it that they import.

    The set is empty for a Gymnasium id, and for a module that is installed elsewhere.
    """
    module = simulator.rpartition(":")[0]
    roots = [folder]
    if module.endswith(".py"):
        file = folder / module
        if not file.is_file():
            raise ConfigError(f"there is no file {module} in {folder}")
        roots.append(file.parent)
        pending = [file]
    else:
        pending = list(_locate(module, roots)) if module else []
    found: set[Path] = set()
    while pending:
        source = pending.pop()
        if source not in found:
            found.add(source)
            pending += [path for name in _imports(source) for path in _locate(name, roots)]
    return found


def _locate(module: str, roots: list[Path]) -> Iterator[Path]:
    """The top-level package, module or compiled module that importing `module` would load."""
    top, *inner = module.split(".")
    for root in roots:
        package = root / top
        if (package / "__init__.py").is_file():
            yield package
        elif package.is_dir():  # A folder that is no package may hold much else, so only its code is taken.
            yield from package.glob("*.py")
            if inner:
                yield from _locate(".".join(inner), [package])
        for pattern in (f"{top}.py", f"{top}.so", f"{top}.*.so"):
            yield from root.glob(pattern)


def _imports(source: Path) -> Iterator[str]:
    for file in source.rglob("*.py") if source.is_dir() else [source]:
        # What this Python cannot parse is copied all the same.
        with contextlib.suppress(SyntaxError, ValueError, OSError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    yield node.module
