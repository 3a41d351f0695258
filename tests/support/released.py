"""The code of the release, for tests and benchmarks of old against new."""

import functools
import subprocess

from filelock import FileLock

from tests import ROOT

RELEASE = "7ca5059"


@functools.lru_cache(maxsize=None)
def released_tree():
    """A folder in which `python -m sim_cli` and `import bridge` run the release."""
    folder = ROOT / "build" / f"release-{RELEASE}"
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "tests").exists():
            archive = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, check=True, capture_output=True).stdout
            subprocess.run(["tar", "x"], cwd=folder, input=archive, check=True)
    return folder
