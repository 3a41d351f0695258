"""`remote-sim serve`."""

from __future__ import annotations

import json
import logging
import os
from typing import Any

import click

from sim_cli.options import pairs_option
from sim_protocol.files import read_file
from sim_protocol.limits import MAX_INSTANCES
from sim_protocol.transport.addresses import READY_LINE
from sim_protocol.transport.auth import OWNER_VARIABLE, read_token
from sim_server.options import Hosting, Listening
from sim_server.server import main as server

_PORT, _COUNT = click.IntRange(0, 65535), click.IntRange(1, MAX_INSTANCES)


@click.command(context_settings={"auto_envvar_prefix": "REMOTE_SIM"})
@click.argument("simulator", envvar="REMOTE_SIM_SIMULATOR")
@click.option("--host", default=Listening.host, help="Off loopback, it needs a token, --tls-ca or --insecure.")
@click.option("--port", default=Listening.port, type=_PORT, help="0 picks a free one.")
@click.option("--capacity", type=_COUNT, help="Instances at once.  [default: 64, or --per-process if more]")
@click.option("--per-process", default=1, type=_COUNT, help="Instances that share a process.")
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
def serve(simulator: str, grace: float, **given: Any) -> None:
    """Host SIMULATOR: a Gymnasium id, module:Id-v0, or module:factory.

    Options can also come from the environment, as in REMOTE_SIM_CAPACITY.
    """
    owner = os.environ.get(OWNER_VARIABLE)
    # An owner reports faults itself, so its server passes on only what the simulator prints.
    logging.getLogger("sim_server").setLevel(logging.ERROR if owner else logging.INFO)
    logging.getLogger("sim_server.processes.output").setLevel(logging.INFO)
    tls: dict[str, Any] = {
        name: read_file(given[name], name) for name in ("tls_cert", "tls_key", "tls_ca") if given[name]
    }
    tls.update({name: pem.encode() for name, pem in json.loads(owner or "{}").items()})
    capacity = given["capacity"] or max(Hosting.capacity, given["per_process"])
    hosting = Hosting(simulator.strip(), given["init"], capacity, given["per_process"], given["recycle_after"])
    listening = Listening(
        **{name: given[name] for name in ("host", "port", "health_port", "metrics_port", "insecure")},
        **tls,
        token=read_token(given["token_file"]),
    )
    server.serve(
        hosting, listening, grace_s=grace, is_owned=bool(owner), on_ready=lambda at: click.echo(READY_LINE + at)
    )
