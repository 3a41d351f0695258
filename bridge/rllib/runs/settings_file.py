"""Applies a file's worth of RLlib settings, and names all that RLlib would ignore or misread."""

from __future__ import annotations

import dataclasses
import inspect
import pkgutil
from typing import Mapping

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.rllib.models.utils import get_activation_fn
from ray.rllib.utils import force_list

from bridge.rllib.autoconfig import explicit_settings
from bridge.rllib.autoconfig.ignored_settings import ignored_model_settings, ignored_settings
from bridge.settings import unknown_key
from sim_protocol.errors import ConfigError

SECTIONS = (
    "training", "env_runners", "learners", "rl_module", "evaluation", "environment", "reporting",
    "fault_tolerance", "resources", "debugging", "multi_agent",
)  # fmt: skip
_MAY_BE_OFF = ("timeout_s", "grad_clip", "minibatch_size", "_per_iteration")
# What earlier versions of RLlib, and its own example files, call them.
_RENAMED = {
    "lambda": "lambda_",
    "num_sgd_iter": "num_epochs",
    "sgd_minibatch_size": "minibatch_size",
    "num_workers": "num_env_runners",
    "num_rollout_workers": "num_env_runners",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_gpus_per_worker": "num_gpus_per_env_runner",
    "custom_resources_per_worker": "custom_resources_per_env_runner",
    "num_learner_workers": "num_learners",
    "num_cpus_per_learner_worker": "num_cpus_per_learner",
    "num_gpus_per_learner_worker": "num_gpus_per_learner",
    "num_cpus_for_local_worker": "num_cpus_for_main_process",
    "evaluation_num_workers": "evaluation_num_env_runners",
    "model_config_dict": "model_config",
    "metrics_smoothing_episodes": "metrics_num_episodes_for_smoothing",
    "target_update_frequency": "target_network_update_freq",
    "ignore_worker_failures": "ignore_env_runner_failures",
    "recreate_failed_workers": "restart_failed_env_runners",
    "recreate_failed_env_runners": "restart_failed_env_runners",
    "max_num_worker_restarts": "max_num_env_runner_restarts",
    "delay_between_worker_restarts_s": "delay_between_env_runner_restarts_s",
    "num_consecutive_worker_failures_tolerance": "num_consecutive_env_runner_failures_tolerance",
    "worker_health_probe_timeout_s": "env_runner_health_probe_timeout_s",
    "worker_restore_timeout_s": "env_runner_restore_timeout_s",
    "validate_workers_after_construction": "validate_env_runners_after_construction",
    "callbacks_class": "callbacks",
}
_HINTS = {
    **dict.fromkeys(("algo", "algorithm", "run"), "Choose the algorithm with --algo."),
    "env": "The simulator is the command's TARGET, as in local://CartPole-v1.",
    **dict.fromkeys(("observation_space", "action_space"), "The spaces are the simulator's own."),
    "stop": "Stop conditions are the --stop-* options.",
    "output": "To keep the transitions, use --record DIR.",
    "learning_rate": "RLlib calls it `lr`.",
    "batch_size": "RLlib calls it `train_batch_size_per_learner`.",
    "vf_share_layers": "It belongs under `model_config`.",
}
_GENERAL_HINT = "The keys are the arguments of RLlib's config methods."
# These say what holds anyway.
_ALWAYS = {"framework": "torch", "enable_rl_module_and_learner": True, "enable_env_runner_and_connector_v2": True}
_SCALING = ("scale_observations", "scale_rewards")
_DEPRECATED = -1


def apply_settings(config: AlgorithmConfig, settings: object, source: str) -> None:
    """Takes each setting by itself, or under the name of the config method that it belongs to.

    Raises:
        ConfigError: with a line for each setting that cannot be honoured.
    """
    file = _SettingsFile(config)
    if experiment := _tune_experiment(settings):
        file.problems.append(
            f"{source} is a Tune experiment. Give its `env` as the TARGET, as in local://{experiment.get('env')}, "
            "its `run` as --algo and its `stop` as --stop-* options, and keep only what is under `config`"
        )
        settings = experiment.get("config") or {}
    file.apply(settings, source)
    if file.problems:
        raise ConfigError("\n".join(file.problems))


def _tune_experiment(settings: object) -> Mapping[str, object] | None:
    candidates = [settings, *settings.values()] if isinstance(settings, dict) else []
    return next((found for found in candidates if isinstance(found, dict) and {"run", "config"} <= set(found)), None)


class _SettingsFile:
    """Applies settings to a config, and gathers a line in `problems` for each that it refuses."""

    def __init__(self, config: AlgorithmConfig) -> None:
        self._config = config
        self._defaults = type(config)()
        self._ignored = ignored_settings(config)
        self._parameters = {
            name: (section, parameter)
            for section in reversed(SECTIONS)
            for name, parameter in _parameters(config, section).items()
            if name not in _HINTS
        }
        self._given: dict[str, object] = {}
        self.problems: list[str] = []

    def apply(self, settings: object, source: str) -> None:
        if not isinstance(settings, dict):
            raise ConfigError(f"{source} must hold `name: value` pairs, not a {type(settings).__name__}")
        for key, value in settings.items():
            try:
                if key in SECTIONS:
                    self.apply(value or {}, f"{source}, under {key}")
                else:
                    self._set(str(key), value, source)
            except ConfigError as error:
                self.problems.append(str(error))

    def _set(self, key: str, value: object, source: str) -> None:
        name = _RENAMED.get(key, key)
        if self._given.setdefault(name, value) != value:
            raise ConfigError(f"`{name}` is given twice in {source}, the second time as `{key}`")
        if name == "callbacks":
            self._config.callbacks([_callback_class(item, source) for item in force_list(value)])
        elif self._has_effect(name, value, source):
            value = self._checked(name, value, source)
            try:
                getattr(self._config, self._parameters[name][0])(**{name: value})
            except (ValueError, TypeError, AssertionError, AttributeError) as error:
                raise ConfigError(f"`{key}` in {source}: {error}") from None
            explicit_settings.note(self._config, name)

    def _has_effect(self, name: str, value: object, source: str) -> bool:
        """False for a setting that only says what holds anyway. One that would be ignored is refused."""
        if name in _ALWAYS:
            if value != _ALWAYS[name]:
                raise ConfigError(f"`{name}` in {source} can only be {_ALWAYS[name]}")
            return False
        if name in self._ignored:
            if value != getattr(self._defaults, name, None) and not (name == "num_gpus" and value == 0):
                raise ConfigError(f"`{name}` in {source} has no effect in this RLlib; {self._ignored[name]}")
            return False
        if name not in self._parameters:
            known = [] if name in _HINTS else [*(self._parameters.keys() - self._ignored.keys()), *SECTIONS]
            raise unknown_key(name, known, source, _HINTS.get(name, _GENERAL_HINT))
        return True

    def _checked(self, name: str, value: object, source: str) -> object:
        if name == "model_config" and isinstance(value, dict):
            return self._model_config(value, f"model_config in {source}")
        if name == "evaluation_config" and isinstance(value, dict):
            return self._evaluation_config(value, f"evaluation_config in {source}")
        annotation = self._parameters[name][1].annotation
        return _of_type(name, value, getattr(self._defaults, name, None), str(annotation), source)

    def _evaluation_config(self, overrides: dict[str, object], source: str) -> dict[str, object]:
        checked = {}
        for key, value in overrides.items():
            name = _RENAMED.get(key, key)
            if name == "env":
                checked[name] = value
            elif self._has_effect(name, value, source):
                checked[name] = self._checked(name, value, source)
        return checked

    def _model_config(self, given: dict[str, object], source: str) -> dict[str, object]:
        types = {field.name: str(field.type) for field in dataclasses.fields(DefaultModelConfig)}
        defaults = {**dataclasses.asdict(DefaultModelConfig()), **dict.fromkeys(_SCALING, True)}
        ignored = ignored_model_settings(self._config, list(types))
        checked = {}
        for key, value in given.items():
            if key not in defaults:
                raise unknown_key(key, defaults, source)
            value = checked[key] = _of_type(key, value, defaults[key], types.get(key, "bool"), source)
            if key in ignored and value != defaults[key]:
                raise ConfigError(f"`{key}` in {source} has no effect in this RLlib; {ignored[key]}")
            if key.endswith("_activation"):
                try:
                    get_activation_fn(value, "torch")
                except ValueError:
                    raise ConfigError(f"`{key}` in {source} must be a name such as relu, not {value!r}") from None
        return checked


def _parameters(config: AlgorithmConfig, method: str) -> dict[str, inspect.Parameter]:
    owners = [kind for kind in reversed(type(config).__mro__) if method in vars(kind)]
    found = [parameter for kind in owners for parameter in inspect.signature(vars(kind)[method]).parameters.values()]
    return {parameter.name: parameter for parameter in found if parameter.default not in (parameter.empty, _DEPRECATED)}


def _of_type(name: str, value: object, default: object, annotation: str, source: str) -> object:
    """The value, if it is of a type that its default or its annotation allows."""
    where = f"`{name}` in {source}"
    value = None if value == "None" else value  # As Python spells it.
    is_number = type(default) in (int, float) or (default is None and ("int" in annotation or "float" in annotation))
    if isinstance(default, bool) and not isinstance(value, bool):
        raise ConfigError(f"{where} must be true or false, not {value!r}")
    if isinstance(default, dict) and not isinstance(value, dict):
        raise ConfigError(f"{where} must hold `name: value` pairs, not {value!r}")
    if "hiddens" in name and not (isinstance(value, list) and all(type(size) is int and size > 0 for size in value)):
        raise ConfigError(f"{where} must be a list of sizes such as [64, 64], not {value!r}")
    if "Callable" in annotation and "str" not in annotation and value is not None:
        raise ConfigError(f"{where} takes Python code; start from `bridge.recommended_config` in a script")
    if not is_number or "Dict" in annotation:
        return value
    takes_pairs = any(word in annotation for word in ("List", "Tuple", "list", "tuple"))
    is_wrong_text = isinstance(value, str) and not (value == "auto" and "str" in annotation)
    if is_wrong_text or isinstance(value, (bool, dict)) or (isinstance(value, list) and not takes_pairs):
        raise ConfigError(f"{where} must be a number, not {value!r}")
    if value is None and default is not None and not name.endswith(_MAY_BE_OFF):
        raise ConfigError(f"{where} has no value")
    if isinstance(value, float) and "int" in annotation and "float" not in annotation:
        if not value.is_integer():
            raise ConfigError(f"{where} must be a whole number, not {value!r}")
        return int(value)  # 1e4 is a float to a parser, but RLlib counts with it.
    return value


def _callback_class(name: object, source: str) -> type:
    try:
        found = pkgutil.resolve_name(str(name).replace(".py:", ":"))
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(f"`callbacks` in {source} must be module:Class, and {name} is not one: {error}") from None
    if not (isinstance(found, type) and issubclass(found, RLlibCallback)):
        raise ConfigError(f"`callbacks` in {source} names {name}, which is no subclass of RLlibCallback")
    return found
