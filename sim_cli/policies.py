"""Opens the policies that `play` and `evaluate` are given, and finds the task to run them on."""

from __future__ import annotations

import os
import re
import sys
from typing import Collection, Mapping

import click

import sim_cli.quiet_ray  # noqa: F401
from bridge.extras import import_with_extra
from bridge.policies.actor import Actor
from bridge.policies.baselines import Controller, RandomActor
from bridge.policies.onnx_policy import OnnxPolicy, is_onnx
from bridge.policies.trained import TASK_KEYS, TrainedPolicy
from bridge.rllib.runs.run_record import comparable
from bridge.settings import changed
from sim_protocol.errors import ConfigError

RANDOM = "random"


def open_trained(path: str, *, explore: bool) -> TrainedPolicy:
    """A run, a checkpoint or an exported file. For the last, neither Ray nor torch is loaded."""
    if is_onnx(path) and not explore:
        return OnnxPolicy(path)
    _import_from_working_folder()
    policy: TrainedPolicy = import_with_extra("bridge.rllib.policy", "rllib").load_policy(path, explore=explore)
    import_with_extra("bridge.rllib.learning.threads", "rllib").ThreadLimit(may_grow=False)
    return policy


def open_actor(name: str, *, explore: bool, obeys_masks: bool) -> Actor:
    """A trained policy, `random`, or a controller as `module:function`."""
    if name == RANDOM:
        return RandomActor(obeys_masks=obeys_masks)
    if re.fullmatch(r".{2,}:[\w.]+", name) and not (os.path.exists(name) or is_onnx(name)):
        _import_from_working_folder()
        return Controller(name)
    return open_trained(name, explore=explore)


def _import_from_working_folder() -> None:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())


def shared_task(
    policies: Mapping[str, TrainedPolicy], given: Mapping[str, object], ignored: Collection[str] = ()
) -> dict[str, object]:
    """The env config that the policies were trained with, and with the changes that were given.

    Raises:
        ConfigError: if they differ in a key that is neither given nor `ignored`, so that no comparison would be fair.
    """
    config = dict(given)
    for key in {"target", *TASK_KEYS}.difference(ignored):
        saved = {name: policy.env_config for name, policy in policies.items() if key in policy.env_config}
        # A checkpoint that lacks the key had its default, whereas an exported file does not say.
        saved.update({name: {key: None} for name in policies if name not in saved and not is_onnx(name)})
        values = {name: changed(own, given)[key] or None for name, own in saved.items()}
        first = next(iter(values), "")
        for name, value in values.items():
            if _canonical(value) != _canonical(values[first]):
                remedy = {"target": "--target", "init": "--init", "reset_options": "--scenarios"}.get(key, "--env")
                raise ConfigError(f"{first} and {name} were trained with different `{key}`; choose one with {remedy}")
            config[key] = value
    init = config.get("init")
    for name, policy in policies.items():
        needed = policy.init_keys if isinstance(policy, OnnxPolicy) else []
        if missing := [key for key in needed if not (isinstance(init, dict) and key in init)]:
            click.echo(
                f"{name} was trained with `init` for {', '.join(missing)}, which it does not hold; see --init", err=True
            )
    return config


def _canonical(value: object) -> str:
    return repr(sorted(comparable({"": value}).items()))
