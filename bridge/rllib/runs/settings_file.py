"""Applies a file's worth of RLlib settings, and names any that RLlib would ignore or misread."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

from bridge.rllib.autoconfig import explicit_settings
from bridge.settings import unknown_key
from sim_protocol.errors import ConfigError

SECTIONS = (
    "training", "env_runners", "learners", "rl_module", "evaluation", "environment", "reporting",
    "fault_tolerance", "resources", "debugging", "multi_agent",
)  # fmt: skip
_MAY_BE_OFF = ("timeout_s", "grad_clip", "minibatch_size", "_per_iteration")
_SPELLINGS = {"lambda": "lambda_"}
# These belong to RLlib's old API stack, and the new one ignores them without a word.
_OLD_STACK = {"model": "model_config", "lr_schedule": "lr", "exploration_config": "explore"}
_HINTS = {
    **dict.fromkeys(("algo", "algorithm", "run"), "Choose the algorithm with --algo."),
    "stop": "Stop conditions are the --stop-* options.",
    "learning_rate": "RLlib calls it `lr`.",
    "batch_size": "RLlib calls it `train_batch_size_per_learner`.",
}
_GENERAL_HINT = "The keys are the arguments of RLlib's config methods."


def apply_settings(config: Any, settings: Any, source: str) -> None:
    """Takes each setting by itself, or under the name of the config method that it belongs to."""
    if not isinstance(settings, dict):
        raise ConfigError(f"{source} must hold `name: value` pairs, not a {type(settings).__name__}")
    section_of = {name: section for section in reversed(SECTIONS) for name in _parameters(config, section)}
    for key, value in settings.items():
        if key in SECTIONS:
            apply_settings(config, value or {}, f"{source}, under {key}")
            continue
        name = _SPELLINGS.get(key, key)
        if name in _OLD_STACK:
            raise ConfigError(f"`{name}` in {source} has no effect in this RLlib; use `{_OLD_STACK[name]}`")
        if name not in section_of:
            known = [] if key in _HINTS else [*section_of, *SECTIONS]
            raise unknown_key(key, known, source, _HINTS.get(key, _GENERAL_HINT))
        value = _checked(config, name, value, source)
        try:
            getattr(config, section_of[name])(**{name: value})
            explicit_settings.note(config, name)
        except (ValueError, TypeError, AssertionError) as error:
            raise ConfigError(f"`{key}` in {source}: {error}") from None


def _parameters(config: Any, method: str) -> set[str]:
    owners = [kind for kind in type(config).__mro__ if method in vars(kind)]
    found = [p for kind in owners for p in inspect.signature(vars(kind)[method]).parameters.values()]
    return {p.name for p in found if p.default is not p.empty}


def _checked(config: Any, name: str, value: Any, source: str) -> Any:
    if name == "model_config" and isinstance(value, dict):
        known = {field.name for field in dataclasses.fields(DefaultModelConfig)}
        for key in value.keys() - known:
            raise unknown_key(key, known, f"model_config in {source}")
    if name == "evaluation_config" and isinstance(value, dict):
        for key in value.keys() - vars(config).keys():
            raise unknown_key(key, vars(config), f"evaluation_config in {source}")
    default = getattr(config, name, None)
    if isinstance(default, bool) and not isinstance(value, bool):
        raise ConfigError(f"`{name}` in {source} must be true or false, not {value!r}")
    if type(default) in (int, float) and (isinstance(value, (str, bool)) and value != "auto"):
        raise ConfigError(f"`{name}` in {source} must be a number, not {value!r}")
    if type(default) in (int, float) and value is None and not name.endswith(_MAY_BE_OFF):
        raise ConfigError(f"`{name}` in {source} has no value")
    # 1e4 is a float to a parser, but RLlib counts with it.
    return int(value) if type(default) is int and isinstance(value, float) and value.is_integer() else value
