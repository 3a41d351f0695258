"""`remote-sim export`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click

import sim_cli.quiet_ray  # noqa: F401
from bridge.extras import import_with_extra, require_extra
from bridge.policies.onnx_policy import SUFFIX
from bridge.rllib.runs.run_folder import find_checkpoint
from bridge.user_text import one_line


@click.command()
@click.argument("run")
@click.option(
    "--out", default="policy.onnx", type=click.Path(dir_okay=False, path_type=Path), help="The file to write."
)
@click.option(
    "--action-mask", is_flag=True, help="Add an input for action masks, if training did not find their source."
)
def export(run: str, out: Path, action_mask: bool) -> None:
    """Write the policy in RUN, or in a checkpoint, as a file that needs only an ONNX runtime.

    The file takes the simulator's raw observation, and gives its raw action. Several policies give a file each.
    """
    if out.suffix.lower() != SUFFIX:
        raise click.BadParameter(f"it must end in {SUFFIX}", param_hint="--out")
    require_extra("export", "onnx", "onnxruntime", "onnxscript")
    checkpoint = find_checkpoint(run)
    sys.path.append(os.getcwd())  # Where a module of the user's own is likely to be.
    files = import_with_extra("bridge.rllib.exporting.files", "export")
    for file in files.export_policy(checkpoint, out.expanduser(), takes_mask=action_mask):
        agents = f", for {', '.join(map(str, file.agents))}" if file.agents else ""
        click.echo(one_line(f"{file.path}{agents}: it acts as {checkpoint.name} does"))
        for side, ports in (("input", file.inputs), ("output", file.outputs)):
            for name, shape, dtype in ports:
                click.echo(f"  {side:<6}  {one_line(name)}  {dtype}[{', '.join(map(str, ('batch', *shape)))}]")
