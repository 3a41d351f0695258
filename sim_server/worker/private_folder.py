"""For `--private-dirs`: a working folder for one instance, which starts as a copy of the server's."""

from __future__ import annotations

import os
import shutil
from pathlib import Path

from sim_protocol.errors import ConfigError

MAX_BYTES = 2 << 30
MAX_FILES = 100_000


def enter_private_copy(scratch: str) -> None:
    """Copies the working folder into the worker's temp folder, and moves there.

    Raises:
        ConfigError: if the folder is over the limits.
    """
    original = Path.cwd()
    folders, files, links = _list(original)
    copy = Path(scratch, "work")
    for folder in folders:
        (copy / folder).mkdir()
    for file in files:
        shutil.copy2(original / file, copy / file)
    for link in links:
        target = (original / link).resolve()
        # A link to something that was copied must lead to the copy, or instances would share that.
        is_copied = target != original / link and original in target.parents
        (copy / link).symlink_to(copy / target.relative_to(original) if is_copied else target)
    os.chdir(copy)
    os.environ["PWD"] = str(copy)


def _list(root: Path) -> tuple[list[Path], list[Path], list[Path]]:
    """The folders to make, the files to copy, and what is only linked to, all relative to `root`."""
    folders = [Path()]
    files: list[Path] = []
    links: list[Path] = []
    size = 0
    for folder in folders:
        for entry in os.scandir(root / folder):
            path = folder / entry.name
            if entry.is_symlink() or not os.access(entry, os.R_OK) or _is_no_model_data(Path(entry)):
                links.append(path)
            elif entry.is_dir():
                folders.append(path)
            elif entry.is_file():
                files.append(path)
                size += entry.stat().st_size
            if size > MAX_BYTES or len(files) + len(folders) > MAX_FILES:
                raise ConfigError(
                    f"`private_dirs` copies {root} for each instance, but it holds over {MAX_BYTES >> 30} GiB or "
                    f"{MAX_FILES:,} files. Start in the simulator's own folder, and link to large inputs from there"
                )
    return folders, files, links


def _is_no_model_data(path: Path) -> bool:
    """A repository, a Python environment, a training run or a worker's temp folder."""
    if path.name in (".git", "__pycache__") or path.name.startswith("remote-sim-tmp-"):
        return True
    marks = (["pyvenv.cfg"], ["conda-meta"], ["latest", "progress.csv"], ["run.json", "simulators.log"])
    return any(all(os.path.exists(path / name) for name in names) for names in marks)
