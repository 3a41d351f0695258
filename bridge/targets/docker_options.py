"""Turns the options and mounts of a `docker://` target into what the engine is asked for."""

from __future__ import annotations

import os
import re
import socket
import sys
from pathlib import Path
from typing import Mapping, Sequence

from docker.types import DeviceRequest, Mount

from bridge.settings import count, number
from bridge.targets.base import Option
from sim_protocol.errors import ConfigError
from sim_protocol.sizes import SIZE_EXAMPLE, size_in_bytes

_MOUNT = re.compile(r"(?P<source>.+?):(?P<target>/[^:]*)(:(?P<mode>ro|rw))?")
_ALL_GPUS = -1


def _nano_cpus(text: str) -> int:
    if number(text) < 0.01:
        raise ValueError
    return round(number(text) * 1e9)


def _gpus(text: str) -> list[DeviceRequest]:
    if found := re.fullmatch(r"device=([-\w]+(?:,[-\w]+)*)", text):
        return [DeviceRequest(device_ids=found[1].split(","), capabilities=[["gpu"]])]
    if text == "0":
        return []
    return [DeviceRequest(count=_ALL_GPUS if text.lower() == "all" else count(text), capabilities=[["gpu"]])]


def _user(text: str) -> str:
    if not re.fullmatch(r"[-.\w]+(:[-.\w]+)?", text):
        raise ValueError
    return text


CONTAINER_OPTIONS = {
    "memory": Option(size_in_bytes, SIZE_EXAMPLE),
    "cpus": Option(_nano_cpus, "a number of at least 0.01"),
    "gpus": Option(_gpus, "a count, `all`, or devices as in device=0,2"),
    "shm_size": Option(size_in_bytes, SIZE_EXAMPLE),
    "user": Option(_user, "a user with an optional group, such as 1000:1000"),
}


def parse_mount(text: str) -> Mount:
    """One entry of `mounts`."""
    if not (found := _MOUNT.fullmatch(text)):
        raise ConfigError(f"the mount {text!r} is not HOST_PATH:/CONTAINER_PATH, with an optional :ro or :rw")
    source = Path(found["source"]).expanduser().resolve()
    if not source.exists():
        raise ConfigError(f"the mount {text!r} names {source}, which does not exist on {socket.gethostname()}")
    return Mount(found["target"], str(source), type="bind", read_only=found["mode"] == "ro")


def resource_arguments(options: Mapping[str, object], engine_memory_bytes: int) -> dict[str, object]:
    """The arguments of `containers.create` for memory, CPUs and GPUs."""
    return {
        "mem_limit": options.get("memory"),
        "memswap_limit": options.get("memory"),  # Or a leak would swap before it met the limit.
        "nano_cpus": options.get("cpus"),
        "device_requests": options.get("gpus"),
        # As much as Linux gives outside a container, in place of Docker's 64 MB. Only what is used takes memory.
        "shm_size": options.get("shm_size") or engine_memory_bytes // 2,
    }


def user_arguments(chosen: object, mounts: Sequence[Mount], image_user: str, *, is_rootless: bool) -> dict[str, object]:
    """The arguments of `containers.create` that say who runs the server. They are empty for the image's own user."""
    writable = [mount["Source"] for mount in mounts if not mount["ReadOnly"]]
    name, _, image_group = image_user.partition(":")
    # The image's group keeps its working folder and home writable.
    groups = [image_group] if image_group else []
    if chosen:
        return {"user": chosen, "group_add": groups}
    if not writable or name in ("", "0", "root") or sys.platform == "win32":
        return {}
    if is_rootless:  # There, a container's root is the user who runs the engine.
        return {"user": "0:0", "group_add": groups}
    user = f"{os.getuid()}:{os.getgid()}"
    if os.getuid():
        return {"user": user, "group_add": [*groups, *map(str, os.getgroups())]}
    # Root's rights are not handed to the simulator if those of the folders' owner will do.
    owners = {f"{status.st_uid}:{status.st_gid}" for status in map(os.stat, writable)}
    return {"user": owners.pop() if len(owners) == 1 else user, "group_add": groups}
