"""`remote-sim replay`."""

from __future__ import annotations

import contextlib

import click

from bridge.batching.batch import Batch
from bridge.batching.finite import find_non_finite
from bridge.pool.events import Fault, Result
from bridge.pool.pool import Pool
from bridge.settings import Settings, changed
from bridge.tools.fault_file import FaultRecord, load_fault, recorded_actions
from sim_cli.options import takes_target
from sim_protocol.errors import InvalidValueError
from sim_protocol.text import printable
from sim_protocol.values.rows import Rows


@click.command()
@click.argument("fault_file")
@takes_target
def replay(fault_file: str, env_config: dict[str, object]) -> None:
    """Give TARGET the seed, options and actions in FAULT_FILE. Exits with 1 if the fault comes again."""
    record = load_fault(fault_file)
    settings = Settings.parse(changed({"init": record["init"]}, env_config))
    click.echo(f"seed {record['seed']}, options {record['options']}")
    with contextlib.closing(Pool(settings, 1)) as pool:
        pool.reset(0, record["seed"], record["options"])
        _await_outcome(pool, record, "the reset")
        steps = 0
        for steps, action in enumerate(recorded_actions(record), 1):
            pool.step([0], Rows.of(action))
            _await_outcome(pool, record, f"step {steps}, with the action {action!r}")
    cut = "" if record["is_whole"] else " The episode was too long to be recorded to its end."
    click.echo(f"{steps} steps ran without a fault.{cut} The recorded one was:\n{printable(record['error'])}")


def _await_outcome(pool: Pool, record: FaultRecord, what: str) -> None:
    [event] = pool.wait(1)
    if isinstance(event, Fault):
        raise type(event.error)(f"at {what}: {event.error}")
    assert isinstance(event, Result)
    if bad := find_non_finite(Batch([event]), allow_infinite_observations=record["allows_infinity"]):
        raise InvalidValueError(f"at {what}: {bad[0]}")
