"""Amounts of memory, as Docker and Kubernetes users write them."""

from __future__ import annotations

import re

SIZE_EXAMPLE = "a size with its unit, such as 512m or 2Gi"
_SIZE = re.compile(r"([0-9]+(?:\.[0-9]+)?) ?([kmgt])i?b?", re.IGNORECASE)


def size_in_bytes(text: str) -> int:
    """Reads every unit as a power of 1,024, as Docker does.

    Raises:
        ValueError: if the size is 0 or has no unit. Docker would take a bare number as bytes, which nobody means.
    """
    found = _SIZE.fullmatch(text.strip())
    size = int(float(found[1]) * 1024 ** ("kmgt".index(found[2].lower()) + 1)) if found else 0
    if not size:
        raise ValueError(f"{text!r} is not {SIZE_EXAMPLE}")
    return size
