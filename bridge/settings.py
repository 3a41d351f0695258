"""The `env_config` keys, checked once. docs/configuration.md explains each."""

from __future__ import annotations

import dataclasses
import difflib
import math
import os
from collections.abc import Iterable, Mapping
from typing import Any, Callable

from sim_protocol.errors import ConfigError
from sim_protocol.limits import MAX_INSTANCES


def unknown_key(key: Any, known: Iterable[str], where: str, hint: str = "") -> ConfigError:
    names = sorted(known)
    if nearest := difflib.get_close_matches(str(key), names, n=1, cutoff=0.65):
        advice = f"; did you mean {nearest[0]!r}?"
    else:
        advice = f"; the keys are {', '.join(names)}." if 0 < len(names) < 40 else "."
    return ConfigError(f"unknown key {key!r} in {where}{advice} {hint}".rstrip())


def changed(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A saved env config with changes. Constructor arguments change one by one, unless `init` is None."""
    config = {**saved, **changes}
    if isinstance(changes.get("init"), Mapping):
        config["init"] = {**(saved.get("init") or {}), **changes["init"]}
    return config


def number(value: Any) -> float:
    # Text is taken too, because YAML reads 1e3 as text, and a URL holds nothing else.
    if isinstance(value, bool) or not math.isfinite(float(value)):
        raise ValueError
    return float(value)


def _seconds(value: Any) -> float:
    if number(value) <= 0:
        raise ValueError
    return float(value)


def count(value: Any) -> int:
    if number(value) < 1 or not number(value).is_integer():
        raise ValueError
    return int(number(value))


def flag(value: Any) -> bool:
    return {"true": True, "1": True, "false": False, "0": False}[str(value).strip().lower()]


def _mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise ValueError
    return dict(value)


def _text(value: Any) -> str:
    return str.strip(os.fspath(value))


def _texts(value: Any) -> tuple[str, ...]:
    items = value.split(",") if isinstance(value, str) else value
    if isinstance(items, Mapping):
        raise ValueError
    return tuple(filter(None, map(_text, items)))


def _target(value: Any) -> str:
    return value.strip() if isinstance(value, str) else ",".join(_texts(value))


def _setting(default: Any, convert: Callable[[Any], Any], expected: str) -> Any:
    return dataclasses.field(default=default, metadata={"convert": convert, "expected": expected})


def _duration(default: float | None = None) -> Any:
    return _setting(default, _seconds, "a number of seconds above 0")


def _amount(default: int | None = None) -> Any:
    return _setting(default, count, "a whole number of at least 1")


def _path(default: str | None = None) -> Any:
    return _setting(default, _text, "a path")


def _choice(*choices: str) -> Any:
    def convert(value: Any) -> str:
        spellings = {choice.replace("_", ""): choice for choice in choices}
        return spellings[getattr(value, "value", value).strip().lower().replace("_", "")]

    return _setting(choices[0], convert, " or ".join(map(repr, choices)))


@dataclasses.dataclass(frozen=True)
class Settings:
    target: str = _setting("", _target, "a target such as 'host:50051', or a list of addresses")
    init: dict[str, Any] | None = _setting(None, _mapping, "a dict")
    reset_options: dict[str, Any] | None = _setting(None, _mapping, "a dict")
    render_mode: str | None = _setting(None, _text, "a name such as 'rgb_array'")
    num_envs: int = _amount(1)
    max_instances: int | None = _amount()
    on_lost: str = _choice("raise", "truncate")
    autoreset_mode: str = _choice("next_step", "same_step", "disabled")

    step_timeout_s: float | None = _duration()
    reset_timeout_s: float | None = _duration()
    start_timeout_s: float | None = _duration()
    hang_timeout_s: float = _duration(300.0)
    max_call_s: float = _duration(3600.0)
    heartbeat_timeout_s: float = _duration(8.0)
    connect_timeout_s: float | None = _duration()
    server_wait_s: float = _duration(600.0)

    lockstep: bool = _setting(False, flag, "true or false")
    crash_penalty: float | None = _setting(None, number, "a number")
    max_episode_steps: int | None = _amount()
    spread_starts: bool = _setting(True, flag, "true or false")
    action_masks: bool = _setting(True, flag, "true or false")
    simulator_log: str | None = _path()
    fault_dir: str = _path("~/ray_results/remote-sim-faults")

    grpc_only: bool = _setting(False, flag, "true or false")
    token_file: str | None = _path()
    tls_ca: str | None = _path()
    tls_cert: str | None = _path()
    tls_key: str | None = _path()
    tls_server_name: str | None = _setting(None, _text, "a host name")

    environment: tuple[str, ...] = _setting((), _texts, "a list of variable names, without their values")
    mounts: tuple[str, ...] = _setting((), _texts, "a list such as ['/models:/models:ro']")
    max_replicas: int | None = _amount()

    @classmethod
    def parse(cls, config: Any, **overrides: Any) -> Settings:
        if isinstance(config, str):
            config = {"target": config}
        if not isinstance(config or {}, Mapping):
            raise ConfigError(f"the env config must be a dict, not {type(config).__name__}")
        fields, values = {field.name: field.metadata for field in dataclasses.fields(cls)}, {}
        for key, value in {**(config or {}), **overrides}.items():
            if key not in fields:
                raise unknown_key(key, fields, "the env config", "The simulator's own arguments go in `init`.")
            try:
                if value is not None:
                    values[key] = fields[key]["convert"](value)
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
                got = type(value).__name__ if key == "environment" else repr(value)
                raise ConfigError(f"`{key}` must be {fields[key]['expected']}, not {got}") from None
        return cls(**values)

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
