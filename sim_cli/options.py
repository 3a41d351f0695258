"""Options that several commands share."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections import Counter
from typing import Any, Callable

import click
import yaml

from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file

_MAX_FILE_BYTES = 1 << 20


def _distinct(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    for key, times in Counter(key for key, _ in pairs).most_common(1):
        if times > 1:
            raise ValueError(f"the key {key!r} is given twice")
    return dict(pairs)


class _Loader(yaml.SafeLoader):
    """Reads 3e-4 as a number, as JSON and YAML 1.2 do, and refuses a key that stands twice."""

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        _distinct([(key.value, None) for key, _ in node.value if isinstance(key.value, str)])
        return super().construct_mapping(node, deep)


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), "-+.0123456789"
)


def parse_yaml(source: str | bytes) -> Any:
    return yaml.load(source, _Loader)


def parse_json(source: bytes) -> Any:
    return json.loads(source, object_pairs_hook=_distinct)


def read_settings(file: str) -> object:
    """What a YAML or JSON settings file holds."""
    if file.lower().endswith(".py"):
        raise ConfigError(f"{file} is Python. Write its settings as YAML, or call `bridge.autoconfigure` on its config")
    text = read_file(file, "settings file")
    if len(text) > _MAX_FILE_BYTES:
        raise ConfigError(f"{file} is larger than 1 MiB, so it is no settings file")
    try:
        settings = parse_json(text) if file.lower().endswith(".json") else parse_yaml(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{file} is unreadable: {error}") from None
    if settings is None:
        raise ConfigError(f"{file} holds no settings")
    return settings


def merge_pairs(context: Any, parameter: Any, texts: tuple[str, ...]) -> dict[str, Any]:
    """Each text is KEY=VALUE, or a JSON object."""
    merged: dict[str, Any] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        try:
            if text.lstrip().startswith("{"):
                merged.update(parse_yaml(text))
            elif equals and key.strip():
                merged[key.strip()] = parse_yaml(value) if value.strip() else ""
            else:
                raise click.BadParameter(f"write {text!r} as KEY=VALUE or as a JSON object")
        except (yaml.YAMLError, ValueError, RecursionError) as error:
            raise click.BadParameter(f"{text!r} is unreadable: {error}") from None
    return merged


def pairs_option(*names: str, help: str, **more: Any) -> Any:
    return click.option(*names, multiple=True, metavar="KEY=VALUE", callback=merge_pairs, help=help, **more)


def takes_target(command: Callable[..., Any]) -> Callable[..., Any]:
    """Adds TARGET and its options, and hands the command one `env_config`."""

    @click.argument("target")
    @pairs_option("--init", help="An argument for the simulator's constructor, or a JSON object of them.")
    @pairs_option("--env", help="A key of the env config, such as max_instances=4 or tls_ca=ca.pem.")
    @functools.wraps(command)
    def with_env_config(target: str, init: dict[str, Any], env: dict[str, Any], **arguments: Any) -> Any:
        return command(env_config={**env, "target": target, **({"init": init} if init else {})}, **arguments)

    return with_env_config


class Count(click.ParamType):
    """A whole number, also as 1e6 or 1_000_000."""

    name = "integer"

    def convert(self, value: Any, param: Any, ctx: Any) -> int:
        with contextlib.suppress(ValueError):
            if float(value) >= 1 and float(value).is_integer():
                return int(float(value))
        self.fail(f"{value!r} is not a whole number of at least 1", param, ctx)
