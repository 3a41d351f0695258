"""Packs the installed remote-sim as a wheel again, so that an image needs neither a checkout nor a package index."""

from __future__ import annotations

import base64
import hashlib
import io
import zipfile
from importlib import metadata
from pathlib import Path

_PACKAGES = ("bridge", "sim_cli", "sim_protocol", "sim_server")
_INSTALLED_IN = Path(__file__).parents[2]
_WHEEL = b"Wheel-Version: 1.0\nGenerator: remote-sim\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def pack_wheel() -> tuple[str, bytes]:
    """The wheel's file name and its bytes."""
    distribution = metadata.distribution("remote-sim")
    stem = f"remote_sim-{distribution.version}"
    info = f"{stem}.dist-info"
    files = {
        file.relative_to(_INSTALLED_IN).as_posix(): file.read_bytes()
        for package in _PACKAGES
        for file in sorted((_INSTALLED_IN / package).rglob("*"))
        if file.is_file() and file.parent.name != "__pycache__"
    }
    for name in ("METADATA", "entry_points.txt", "licenses/LICENSE"):
        if text := distribution.read_text(name):
            files[f"{info}/{name}"] = text.encode()
    files[f"{info}/WHEEL"] = _WHEEL
    rows = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*rows, f"{info}/RECORD,,\n"]).encode()
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, data in files.items():
            # A ZipInfo has a fixed date, so the same code gives the same bytes, and Docker's cache holds.
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    return f"{stem}-py3-none-any.whl", packed.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")
