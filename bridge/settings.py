"""The `env_config` keys, checked once. docs/configuration.md explains each."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
import re
from collections.abc import Iterable, Mapping
from typing import Callable, SupportsFloat, TypeVar

from sim_protocol.errors import ConfigError
from sim_protocol.limits import MAX_INSTANCES

T = TypeVar("T")

_FLAGS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}


def unknown_key(key: object, known: Iterable[str], where: str, hint: str = "") -> ConfigError:
    """The error for a key that is not among the known ones, with the nearest of those."""
    names = sorted(known)
    if nearest := difflib.get_close_matches(str(key), names, n=1, cutoff=0.65):
        advice = f"; did you mean {nearest[0]!r}?"
    else:
        advice = f"; the keys are {', '.join(names)}." if 0 < len(names) < 40 else "."
    return ConfigError(f"unknown key {key!r} in {where}{advice} {hint}".rstrip())


def changed(saved: Mapping, changes: Mapping) -> dict:
    """A saved env config with changes. Constructor arguments change one by one, unless `init` is None."""
    config = {**saved, **changes}
    if isinstance(changes.get("init"), Mapping):
        config["init"] = {**(saved.get("init") or {}), **changes["init"]}
    return config


def number(value: object) -> float:
    """A finite number, or a ValueError. Text is taken too, since a URL holds nothing else."""
    if isinstance(value, bool) or not isinstance(value, (str, SupportsFloat)) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _seconds(value: object) -> float:
    if number(value) <= 0:
        raise ValueError
    return number(value)


def count(value: object) -> int:
    """A whole number of at least 1, or a ValueError."""
    if number(value) < 1 or not number(value).is_integer():
        raise ValueError
    return int(number(value))


def flag(value: object) -> bool:
    """True or false as people write it, or a KeyError."""
    return _FLAGS[str(value).strip().lower()]


def _mapping(value: object) -> dict:
    if not isinstance(value, Mapping):
        raise ValueError
    return dict(value)


def _text(value: object) -> str:
    if not isinstance(value, (str, os.PathLike)):
        raise ValueError
    return str.strip(os.fspath(value))


def _texts(value: object) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if isinstance(items, Mapping) or not isinstance(items, Iterable):
        raise ValueError
    return tuple(filter(None, map(_text, items)))


def _target(value: object) -> str:
    return value.strip() if isinstance(value, str) else ",".join(_texts(value))


def _setting(default: T, convert: Callable[[object], object], expected: str) -> T:
    return dataclasses.field(default=default, metadata={"convert": convert, "expected": expected})


def _duration(default: T) -> T:
    return _setting(default, _seconds, "a number of seconds above 0")


def _amount(default: T) -> T:
    return _setting(default, count, "a whole number of at least 1")


def _path(default: T) -> T:
    return _setting(default, _text, "a path")


def _choice(*choices: str) -> str:
    def convert(value: object) -> str:
        spellings = {choice.replace("_", ""): choice for choice in choices}
        return spellings[str(getattr(value, "value", value)).strip().lower().replace("_", "")]

    return _setting(choices[0], convert, " or ".join(map(repr, choices)))


@dataclasses.dataclass(frozen=True)
class Settings:
    """An env config, with every default filled in."""

    target: str = _setting("", _target, "a target such as 'host:50051', or a list of addresses")
    init: dict | None = _setting(None, _mapping, "a dict")
    reset_options: dict | None = _setting(None, _mapping, "a dict")
    render_mode: str | None = _setting(None, _text, "a name such as 'rgb_array'")
    num_envs: int = _amount(1)
    max_instances: int | None = _amount(None)
    on_lost: str = _choice("raise", "truncate")
    autoreset_mode: str = _choice("next_step", "same_step", "disabled")
    copy: bool = _setting(True, flag, "true or false")

    step_timeout_s: float | None = _duration(None)
    reset_timeout_s: float | None = _duration(None)
    start_timeout_s: float | None = _duration(None)
    hang_timeout_s: float = _duration(300.0)
    max_call_s: float = _duration(3600.0)
    heartbeat_timeout_s: float = _duration(8.0)
    connect_timeout_s: float | None = _duration(None)
    server_wait_s: float = _duration(600.0)

    lockstep: bool = _setting(False, flag, "true or false")
    crash_penalty: float | None = _setting(None, number, "a number")
    max_episode_steps: int | None = _amount(None)
    spread_starts: bool = _setting(True, flag, "true or false")
    action_masks: bool = _setting(True, flag, "true or false")
    simulator_log: str | None = _path(None)
    fault_dir: str = _path("~/ray_results/remote-sim-faults")

    grpc_only: bool = _setting(False, flag, "true or false")
    token_file: str | None = _path(None)
    tls_ca: str | None = _path(None)
    tls_cert: str | None = _path(None)
    tls_key: str | None = _path(None)
    tls_server_name: str | None = _setting(None, _text, "a host name")

    environment: tuple[str, ...] = _setting((), _texts, "a list of variable names, without their values")
    mounts: tuple[str, ...] = _setting((), _texts, "a list such as ['/models:/models:ro']")
    max_replicas: int | None = _amount(None)

    @classmethod
    def parse(cls, config: object, **overrides: object) -> Settings:
        """Checks an env config, or just a target. Raises a ConfigError that names the key which is wrong."""
        if isinstance(config, str):
            config = {"target": config}
        config = config or {}
        if not isinstance(config, Mapping):
            raise ConfigError(f"the env config must be a dict, not {type(config).__name__}")
        fields = {field.name: field.metadata for field in dataclasses.fields(cls)}
        values = {}
        for key, value in {**config, **overrides}.items():
            if key not in fields:
                raise unknown_key(key, fields, "the env config", "The simulator's own arguments go in `init`.")
            try:
                if value is not None:
                    values[key] = fields[key]["convert"](value)
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                got = type(value).__name__ if key == "environment" else repr(value)
                raise ConfigError(f"`{key}` must be {fields[key]['expected']}, not {got}") from None
        return cls(**values)

    @property
    def target_name(self) -> str:
        """The target for messages, without the code that `hosted_target` puts in it."""
        return re.sub(r"[?&]code=[^&]*", "", self.target)

    def __post_init__(self) -> None:
        if not self.target:
            raise ConfigError("the env config needs a `target`, such as 'local://CartPole-v1' or 'host:50051'")
        if self.num_envs > (limit := min(self.max_instances or MAX_INSTANCES, MAX_INSTANCES)):
            raise ConfigError(f"`num_envs` is {self.num_envs}, but `max_instances` allows {limit}")
        if self.crash_penalty is not None and self.crash_penalty > 0:
            raise ConfigError(f"`crash_penalty` is the reward for a crash, so write it as {-self.crash_penalty:g}")
        if self.heartbeat_timeout_s < 1.5:
            raise ConfigError("`heartbeat_timeout_s` must be at least 1.5, since servers may beat once a second")
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_cert and not self.tls_ca):
            raise ConfigError("`tls_cert` and `tls_key` go together, and need `tls_ca`")
        if any("=" in name for name in self.environment):
            raise ConfigError("`environment` takes names only, since the env config is saved in checkpoints")
