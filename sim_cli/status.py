"""`remote-sim status`."""

from __future__ import annotations

import contextlib
import json
import time
from typing import Any

import click
import grpc

from bridge.connections.dialing import error_from_rpc
from bridge.connections.server_set import ServerSet
from bridge.settings import Settings
from sim_cli.options import takes_target
from sim_protocol.errors import ConfigError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.v1.simulator_pb2_grpc import SimulatorStub


@click.command()
@takes_target
@click.option("--watch", is_flag=True, help="Refresh every two seconds.")
@click.option("--json", "as_json", is_flag=True, help="Print one line of JSON for each refresh.")
def status(env_config: dict[str, Any], watch: bool, as_json: bool) -> None:
    """Show the servers of TARGET. Exits with 1 if one does not answer."""
    settings = Settings.parse(env_config)
    if settings.target.lower().startswith(("local://", "docker://")):
        raise ConfigError("such a server belongs to the process that started it; `status` needs one that already runs")
    with contextlib.closing(ServerSet(settings)) as fleet, contextlib.suppress(KeyboardInterrupt):
        fleet.connect()
        fleet.disconnect()
        while True:
            servers = _ask_all(fleet)
            if watch and not as_json:
                click.clear()
            click.echo(json.dumps(servers) if as_json else _table(servers))
            if not watch:
                raise SystemExit(any("error" in server for server in servers))
            time.sleep(2)


def _ask_all(fleet: ServerSet) -> list[dict[str, Any]]:
    with contextlib.ExitStack() as channels:
        calls = {
            address: SimulatorStub(channels.enter_context(fleet.dialer.channel(address))).GetStatus.future(
                pb.StatusRequest(), timeout=5, metadata=fleet.dialer.metadata
            )
            for address in fleet.target.addresses()
        }
        return [{"address": address, **_summary(call, address)} for address, call in calls.items()]


def _summary(call: Any, address: str) -> dict[str, Any]:
    try:
        seen = call.result()
    except grpc.RpcError as error:
        if call.code() == grpc.StatusCode.UNIMPLEMENTED:
            return {"error": f"{address}: this server does not report its status"}
        return {"error": str(error_from_rpc(error, address))}
    return {
        "simulator": seen.name,
        "instances": seen.load.used,
        "capacity": seen.load.capacity,
        "draining": seen.load.draining,
        "steps": seen.steps,
        "steps_per_second": seen.steps_per_second,
        "step_ms": {p: 1000 * getattr(seen, f"step_seconds_{p}") for p in ("p50", "p90", "p99")},
        "faults": seen.faults,
        "recent_faults": [
            {
                "time": f.unix_time,
                "instance": f.instance,
                "cause": pb.Failure.Cause.Name(f.cause).lower(),
                "message": f.message,
            }
            for f in seen.recent_faults
        ],
    }


def _table(servers: list[dict[str, Any]]) -> str:
    rows, notes = [("SERVER", "SIMULATOR", "INSTANCES", "STEPS/S", "P50 MS", "P90 MS", "P99 MS", "FAULTS")], []
    for server in servers:
        if "error" in server:
            notes.append(server["error"])
            continue
        held = f"{server['instances']}/{server['capacity']}" + (" draining" if server["draining"] else "")
        p50, p90, p99 = (f"{ms:.0f}" if ms >= 100 else f"{ms:.3g}" for ms in server["step_ms"].values())
        speed = f"{server['steps_per_second']:.1f}"
        rows.append(
            (server["address"], _printable(server["simulator"]), held, speed, p50, p90, p99, str(server["faults"]))
        )
        for fault in server["recent_faults"][-3:]:
            lines = fault["message"].strip().splitlines() or [""]
            gist = lines[-1] if lines[0].startswith("Traceback") else lines[0].partition(". Its last output")[0]
            when = time.strftime("%H:%M:%S", time.localtime(fault["time"]))
            notes.append(f"{when} {server['address']} {fault['instance']} {fault['cause']}: {gist}")
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = ["  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip() for row in rows]
    return "\n".join([*table, *map(_printable, notes)])


def _printable(text: str) -> str:
    """A server's text must not steer the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
