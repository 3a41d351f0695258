"""`remote-sim serve`."""

from __future__ import annotations

import json
import logging
import os
import sys

import click

from sim_cli.options import pairs_option
from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.transport.addresses import READY_LINE
from sim_protocol.transport.auth import OWNER_VARIABLE, read_token
from sim_server.options import Hosting, Listening
from sim_server.server import main as server

_PORT = click.IntRange(0, 65535)
_COUNT = click.IntRange(1, MAX_INSTANCES)


@click.command(context_settings={"auto_envvar_prefix": "REMOTE_SIM"})
@click.argument("simulator", envvar="REMOTE_SIM_SIMULATOR")
@click.option("--host", default=Listening.host, help="Off loopback, it needs a token, --tls-ca or --insecure.")
@click.option("--port", default=Listening.port, type=_PORT, help="0 picks a free one.")
@click.option("--data-port", default=0, type=_PORT, help="Where steps go straight to workers. 0 picks a free one.")
@click.option("--capacity", type=_COUNT, help="Instances at once.  [default: 64, or --per-process if more]")
@click.option("--per-process", default=1, type=_COUNT, help="Instances that share a process.")
@click.option("--private-dirs", is_flag=True, help="Give each instance its own copy of the working folder.")
@pairs_option("--init", help="A default for the constructor, or a JSON object of them.", allow_from_autoenv=False)
@click.option("--recycle-after", default=0, type=click.IntRange(0), help="Replace an instance after so many episodes.")
@click.option("--grace", default=25.0, type=click.FloatRange(0), help="Seconds for episodes to finish after SIGTERM.")
@click.option("--token-file", help="Holds the token, in place of REMOTE_SIM_TOKEN.")
@click.option("--tls-cert", help="The server's certificate, as PEM.")
@click.option("--tls-key", help="Its private key, as PEM.")
@click.option("--tls-ca", help="Require client certificates that this authority signed.")
@click.option("--insecure", is_flag=True, help="Let anyone who reaches the port use it.")
@click.option("--health-port", type=_PORT, help="Also answer health checks here, without TLS.")
@click.option("--metrics-port", type=_PORT, help="Serve Prometheus metrics here.")
def serve(
    simulator: str,
    host: str,
    port: int,
    data_port: int,
    capacity: int | None,
    per_process: int,
    private_dirs: bool,
    init: dict[str, object],
    recycle_after: int,
    grace: float,
    token_file: str | None,
    insecure: bool,
    health_port: int | None,
    metrics_port: int | None,
    **tls_files: str | None,
) -> None:
    """Host SIMULATOR: a Gymnasium id, module:Id-v0, or module:factory.

    Options can also come from the environment, as in REMOTE_SIM_CAPACITY.
    """
    if private_dirs and per_process > 1:
        raise ConfigError("a process has one working folder, so --private-dirs cannot go with --per-process")
    is_owned = bool(os.environ.get(OWNER_VARIABLE))
    from_owner = json.loads(os.environ.get(OWNER_VARIABLE) or "{}")
    creator = sys.stdin.buffer.read(from_owner.pop("creator_bytes")) if "creator_bytes" in from_owner else None
    # An owner reports faults itself, so its server passes on only what the simulator prints.
    logging.getLogger("sim_server").setLevel(logging.ERROR if is_owned else logging.INFO)
    logging.getLogger("sim_server.processes.output").setLevel(logging.INFO)
    tls = {name: read_file(path, name) for name, path in tls_files.items() if path}
    tls.update({name: pem.encode() for name, pem in from_owner.items()})
    capacity = capacity or max(Hosting.capacity, per_process)
    hosting = Hosting(simulator.strip(), init, capacity, per_process, recycle_after, private_dirs, creator)
    listening = Listening(host, port, data_port, health_port, metrics_port, insecure, read_token(token_file), **tls)
    server.serve(hosting, listening, grace_s=grace, is_owned=is_owned, on_ready=lambda at: click.echo(READY_LINE + at))
