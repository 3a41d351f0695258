"""The `remote-sim` command. Each subcommand loads only when it is used."""

from __future__ import annotations

import importlib
import logging
import os
import signal
import sys

import click

# The system drops a SIGTERM that a container's first process has no handler for, as while a command loads.
if os.getpid() == 1:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))

# Summaries stand here so that `--help` needs no optional install.
_COMMANDS = {
    "serve": ("", "Host a simulator."),
    "train": ("rllib", "Train a policy with RLlib."),
    "play": ("rllib", "Run a trained policy."),
    "evaluate": ("rllib", "Compare policies on the same scenarios and seeds."),
    "export": ("rllib", "Write a policy as an ONNX file."),
    "init": ("", "Write a Dockerfile, a Compose file and Kubernetes manifests."),
    "check": ("", "Test a server against the protocol and the Gymnasium rules."),
    "status": ("", "Show each server's instances, speed and faults."),
    "replay": ("", "Repeat the episode that led to a fault."),
    "health": ("", "Exit with 0 if a server on this machine is healthy."),
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in _COMMANDS.items()])

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        if extra := _COMMANDS[cmd_name][0]:
            from bridge.extras import require_extra

            require_extra(extra, "ray", "torch")
        return getattr(importlib.import_module(f"sim_cli.{cmd_name}"), cmd_name)

    def invoke(self, ctx: click.Context) -> object:
        from sim_protocol.errors import RemoteSimError

        try:
            return super().invoke(ctx)
        except RemoteSimError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "show_default": True})
@click.version_option(package_name="remote-sim")
def main() -> None:
    """Train RLlib policies on simulators that run somewhere else."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%H:%M:%S")
