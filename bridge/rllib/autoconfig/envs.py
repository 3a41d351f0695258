"""Finds the target for a config's env: that of a remote env, or local workers for an ordinary one."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import pkgutil
from typing import Mapping

import gymnasium
from gymnasium.spaces import Dict
from ray.rllib.env.env_context import EnvContext

from bridge.env import OneInstance, RemoteSimEnv
from bridge.nested import Nested
from bridge.rllib import compat
from bridge.rllib.hosting import EnvBuilder, takes_keywords
from bridge.rllib.multi_agent_env import RemoteSimMultiAgentEnv
from bridge.settings import Settings
from bridge.targets.local import hosted_target
from sim_protocol.errors import ConfigError

_ENV_CLASSES = (RemoteSimEnv, RemoteSimMultiAgentEnv)


class _WatchedContext(EnvContext):
    """Notes whether an env creator asks which runner or env it is for."""

    asked: str | None = None

    def __getattribute__(self, name: str) -> object:
        if name in ("worker_index", "vector_index", "num_workers"):
            self.asked = name
        return super().__getattribute__(name)


def is_remote(env: object) -> bool:
    """Whether a config's env is one of this package's own, so that its `env_config` holds a target."""
    return env in (*_ENV_CLASSES, "RemoteSim-v0", "bridge:RemoteSim-v0")


def find_env_config(env: object, env_config: Mapping[str, object]) -> tuple[dict[str, object], bool]:
    """The env config that reaches a config's env, and whether that is an ordinary one, which local workers host.

    Raises:
        ConfigError: if there is code around a remote env, which the runner would skip.
    """
    if is_remote(env):
        return dict(env_config), False
    context = _WatchedContext(env_config, worker_index=0)
    remote = _remote_env(env, context)
    if remote is None:
        return _hosting(env, env_config), True
    _refuse_skipped_code(remote)
    if context.asked:
        raise ConfigError(
            f"the env's creator reads `{context.asked}`, but is called only once, since runners share all instances. "
            "Let the simulator read REMOTE_SIM_INSTANCE instead, or draw its variant in reset()"
        )
    settings = remote._blocking.settings
    own = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Settings)}
    return {name: value for name, value in own.items() if value != getattr(Settings, name)}, False


def _remote_env(env: object, context: EnvContext) -> Nested:
    """The closed env that a class or a creator makes, if that is one of this package's, wrapped or not."""
    creator = compat.env_creator(env)
    if isinstance(creator, type) and not issubclass(creator, (OneInstance, gymnasium.Wrapper)):
        return None
    if not callable(creator):
        return None
    # Only calling a function shows what it makes.
    made = creator(**context) if takes_keywords(creator, context) else creator(context)
    if hasattr(made, "close"):
        made.close()
    inner = made
    while isinstance(inner, gymnasium.Wrapper):
        inner = inner.env
    return made if isinstance(inner, OneInstance) else None


def _hosting(env: object, env_config: Mapping[str, object]) -> dict[str, object]:
    creator = compat.env_creator(env)
    if isinstance(creator, str):
        return _hosting_by_name(creator, env_config)
    if not callable(creator):
        raise ConfigError(
            f"the config's env is {env!r}. Give it a class, a creator or an id, as in "
            "`config.environment(RemoteSimEnv, env_config={'target': 'local://CartPole-v1'})`"
        )
    name = env if isinstance(env, str) else getattr(creator, "__name__", "")
    return {"target": hosted_target(EnvBuilder(creator, env_config), name)}


def _hosting_by_name(name: str, env_config: Mapping[str, Nested]) -> dict[str, object]:
    spec = gymnasium.registry.get(name)
    if spec is None and ":" not in name:  # RLlib also takes the dotted path of a class.
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            return _hosting(pkgutil.resolve_name(name), env_config)
    if spec is None:
        return {"target": f"local://{name}", "init": dict(env_config) or None}
    # The spec goes along, since a worker would not know an id that this process has registered.
    return {
        "target": hosted_target(functools.partial(gymnasium.make, spec, disable_env_checker=True, **env_config), name)
    }


def _refuse_skipped_code(env: gymnasium.Env) -> None:
    methods = ("reset", "step", "action_masks")
    advice = "Move that code into the simulator's factory, or into a connector"
    if not isinstance(env, OneInstance) or not any(
        all(getattr(type(env), name) is getattr(kind, name) for name in methods) for kind in _ENV_CLASSES
    ):
        what = "wrapped in" if isinstance(env, gymnasium.Wrapper) else "a"
        raise ConfigError(f"the env is {what} {type(env).__name__}, whose code this runner would skip. {advice}")
    real = env._blocking.pool.spaces
    for name, space in (("observation_space", real.observation), ("action_space", real.action)):
        own = Dict(list(getattr(env, f"{name}s").items())) if real.multi_agent else getattr(env, name)
        if own != space:
            raise ConfigError(f"the env changes its `{name}` to {own}, but this runner would use {space}. {advice}")
