"""Reads values as people type them: YAML 1.2, in which `18:30` and `NO` are text, and `010` is ten."""

from __future__ import annotations

import json
import re
from collections import Counter

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.nodes import MappingNode, ScalarNode

# Python's spellings, which YAML would leave as text.
_NON_FINITE = re.compile(r"[-+]?(inf|Inf|Infinity)|nan|NaN")
_LOOKS_LIKE_A_VALUE = re.compile(r"[ \t]+(#\w+)")


class _Constructor(SafeConstructor):
    def construct_mapping(self, node: MappingNode, deep: bool = False) -> dict:
        _distinct([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        for key, value in node.value:
            if value.value == "" and value.style is None:
                _refuse_comment_as_value(key)
        return super().construct_mapping(node, deep)

    def construct_text(self, node: ScalarNode) -> object:
        if node.style is None and node.value == "None":
            return None
        return float(node.value) if node.style is None and _NON_FINITE.fullmatch(node.value) else node.value


for _kind in ("str", "timestamp", "value"):
    _Constructor.add_constructor(f"tag:yaml.org,2002:{_kind}", _Constructor.construct_text)


def _refuse_comment_as_value(key: ScalarNode) -> None:
    rest_of_line = key.end_mark.buffer[key.end_mark.pointer :][:200].partition(":")[2]
    if found := _LOOKS_LIKE_A_VALUE.match(rest_of_line):
        raise ValueError(f"`{key.value}` has no value, since # starts a comment. Write '{found[1]}' in quotes, or null")


def _distinct(pairs: list[tuple[str, object]]) -> dict[str, object]:
    for key, times in Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


def parse_yaml(source: str | bytes) -> object:
    """A YAML document. Raises a ValueError if it is none."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Constructor = _Constructor
    try:
        return yaml.load(source)
    except (YAMLError, RecursionError, TypeError) as error:
        raise ValueError(str(error)) from None


def parse_json(source: bytes) -> object:
    """A JSON document. Raises a ValueError if it is none."""
    try:
        return json.loads(source, object_pairs_hook=_distinct)
    except RecursionError as error:
        raise ValueError(str(error)) from None


def parse_argument(text: str) -> object:
    """The value in KEY=VALUE. Unless it is a number, flag, None, list, dict or in quotes, it is text as typed."""
    if text.lstrip().startswith(("[", "{", '"', "'")):
        return parse_yaml(text)
    if re.fullmatch(r"[-+]?[\w.][\w.+-]*", text.strip()) and text.strip() != "...":
        return parse_yaml(text)
    return text.strip()
