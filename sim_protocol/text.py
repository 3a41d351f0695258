"""Keeps what a simulator or server wrote from steering a terminal."""

from __future__ import annotations

import re

# Control codes except tab and newline, the marks that break or reverse a line, and halves of characters.
_STEERING = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text with each control code spelled out, as in `\\x1b`."""
    return _STEERING.sub(lambda found: found[0].encode("unicode_escape").decode(), text.replace("\r\n", "\n"))
