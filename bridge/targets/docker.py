"""`docker://image`: containers on this machine's engine, each on a loopback port."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import socket
import threading
import time
from collections import deque
from pathlib import Path
from typing import Any, Iterator

import docker
import grpc
import requests

from bridge.connections.dialing import Dialer
from bridge.settings import Settings, count
from bridge.targets.base import COUNT, split_options
from bridge.targets.output_log import write_output
from bridge.targets.owned import SERVER_OPTIONS, OwnedTarget
from sim_protocol.errors import ConfigError, NoServerError
from sim_protocol.transport.addresses import READY_LINE

log = logging.getLogger(__name__)

OWNER_LABEL = "remote-sim.owner"
_PORT = 50051
_STOP_S = 15
_MOUNT = re.compile(r"(?P<source>.+?):(?P<target>/[^:]*)(:(?P<mode>ro|rw))?")


class DockerTarget(OwnedTarget):
    def __init__(self, text: str, settings: Settings) -> None:
        self._image, options = split_options(text, {**SERVER_OPTIONS, "containers": COUNT})
        self._settings, self._mounts = settings, [_parse_mount(mount) for mount in settings.mounts]
        if unset := [name for name in settings.environment if name not in os.environ]:
            raise ConfigError(f"`environment` names {', '.join(unset)}, which is not set on {socket.gethostname()}")
        try:
            self._engine = docker.from_env()
        except docker.errors.DockerException as error:
            raise NoServerError(f"the Docker engine cannot be reached. Is it running? {error}") from None
        try:
            self._engine.images.get(self._image)
        except docker.errors.APIError:
            self._engine.close()
            raise NoServerError(
                f"the Docker image {self._image} is not here; `docker build` or `docker pull` it"
            ) from None
        servers = count(options.pop("containers", 1))
        super().__init__(settings, options, servers)

    @contextlib.contextmanager
    def _server(self) -> Iterator[tuple[str, Any]]:
        passed_on = {name: os.environ[name] for name in self._settings.environment}
        # With an attached input and no detaching, the engine closes that input when this process goes.
        container = self._engine.containers.create(
            self._image,
            environment={**passed_on, **self._environment, "REMOTE_SIM_HOST": "0.0.0.0", "REMOTE_SIM_PORT": _PORT},
            ports={_PORT: ("127.0.0.1", None)},
            mounts=self._mounts,
            labels={OWNER_LABEL: f"{socket.gethostname()}:{os.getpid()}"},
            stdin_open=True,
            detach=False,
            auto_remove=True,
            use_config_proxy=False,
        )
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(_remove, container)
            lines: deque[str] = deque(maxlen=40)
            follower = threading.Thread(
                target=_follow,
                args=(container.attach(stream=True), container, lines, self._settings.simulator_log),
                daemon=True,
            )
            follower.start()
            lifeline = container.attach_socket(params={"stdin": 1, "stream": 1})
            self._guard(lifeline)
            cleanup.callback(lifeline._response.close)
            container.start()
            cleanup.callback(follower.join, _STOP_S)
            cleanup.callback(_hang_up, lifeline)
            address = self._await_server(container, follower)
            if address is None:
                raise NoServerError(f"the container of {self._image} exited at start. Its log:\n" + "\n".join(lines))
            yield address, follower

    def _await_server(self, container: Any, follower: threading.Thread) -> str | None:
        dialer = Dialer(self._settings, None)
        while follower.is_alive() and not self._closed.is_set():
            with contextlib.suppress(docker.errors.NotFound, grpc.FutureTimeoutError):
                container.reload()
                for binding in container.ports.get(f"{_PORT}/tcp") or ():
                    address = f"127.0.0.1:{binding['HostPort']}"
                    with dialer.channel(address) as channel:
                        grpc.channel_ready_future(channel).result(timeout=0.3)
                    return address
            time.sleep(0.05)
        return None

    def explain(self) -> str:
        return super().explain() or f"The image must run a simulator server on port {_PORT}."

    def _has_ended(self, handle: Any) -> bool:
        return not handle.is_alive()

    def close(self) -> None:
        super().close()
        self._engine.close()


def _parse_mount(text: str) -> Any:
    if not (found := _MOUNT.fullmatch(text)):
        raise ConfigError(f"the mount {text!r} is not HOST_PATH:/CONTAINER_PATH, with an optional :ro or :rw")
    source = Path(found["source"]).expanduser().resolve()
    if not source.exists():
        raise ConfigError(f"the mount {text!r} names {source}, which does not exist on {socket.gethostname()}")
    return docker.types.Mount(found["target"], str(source), type="bind", read_only=found["mode"] == "ro")


def _follow(stream: Any, container: Any, lines: deque[str], file: str | None) -> None:
    """Runs for as long as the container does."""
    is_up = False
    with contextlib.suppress(OSError, docker.errors.DockerException), contextlib.closing(stream._response):
        for chunk in stream:
            for line in chunk.decode(errors="replace").splitlines():
                lines.append(line[:1000])
                if is_up and file:
                    write_output(f"{container.name}: {lines[-1]}", file)
                elif is_up:
                    log.warning("%s: %s", container.name, lines[-1])
                is_up = is_up or line.startswith(READY_LINE)


def _hang_up(lifeline: Any) -> None:
    with contextlib.suppress(OSError):
        getattr(lifeline, "_sock", lifeline).shutdown(socket.SHUT_RDWR)


def _remove(container: Any) -> None:
    with contextlib.suppress(docker.errors.APIError, requests.RequestException):
        container.remove(force=True)
    with contextlib.suppress(docker.errors.APIError, requests.RequestException):
        container.wait(condition="removed", timeout=_STOP_S)
