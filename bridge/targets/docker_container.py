"""One container of a `docker://` target: its output, its files, and its end."""

from __future__ import annotations

import contextlib
import io
import logging
import socket
import tarfile
import threading
import time
from collections import deque
from typing import Mapping

import docker
import requests
from docker.models.containers import Container

from bridge.targets.output_log import write_output
from sim_protocol.text import printable
from sim_protocol.transport.addresses import READY_LINE

log = logging.getLogger("bridge.targets.docker")

_STOP_S = 15


class ServerContainer:
    """Follows a container that has been created. `cleanup` stops and removes it."""

    def __init__(self, container: Container, log_file: str | None, cleanup: contextlib.ExitStack) -> None:
        self._container = container
        self._log_file = log_file
        self._cleanup = cleanup
        self.last_lines: deque[str] = deque(maxlen=40)
        # The address that the server has said it listens on, and when it said so.
        self.listens_on = ""
        self.listens_since = float("inf")
        cleanup.callback(self._remove)
        self._output = container.attach(stream=True)
        self._follower = threading.Thread(target=self._follow, daemon=True)
        self._follower.start()
        # With an attached input and no detaching, the engine closes that input when this process goes.
        self.lifeline = container.attach_socket(params={"stdin": 1, "stream": 1})
        cleanup.callback(self.lifeline._response.close)

    def start(self) -> None:
        """Starts the container."""
        self._container.start()
        self._cleanup.callback(self._follower.join, _STOP_S)
        self._cleanup.callback(self._hang_up)

    def has_ended(self) -> bool:
        """Whether the container's output, and so the container, has ended."""
        return not self._follower.is_alive()

    def put_files(self, files: Mapping[str, bytes]) -> None:
        """Writes files, given by their absolute paths, into the container alone."""
        archive = io.BytesIO()
        with tarfile.open(fileobj=archive, mode="w") as tar:
            for path, content in files.items():
                entry = tarfile.TarInfo(path.lstrip("/"))
                entry.size = len(content)
                tar.addfile(entry, io.BytesIO(content))
        self._container.put_archive("/", archive.getvalue())

    def published_port(self, port: int) -> int | None:
        """The port on the engine's machine that leads to this one, once there is one."""
        with contextlib.suppress(docker.errors.NotFound):
            self._container.reload()
        bindings = self._container.ports.get(f"{port}/tcp")
        return int(bindings[0]["HostPort"]) if bindings else None

    def own_hosts(self) -> list[str]:
        """The container's addresses on its networks."""
        networks = self._container.attrs["NetworkSettings"].get("Networks") or {}
        return [network["IPAddress"] for network in networks.values() if network.get("IPAddress")]

    def _follow(self) -> None:
        with contextlib.suppress(OSError, docker.errors.DockerException), contextlib.closing(self._output._response):
            for chunk in self._output:
                for line in chunk.decode(errors="replace").splitlines():
                    self._take_line(printable(line[:1000]))

    def _take_line(self, line: str) -> None:
        self.last_lines.append(line)
        if not self.listens_on:
            if line.startswith(READY_LINE):
                self.listens_on = line[len(READY_LINE) :].strip()
                self.listens_since = time.monotonic()
        elif self._log_file:
            write_output(f"{self._container.name}: {line}", self._log_file)
        else:
            log.warning("%s: %s", self._container.name, line)

    def _hang_up(self) -> None:
        with contextlib.suppress(OSError):
            getattr(self.lifeline, "_sock", self.lifeline).shutdown(socket.SHUT_RDWR)

    def _remove(self) -> None:
        with contextlib.suppress(docker.errors.APIError, requests.RequestException):
            self._container.remove(force=True)
        with contextlib.suppress(docker.errors.APIError, requests.RequestException):
            self._container.wait(condition="removed", timeout=_STOP_S)
