"""`remote-sim check`."""

from __future__ import annotations

import click

from bridge.settings import Settings
from bridge.tools.conformance import check_target
from sim_cli.debugging import run_in_foreground
from sim_cli.options import takes_target
from sim_protocol.text import printable

_COLOURS = {"ok": "green", "FAIL": "red", "skip": "yellow"}


@click.command()
@takes_target
@click.option("--steps", default=50, type=click.IntRange(1), help="At most so many steps in the test episode.")
@click.option("--debug", is_flag=True, help="Run one instance of a local:// target here, where breakpoint() works.")
def check(env_config: dict[str, object], steps: int, debug: bool) -> None:
    """Test a server of TARGET against the protocol and the Gymnasium rules. Exits with 1 if any test fails."""
    settings = Settings.parse(env_config)
    if debug:
        return run_in_foreground(settings, steps)
    failures = 0
    for name, outcome, detail in check_target(settings, steps):
        failures += outcome == "FAIL"
        click.echo(f"{click.style(f'{outcome:<4}', _COLOURS[outcome])}  {name}: {printable(detail)}")
    if failures:
        raise click.ClickException(f"{failures} of the checks failed")
