"""Hosts and ports as text."""

from __future__ import annotations

import ipaddress

# Starts the line that a server prints, with its address, once it listens.
READY_LINE = "listening on "


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def join_address(host: str, port: int | str) -> str:
    host = host.strip("[]")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
