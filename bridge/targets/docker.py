"""`docker://image`: containers on this machine's engine, each on loopback ports."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import time
from typing import Iterator

import docker
import grpc

from bridge.connections.dialing import Dialer
from bridge.settings import Settings, count
from bridge.targets.base import COUNT, split_options
from bridge.targets.docker_container import ServerContainer
from bridge.targets.docker_options import CONTAINER_OPTIONS, parse_mount, resource_arguments, user_arguments
from bridge.targets.owned import SERVER_OPTIONS, OwnedTarget
from sim_protocol.errors import ConfigError, NoServerError
from sim_protocol.transport.auth import OWNER_VARIABLE

OWNER_LABEL = "remote-sim.owner"
_PORT = 50051
_DATA_PORT = 50053
_LOOPBACK = "127.0.0.1"
_CAPACITY_VARIABLE = "REMOTE_SIM_CAPACITY"
_TLS_FOLDER = "/run/remote-sim"
# How long a server that says it listens may stay out of reach.
_REACH_S = 5.0


class DockerTarget(OwnedTarget):
    """Containers that this process starts, and replaces when they die."""

    def __init__(self, text: str, settings: Settings) -> None:
        self._image, options = split_options(text, {**SERVER_OPTIONS, **CONTAINER_OPTIONS, "containers": COUNT})
        self._settings = settings
        self._data_addresses: dict[str, list[tuple[str, int]]] = {}
        mounts = [parse_mount(mount) for mount in settings.mounts]
        if unset := [name for name in settings.environment if name not in os.environ]:
            raise ConfigError(f"`environment` names {', '.join(unset)}, which is not set on {socket.gethostname()}")
        self._passed_on = {name: os.environ[name] for name in settings.environment}
        with contextlib.ExitStack() as on_error:
            self._engine = on_error.enter_context(contextlib.closing(_connect()))
            try:
                image = self._engine.images.get(self._image).attrs["Config"]
            except docker.errors.APIError:
                raise NoServerError(
                    f"the Docker image {self._image} is not here; `docker build` or `docker pull` it"
                ) from None
            engine = self._engine.info()
            is_rootless = "name=rootless" in (engine.get("SecurityOptions") or ())
            self._arguments = {
                "mounts": mounts,
                **resource_arguments(options, engine["MemTotal"]),
                **user_arguments(options.get("user"), mounts, image.get("User") or "", is_rootless=is_rootless),
            }
            server_options = {key: value for key, value in options.items() if key in SERVER_OPTIONS}
            variables = {**dict(entry.partition("=")[::2] for entry in image.get("Env") or ()), **self._passed_on}
            if variables.get(_CAPACITY_VARIABLE):  # It may be a count of licences.
                server_options.setdefault("capacity", variables[_CAPACITY_VARIABLE])
            super().__init__(settings, server_options, count(options.get("containers", 1)))
            on_error.pop_all()

    @contextlib.contextmanager
    def _server(self) -> Iterator[tuple[str, ServerContainer]]:
        # As variables, the TLS files would show in `docker inspect`.
        pems = json.loads(self._environment[OWNER_VARIABLE])
        tls_files = {f"{_TLS_FOLDER}/{name}": pem.encode() for name, pem in pems.items()}
        tls_variables = {f"REMOTE_SIM_{name.upper()}": path for name, path in zip(pems, tls_files)}
        with contextlib.ExitStack() as cleanup:
            try:
                container = self._create({**tls_variables, OWNER_VARIABLE: "{}"}, cleanup)
                if tls_files:
                    container.put_files(tls_files)
                container.start()
            except docker.errors.APIError as error:
                raise NoServerError(f"the Docker engine cannot start {self._image}: {_reason(error)}") from None
            address = self._await_server(container)
            if tls_files:  # The server has read them, and no simulator has been built yet.
                container.put_files(dict.fromkeys(tls_files, b""))
            # The published port costs a hop through Docker's proxy.
            routes = [(host, _DATA_PORT) for host in container.own_hosts()]
            if published := container.published_port(_DATA_PORT):
                routes.append((_LOOPBACK, published))
            self._data_addresses[address] = routes
            cleanup.callback(self._data_addresses.pop, address, None)
            yield address, container

    def _create(self, variables: dict[str, str], cleanup: contextlib.ExitStack) -> ServerContainer:
        created = self._engine.containers.create(
            self._image,
            environment={
                # For a user that the image does not know by name, whom `getpass` could not look up.
                **({"LOGNAME": "sim"} if str(self._arguments.get("user"))[0].isdigit() else {}),
                **self._passed_on,
                **self._environment,
                **variables,
                "REMOTE_SIM_HOST": "0.0.0.0",
                "REMOTE_SIM_PORT": _PORT,
                "REMOTE_SIM_DATA_PORT": _DATA_PORT,
            },
            ports=dict.fromkeys((_PORT, _DATA_PORT), (_LOOPBACK, None)),
            labels={OWNER_LABEL: f"{socket.gethostname()}:{os.getpid()}"},
            stdin_open=True,
            detach=False,
            auto_remove=True,
            use_config_proxy=False,
            **self._arguments,
        )
        container = ServerContainer(created, self._settings.simulator_log, cleanup)
        self._guard(container.lifeline)
        return container

    def _await_server(self, container: ServerContainer) -> str:
        dialer = Dialer(self._settings, None)
        while not container.has_ended() and not self._closed.is_set():
            # Taken before the attempt, so that a stall of this process is not blamed on the port.
            is_last_attempt = time.monotonic() - container.listens_since > _REACH_S
            if port := container.published_port(_PORT):
                address = f"{_LOOPBACK}:{port}"
                with contextlib.suppress(grpc.FutureTimeoutError), dialer.channel(address) as channel:
                    grpc.channel_ready_future(channel).result(timeout=3 if is_last_attempt else 0.3)
                    return address
            if is_last_attempt and not container.has_ended():
                raise NoServerError(self._why_out_of_reach(container.listens_on, port))
            time.sleep(0.05)
        lines = "\n".join(container.last_lines)
        raise NoServerError(f"the container of {self._image} exited at start. Its log:\n{lines}")

    def _why_out_of_reach(self, listens_on: str, port: int | None) -> str:
        said = f"the server in {self._image} listens on {listens_on}"
        if listens_on != f"0.0.0.0:{_PORT}":
            return f"{said}, not on 0.0.0.0:{_PORT}. Take --host and --port out of the image's command"
        if port and self._settings.tls_ca and _accepts(port):
            return f"{said}, but the TLS handshake fails. Check `tls_ca`, and `tls_server_name` against the certificate"
        return (
            f"{said}, but the Docker engine's ports are out of reach: nothing answers on {_LOOPBACK}:{port}. "
            "The engine seems to be on another machine or network, as from a dev container. Run this with the "
            "engine's network (`--network=host`), or start the containers yourself and use a host:port or dns:// target"
        )

    def data_addresses(self, address: str, own_port: int, data_port: int) -> list[tuple[str, int]]:
        return self._data_addresses.get(address, []) if data_port == _DATA_PORT else []

    def explain(self) -> str:
        if reason := super().explain():
            return reason
        return "" if self._running else f"The image must run a simulator server on port {_PORT}."

    def _has_ended(self, handle: ServerContainer) -> bool:
        return handle.has_ended()

    def close(self) -> None:
        super().close()
        self._engine.close()


def _connect() -> docker.DockerClient:
    try:
        return docker.from_env()
    except docker.errors.DockerException as error:
        raise NoServerError(f"the Docker engine cannot be reached. Is it running? {error}") from None


def _reason(error: docker.errors.APIError) -> str:
    reason = str(error.explanation or error)
    return f"{reason}. `gpus` needs the NVIDIA Container Toolkit" if "device driver" in reason else reason


def _accepts(port: int) -> bool:
    with contextlib.suppress(OSError), socket.create_connection((_LOOPBACK, port), timeout=1):
        return True
    return False
