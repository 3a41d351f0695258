"""Builds a simulator from its name: a Gymnasium id, or `module:factory`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import pickle
import site
import sys
import sysconfig
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Callable, Iterator, Protocol

import gymnasium

from sim_protocol.env_context import EnvContext
from sim_protocol.errors import ConfigError, InvalidValueError
from sim_protocol.spaces import Spaces
from sim_server.options import Hosting
from sim_server.worker.multi_agent import adapt_multi_agent
from sim_server.worker.surroundings import apply_thread_count

_OLD_GYM_ADVICE = (
    "A simulator for the old `gym` needs `shimmy.GymV21CompatibilityV0(env=...)` around it, or for gym 0.26 "
    "`shimmy.GymV26CompatibilityV0(env=...)`"
)
_CONFIG_NAMES = ("config", "env_config", "cfg", "env_context", "ctx", "")
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


class Simulator(Protocol):
    """What a worker needs of a simulator."""

    def reset(self, *, seed: int | None, options: dict | None) -> object: ...

    def step(self, action: object) -> object: ...


class Factory:
    """A simulator's code, imported and ready to be built."""

    def __init__(self, hosting: Hosting) -> None:
        if os.getcwd() not in sys.path:
            sys.path.insert(0, os.getcwd())
        self._name = hosting.simulator
        self._function = pickle.loads(hosting.creator) if hosting.creator else _find_factory(self._name)
        self.cannot_render = ""  # why, if `build` had to leave out the `render_mode`
        apply_thread_count()

    def build(self, init: dict[str, object], render_mode: str) -> tuple[Simulator, Spaces]:
        """A new instance, with its spaces. Raises a ConfigError if it is no simulator that can be served."""
        env = self._construct(init, render_mode)
        apply_thread_count()
        _refuse_other_kinds(env, self._name)
        if adapted := adapt_multi_agent(env):
            return adapted  # type: ignore[return-value]
        for name in ("observation_space", "action_space"):
            if getattr(env, name, None) is None:
                raise ConfigError(f"the `{name}` of {self._name} is not set. Set it in the constructor, not in reset()")
        return env, Spaces(env.observation_space, env.action_space)

    def _construct(self, init: dict[str, object], render_mode: str) -> gymnasium.Env:
        function = self._function
        arguments = {**init, "render_mode": render_mode} if render_mode else init
        if function and (parameter := _config_parameter(function, arguments)):
            return _call_with_config(function, parameter.default, arguments)
        if function is None:
            function = functools.partial(gymnasium.make, self._name.rpartition(":")[2], disable_env_checker=True)
        try:
            return function(**arguments)
        except TypeError as error:
            if not (render_mode and ("'render_mode'" in str(error) or "takes no arguments" in str(error))):
                raise
        self.cannot_render = f"to be rendered, as for a video, {self._name} must take `render_mode` and define render()"
        return function(**init)


def reset(env: Simulator, spaces: Spaces, seed: int | None, options: dict | None) -> tuple:
    """Resets a simulator, and gives the outcome in the five parts of a step's."""
    try:
        outcome = env.reset(seed=seed, options=options)
    except TypeError as error:
        if "reset() got an unexpected keyword" not in str(error):
            raise
        raise ConfigError(f"{error}: it must take `seed` and `options`. {_OLD_GYM_ADVICE}") from None
    observation, info = _expect(outcome, "reset", "observation", "info")
    nothing = ({}, {}, {}) if spaces.multi_agent else (0.0, False, False)
    return (observation, *nothing, info)


def as_step_result(outcome: object) -> tuple:
    """What `step` returned, as a tuple of five."""
    return _expect(outcome, "step", "observation", "reward", "terminated", "truncated", "info")


def _expect(outcome: object, method: str, *names: str) -> tuple:
    if isinstance(outcome, (tuple, list)) and len(outcome) == len(names):
        return tuple(outcome)
    got = f"{len(outcome)} values" if isinstance(outcome, (tuple, list)) else f"a {type(outcome).__name__}"
    advice = f". {_OLD_GYM_ADVICE}" if method == "reset" or got == "4 values" else ""
    raise InvalidValueError(f"{method}() must return ({', '.join(names)}), but returned {got}{advice}")


@contextlib.contextmanager
def noting_sources(report: Callable[[dict[str, int]], None]) -> Iterator[None]:
    """Reports a checksum of each source file that the block imports, other than those of installed packages."""
    before = set(sys.modules)
    yield
    checksums = {}
    for name in sys.modules.keys() - before:
        file = inspect.getattr_static(sys.modules[name], "__file__", None)
        if isinstance(file, str) and file.endswith(".py") and not file.startswith(_INSTALLED):
            with contextlib.suppress(OSError):
                checksums[file] = zlib.crc32(Path(file).read_bytes())
    if checksums:
        report(checksums)


def _refuse_other_kinds(env: object, name: str) -> None:
    packages = {kind.__module__.partition(".")[0] for kind in type(env).__mro__}
    kinds = {kind.__name__ for kind in type(env).__mro__}
    space_package = type(getattr(env, "action_space", None)).__module__.partition(".")[0]
    if not (hasattr(env, "reset") and hasattr(env, "step")):
        raise ConfigError(f"{name} gave a {type(env).__name__}, which has no reset() and step()")
    if kinds & {"VectorEnv", "VecEnv"}:
        raise ConfigError(
            f"{name} gave a {type(env).__name__}, which is a batched VectorEnv. Serve one of its envs: "
            "the server runs as many as are needed, and --per-process packs them"
        )
    if ("gym" in packages and "gymnasium" not in packages) or space_package == "gym":
        raise ConfigError(f"{name} is written for `gym`, not Gymnasium. {_OLD_GYM_ADVICE}")
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        raise ConfigError(f"{name} is a `dm_env` simulator. It needs `shimmy.DmControlCompatibilityV0(env)` around it")


def _find_factory(name: str) -> Callable[..., gymnasium.Env] | None:
    """Imports the module. None for a Gymnasium id."""
    module_name, colon, attribute = name.rpartition(":")
    if "://" in name:
        raise ConfigError(f"{name} is a target, for clients. A server takes just {name.partition('://')[2]}")
    if not colon and name.endswith(".py"):
        raise ConfigError(f"name the class or function in that file too, as in {name}:MySimulator")
    if module_name == "__main__":
        raise ConfigError(
            "a worker cannot import `__main__`. Name the script's file, or give `autoconfigure` the class"
        )
    if not colon:
        return None
    # People type the file's name as readily as the module's.
    if module_name.endswith(".py") and os.path.isfile(module_name):
        folder, file = os.path.split(os.path.abspath(module_name))
        sys.path.insert(0, folder)
        module_name = file[: -len(".py")]
    module = importlib.import_module(module_name)
    if not all(word.isidentifier() for word in attribute.split(".")) or attribute in gymnasium.registry:
        return None
    return functools.reduce(getattr, attribute.split("."), module)  # type: ignore[return-value]


def _config_parameter(factory: Callable[..., object], arguments: dict[str, object]) -> inspect.Parameter | None:
    """The factory's first parameter, if that takes all the arguments as one dict."""
    try:
        first, *others = inspect.signature(factory).parameters.values()
    except ValueError:  # No parameters, or a compiled class without a signature.
        return None
    is_positional = first.kind in (first.POSITIONAL_ONLY, first.POSITIONAL_OR_KEYWORD)
    by_keyword = any(parameter.name in arguments for parameter in (first, *others))
    return first if first.name.lstrip("_") in _CONFIG_NAMES and is_positional and not by_keyword else None


def _call_with_config(
    factory: Callable[..., gymnasium.Env], default: object, given: dict[str, object]
) -> gymnasium.Env:
    """What is given is laid over the parameter's default."""
    if isinstance(default, Mapping):
        return factory(EnvContext({**default, **given}))
    if given or default is inspect.Parameter.empty:
        return factory(EnvContext(given))
    try:
        return factory()
    except (AttributeError, TypeError) as error:
        # RLlib always passes a dict, so its envs may well fail on their own default of None.
        if default is not None or "NoneType" not in str(error):
            raise
    return factory(EnvContext())
