"""The manual names everything that is public, and its links lead somewhere."""

import dataclasses
import importlib
import re

import pytest

import bridge
import sim_cli
from bridge.settings import Settings
from sim_server.server.capacity import Capacity
from sim_server.server.stats import Stats
from tests import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def text_of(*names):
    return "".join((ROOT / "docs" / f"{name}.md").read_text() for name in names)


def test_every_public_name_is_listed_and_has_a_docstring():
    for name in (*bridge.__all__, *bridge._RLLIB_MODULES):
        assert f"`{name}`" in text_of("reference")
        assert getattr(bridge, name).__doc__


def test_every_key_and_metric_is_listed():
    assert [
        field.name for field in dataclasses.fields(Settings) if f"`{field.name}`" not in text_of("configuration")
    ] == []
    samples = [sample.name for metric in Stats("", Capacity(1)).collect() for sample in metric.samples]
    assert [name for name in samples if f"`{name}`" not in text_of("reference")] == []


@pytest.mark.parametrize("name", sim_cli._COMMANDS)
def test_every_option_is_listed(name):
    [row] = [line for line in text_of("reference").splitlines() if re.match(rf"\| `{name}\b", line)]
    listed = row + {"serve": text_of("configuration"), "init": text_of("docker")}.get(name, "`--env` `--init`")
    for option in getattr(importlib.import_module(f"sim_cli.{name}"), name).params:
        flag = (option.secondary_opts or option.opts)[0]
        assert f"`{flag}`" in listed or not flag.startswith("--")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / path if path else page
        assert linked.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], path
