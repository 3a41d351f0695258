"""Values on the command line and in settings files arrive as they were typed."""

import math

import pytest

from bridge import ConfigError
from sim_cli.options import merge_pairs, read_settings
from tests.support.helpers import assert_identical

TYPED = {
    "18:30": "18:30", "010": 10, "NO": "NO", "on": "on", "None": None, "null": None, "none": "none",
    "inf": math.inf, "-inf": -math.inf, "3e-4": 3e-4, "True": True, "2024-03-01": "2024-03-01", "1.2.3": "1.2.3",
    "'010'": "010", '"None"': "None", "[1, None, 18:30, NO]": [1, None, "18:30", "NO"], "{a: inf}": {"a": math.inf},
    "C:\\models": "C:\\models", "a=b": "a=b", "=": "=",
}  # fmt: skip
ONLY_AS_ARGUMENTS = ["#ff0000", "a #b", "a: b", "*.csv", "- x", "!x", "@x", "~", "%d", "&a", "|", "...", "---", ""]


@pytest.mark.parametrize(("text", "value"), [*TYPED.items(), *zip(ONLY_AS_ARGUMENTS, ONLY_AS_ARGUMENTS)])
def test_an_argument(text, value):
    assert_identical(merge_pairs(None, None, (f"key={text}",)), {"key": value})


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_settings_file(encoding, newline, tmp_path):
    lines = [f"k{number}: {text}  # a comment" for number, text in enumerate(TYPED)]
    (tmp_path / "s.yaml").write_bytes(
        newline.join([*lines, "empty:  # on purpose", "nested: #note", "  a: 1"]).encode(encoding)
    )
    assert_identical(list(read_settings(str(tmp_path / "s.yaml")).values()), [*TYPED.values(), None, {"a": 1}])


@pytest.mark.parametrize(("text", "cause"), [("colour: #ff0000", "Write '#ff0000' in quotes"), ("a: 1\na: 2", "twice")])
def test_what_is_ambiguous_in_a_file_is_named(text, cause, tmp_path):
    (tmp_path / "s.yaml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        read_settings(str(tmp_path / "s.yaml"))
