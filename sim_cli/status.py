"""`remote-sim status`."""

from __future__ import annotations

import contextlib
import json
import time

import click

from bridge.connections.server_set import ServerSet
from bridge.settings import Settings
from sim_cli.options import takes_target
from sim_protocol.errors import ConfigError, NoServerError
from sim_protocol.text import printable
from sim_protocol.v1 import simulator_pb2 as pb

_HEADINGS = ("SERVER", "SIMULATOR", "CARRIER", "INSTANCES", "STEPS/S", "P50 MS", "P90 MS", "P99 MS", "FAULTS")
_ANSWER_S = 5.0


@click.command()
@takes_target
@click.option("--watch", is_flag=True, help="Refresh every two seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each refresh.")
def status(env_config: dict[str, object], watch: bool, as_json: bool) -> None:
    """Show the servers of TARGET. Exits with 1 if one does not answer."""
    settings = Settings.parse(env_config)
    if settings.target.lower().startswith(("local://", "docker://")):
        raise ConfigError("such a server belongs to the process that started it; `status` needs one that already runs")
    with contextlib.closing(ServerSet(settings)) as servers, contextlib.suppress(KeyboardInterrupt):
        carriers = {server.address: server.carrier.value for server in servers.connect()}
        servers.disconnect()
        while True:
            answers = servers.dialer.statuses(servers.target.addresses(), _ANSWER_S)
            answering = {address for address, answer in answers.items() if isinstance(answer, pb.Status)}
            if answering - carriers.keys():
                carriers = {**dict.fromkeys(answering, "?"), **_carriers(servers)}
            summaries = [_summary(address, answer, carriers) for address, answer in answers.items()]
            if watch and not as_json:
                click.clear()
            click.echo(json.dumps(summaries) if as_json else _table(summaries))
            if not watch:
                raise SystemExit(len(answering) < len(answers))
            time.sleep(2)


def _carriers(servers: ServerSet) -> dict[str, str]:
    """What would carry this machine's steps to each server."""
    with contextlib.suppress(NoServerError):
        servers.connect(1.5)
    found = {address: server.carrier.value for address, server in servers.connections.items() if server.heartbeat}
    servers.disconnect()
    return found


def _summary(address: str, seen: pb.Status | Exception, carriers: dict[str, str]) -> dict:
    if isinstance(seen, Exception):
        return {"address": address, "error": str(seen)}
    return {
        "address": address,
        "simulator": seen.name,
        "carrier": carriers[address],
        "instances": seen.load.used,
        "capacity": seen.load.capacity,
        "draining": seen.load.draining,
        "steps": seen.steps,
        "steps_per_second": seen.steps_per_second,
        "step_ms": {rank: 1000 * getattr(seen, f"step_seconds_{rank}") for rank in ("p50", "p90", "p99")},
        "faults": seen.faults,
        "recent_faults": [
            {
                "time": fault.unix_time,
                "instance": fault.instance,
                "cause": pb.Failure.Cause.Name(fault.cause).lower(),
                "message": fault.message,
            }
            for fault in seen.recent_faults
        ],
    }


def _table(servers: list[dict]) -> str:
    rows: list[tuple[str, ...]] = [_HEADINGS]
    notes = []
    for server in servers:
        if "error" in server:
            notes.append(server["error"])
            continue
        held = f"{server['instances']}/{server['capacity']}" + (" draining" if server["draining"] else "")
        times = [f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}" for ms in server["step_ms"].values()]
        speed = f"{server['steps_per_second']:.1f}"
        rows.append(
            (server["address"], server["simulator"], server["carrier"], held, speed, *times, str(server["faults"]))
        )
        for fault in server["recent_faults"][-3:]:
            lines = fault["message"].strip().splitlines() or [""]
            gist = lines[-1] if lines[0].startswith("Traceback") else lines[0].partition(". Its last output")[0]
            when = time.strftime("%H:%M:%S", time.localtime(fault["time"]))
            notes.append(f"{when} {server['address']} {fault['instance']} {fault['cause']}: {gist}")
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return printable("\n".join([*table, *notes]))
