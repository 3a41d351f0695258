"""Keeps users' text as text, in a spreadsheet, a terminal or a file name."""

from __future__ import annotations

import re

from sim_protocol.text import printable

_FORMULA_STARTS = ("=", "+", "-", "@")


def as_cell(text: str) -> str:
    """The text for a CSV cell. An apostrophe goes before one that a spreadsheet would run as a formula."""
    is_formula = text.lstrip().startswith(_FORMULA_STARTS) or text.startswith(("\t", "\r"))
    return f"'{text}" if is_formula else text


def one_line(text: str) -> str:
    """The text on one line, with escapes in place of the characters that would control a terminal."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def as_file_name(text: str) -> str:
    """A name for a file or folder that is safe on any system, and that readers of Parquet do not skip."""
    name = re.sub(r"[^\w.-]+", "-", text)[-80:].strip("-._")
    return name or "unnamed"
