"""Each worker's temp folder, which goes when the worker does."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import tempfile
import time

from sim_server import platform

_PREFIX = "remote-sim-tmp-"
# A folder is marked as in use right after it is made.
_NEW_S = 5.0


class Scratch:
    """One such folder."""

    def __init__(self) -> None:
        os.makedirs(tempfile.gettempdir(), exist_ok=True)  # It may have been cleaned away.
        self.path = tempfile.mkdtemp(prefix=_PREFIX)
        self.unlock = platform.lock_folder(self.path) or (lambda: None)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.unlock()


def remove_abandoned() -> None:
    """Removes the folders of this user's workers that were killed along with their supervisors, as in a restart."""
    for path in glob.glob(os.path.join(glob.escape(tempfile.gettempdir()), _PREFIX + "*")):
        with contextlib.suppress(OSError):
            if time.time() - os.path.getmtime(path) > _NEW_S and (unlock := platform.lock_folder(path)):
                shutil.rmtree(path, ignore_errors=True)
                unlock()
