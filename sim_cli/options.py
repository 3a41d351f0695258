"""Options that several commands share."""

from __future__ import annotations

import contextlib
import functools
from typing import Callable

import click

from sim_cli.yaml_values import parse_argument, parse_json, parse_yaml
from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file

Command = Callable[..., None]

_MAX_FILE_BYTES = 1 << 20


def read_settings(file: str) -> object:
    """What a YAML or JSON settings file holds."""
    if file.lower().endswith(".py"):
        raise ConfigError(f"{file} is Python. Write its settings as YAML, or call `bridge.autoconfigure` on its config")
    text = read_file(file, "settings file")
    if len(text) > _MAX_FILE_BYTES:
        raise ConfigError(f"{file} is larger than 1 MiB, so it is no settings file")
    try:
        settings = parse_json(text) if file.lower().endswith(".json") else parse_yaml(text)
    except ValueError as error:
        raise ConfigError(f"{file} is unreadable: {error}") from None
    if settings is None:
        raise ConfigError(f"{file} holds no settings")
    return settings


def merge_pairs(context: object, parameter: object, texts: tuple[str, ...]) -> dict[str, object]:
    """Each text is KEY=VALUE, or a JSON object."""
    merged: dict[str, object] = {}
    for text in texts:
        key, equals, value = text.partition("=")
        try:
            if text.lstrip().startswith("{") and isinstance(pairs := parse_yaml(text), dict):
                merged.update(pairs)
            elif equals and key.strip():
                merged[key.strip()] = parse_argument(value)
            else:
                raise click.BadParameter(f"write {text!r} as KEY=VALUE or as a JSON object")
        except ValueError as error:
            raise click.BadParameter(f"{text!r} is unreadable: {error}") from None
    return merged


def pairs_option(*names: str, help: str, allow_from_autoenv: bool = True) -> Callable[[Command], Command]:
    """An option that takes KEY=VALUE any number of times, and gives one dict."""
    return click.option(
        *names,
        multiple=True,
        metavar="KEY=VALUE",
        callback=merge_pairs,
        help=help,
        allow_from_autoenv=allow_from_autoenv,
    )


def takes_target(command: Command) -> Command:
    """Adds TARGET and its options, and hands the command one `env_config`."""

    @click.argument("target")
    @pairs_option("--init", help="An argument for the simulator's constructor, or a JSON object of them.")
    @pairs_option("--env", help="A key of the env config, such as max_instances=4 or tls_ca=ca.pem.")
    @functools.wraps(command)
    def with_env_config(target: str, init: dict[str, object], env: dict[str, object], **arguments: object) -> None:
        command(env_config={**env, "target": target, **({"init": init} if init else {})}, **arguments)

    return with_env_config


class Count(click.ParamType):
    """A whole number, also as 1e6 or 1_000_000."""

    name = "integer"

    def convert(self, value: str | float, param: click.Parameter | None, ctx: click.Context | None) -> int:
        with contextlib.suppress(ValueError):
            if float(value) >= 1 and float(value).is_integer():
                return int(float(value))
        self.fail(f"{value!r} is not a whole number of at least 1", param, ctx)
