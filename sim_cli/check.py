"""`remote-sim check`."""

from __future__ import annotations

from typing import Any

import click

from bridge.settings import Settings
from bridge.tools.conformance import check_target
from sim_cli.options import takes_target

_COLOURS = {"ok": "green", "FAIL": "red", "skip": "yellow"}


@click.command()
@takes_target
@click.option("--steps", default=50, type=click.IntRange(1), help="At most so many steps in the test episode.")
def check(env_config: dict[str, Any], steps: int) -> None:
    """Test a server of TARGET against the protocol and the Gymnasium rules. Exits with 1 if any test fails."""
    failures = 0
    for name, outcome, detail in check_target(Settings.parse(env_config), steps):
        failures += outcome == "FAIL"
        click.echo(f"{click.style(f'{outcome:<4}', _COLOURS[outcome])}  {name}: {detail}")
    if failures:
        raise click.ClickException(f"{failures} of the checks failed")
