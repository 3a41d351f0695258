"""Every private name of Ray and RLlib that this package uses, and every patch of them, with the reason for each.

A subclass that overrides a private method, or a wrapper on one object, must stay with its logic. Those are listed
in `OVERRIDDEN` and `WRAPPED`. tests/rllib/test_compat.py checks that each name here still exists, and that no
other module uses one.
"""

from __future__ import annotations

import contextlib
from typing import Callable, Hashable, Iterator, Sequence

import ray
import torch
from gymnasium import Space
from ray._private.node import Node
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.learner.learner import Learner
from ray.rllib.core.models.catalog import Catalog
from ray.rllib.core.models.configs import ModelConfig
from ray.rllib.core.models.torch.heads import TorchFreeLogStdMLPHead
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.env.env_runner_group import EnvRunnerGroup
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode
from ray.rllib.env.single_agent_episode import SingleAgentEpisode
from ray.rllib.utils.filter import MeanStdFilter
from ray.tune.registry import ENV_CREATOR, _global_registry
from ray.tune.search.variant_generator import _has_unresolved_values

from bridge.nested import Nested

# The private methods that this package's subclasses override or call on themselves, by the class that has them.
OVERRIDDEN = {
    "ray.rllib.env.single_agent_env_runner:SingleAgentEnvRunner": ["_sample"],
    "ray.rllib.env.multi_agent_env_runner:MultiAgentEnvRunner": ["_sample"],
    "ray.rllib.core.rl_module.torch:TorchRLModule": ["_forward", "_forward_inference", "_forward_train"],
    "ray.rllib.core.models.torch.base:TorchModel": ["_forward"],
    "ray.rllib.core.models.catalog:Catalog": ["_get_encoder_config"],
    "ray.rllib.core.learner.torch.torch_learner:TorchLearner": ["_make_batch_if_necessary"],
}
# The methods that are wrapped, for want of a hook: in driver.py, sampling/group_hooks.py, learning/replay.py
# and autoconfig/explicit_settings.py.
WRAPPED = {
    "ray.rllib.algorithms.algorithm:Algorithm": ["training_step", "get_state", "set_state"],
    "ray.rllib.env.env_runner_group:EnvRunnerGroup": [
        "foreach_env_runner",
        "foreach_env_runner_async_fetch_ready",
        "stop",
    ],
    "ray.rllib.core.learner.learner_group:LearnerGroup": ["update"],
    "ray.rllib.utils.replay_buffers.episode_replay_buffer:EpisodeReplayBuffer": ["sample"],
    "ray.rllib.algorithms.algorithm_config:AlgorithmConfig": [
        "env_runners",
        "evaluation",
        "fault_tolerance",
        "callbacks",
    ],
}
# What the patches at the end of this module replace for a while.
REPLACED = {
    "ray._private.node:Node": ["start_api_server"],
    "ray.rllib.core.models.torch.heads:TorchFreeLogStdMLPHead": ["_forward"],
    "ray.rllib.env.multi_agent_episode:MultiAgentEpisode": ["agent_ids"],
}
# Where a config keeps its connectors and its model.
MODEL_ATTRIBUTES = ("_env_to_module_connector", "_rl_module_spec")

_NOBODY = object()
# The connectors that RLlib adds by itself. Those of one pipeline are all there, or the user has removed some.
_ALWAYS = {"AddTimeDimToBatchAndZeroPad", "AddStatesFromEpisodesToBatch", "BatchIndividualItems", "NumpyToTensor"}
_STOCK_CONNECTORS = {
    "EnvToModulePipeline": {*_ALWAYS, "AddObservationsFromEpisodesToBatch"},
    "ModuleToEnvPipeline": {
        "GetActions", "TensorToNumpy", "UnBatchToIndividualItems", "RemoveSingleTsTimeRankFromBatch",
        "NormalizeAndClipActions", "ListifyDataForVectorEnv",
    },
    "LearnerConnectorPipeline": {
        *_ALWAYS, "AddOneTsToEpisodesAndTruncate", "AddObservationsFromEpisodesToBatch",
        "AddColumnsFromEpisodesToTrainBatch", "GeneralAdvantageEstimation",
    },
}  # fmt: skip
_FOR_SEVERAL_AGENTS = ("AgentToModuleMapping", "ModuleToAgentUnmapping")


# Configs. Their public properties mix what the user set with defaults, and their methods refuse or merge values.


def env_to_module_factory(config: AlgorithmConfig) -> Callable[..., object] | None:
    """The function that makes a config's own env-to-module connectors."""
    return config._env_to_module_connector


def set_env_to_module_factory(config: AlgorithmConfig, value: Callable[..., object] | None) -> None:
    """Replaces the function that makes a config's own env-to-module connectors."""
    config._env_to_module_connector = value


def learner_connector_factory(config: AlgorithmConfig) -> Callable[..., object] | None:
    """The function that makes a config's own learner connectors."""
    return config._learner_connector


def set_learner_connector_factory(config: AlgorithmConfig, value: Callable[..., object] | None) -> None:
    """Replaces the function that makes a config's own learner connectors."""
    config._learner_connector = value


def module_spec(config: AlgorithmConfig) -> RLModuleSpec | MultiRLModuleSpec:
    """The module spec that a config was given, without the algorithm's defaults. It may be None."""
    return config._rl_module_spec


def set_module_spec(config: AlgorithmConfig, value: RLModuleSpec | MultiRLModuleSpec | None) -> None:
    """Replaces the module spec that a config was given, without the algorithm's defaults."""
    config._rl_module_spec = value


def given_model_config(config: AlgorithmConfig) -> dict[str, Nested]:
    """The `model_config` that a config was given, without the defaults."""
    return config._model_config


def set_given_model_config(config: AlgorithmConfig, value: dict[str, Nested]) -> None:
    """Replaces the `model_config` that a config was given, without the defaults."""
    config._model_config = value


def given_batch_size(config: AlgorithmConfig) -> object:
    """`train_batch_size_per_learner` as it was set, which may be None or a search space."""
    return config._train_batch_size_per_learner


def has_optimizer_extras(config: AlgorithmConfig) -> bool:
    """Whether a config has a gradient scaler or schedulers of the learning rate."""
    return bool(config._torch_grad_scaler_class or config._torch_lr_scheduler_classes)


def spec_model_config(spec: RLModuleSpec) -> dict[str, Nested]:
    """A spec's `model_config` as a dict, also if it was given as a dataclass."""
    return spec._get_model_config()


def is_search_space(value: object) -> bool:
    """Whether a value is, or holds, something for Tune to choose."""
    return _has_unresolved_values({"value": value})


def env_creator(env: object) -> object:
    """What `register_env` has under a name. Anything else is returned as it is."""
    is_registered = isinstance(env, str) and _global_registry.contains(ENV_CREATOR, env)
    return _global_registry.get(ENV_CREATOR, env) if is_registered else env


# Runners. RLlib has no public way to replace only their stepping.


def env_to_module(runner: EnvRunner) -> ConnectorPipelineV2:
    """The connectors before a runner's module."""
    return runner._env_to_module


def module_to_env(runner: EnvRunner) -> ConnectorPipelineV2:
    """The connectors after a runner's module."""
    return runner._module_to_env


def weights_number(runner: EnvRunner) -> int:
    """The number of the update that a runner's weights come from."""
    return runner._weights_seq_no


def device(owner: EnvRunner | Learner) -> torch.device:
    """Where a runner's or a learner's module is."""
    return owner._device


def callbacks_of(runner: EnvRunner) -> list[RLlibCallback]:
    """A runner's callback objects."""
    return runner._callbacks


def earlier_chunks(runner: EnvRunner) -> dict[str, list[SingleAgentEpisode | MultiAgentEpisode]]:
    """By episode id, the chunks that `on_episode_end` is given as `prev_episode_chunks`."""
    return runner._ongoing_episodes_for_metrics


def set_running_episodes(runner: EnvRunner, episodes: list[SingleAgentEpisode | MultiAgentEpisode]) -> None:
    """Tells a runner which episodes run in its slots."""
    runner._ongoing_episodes = episodes


def new_episode(runner: EnvRunner, slot: int, episodes: list[SingleAgentEpisode | MultiAgentEpisode]) -> None:
    """Puts a new episode into a slot, and calls `on_episode_created`."""
    runner._new_episode(slot, episodes)


def call_episode_callback(
    runner: EnvRunner, name: str, slot: int, episodes: list[SingleAgentEpisode | MultiAgentEpisode]
) -> None:
    """Calls a callback such as `on_episode_step` for a slot's episode."""
    runner._make_on_episode_callback(name, slot, episodes)


def drop_agents_without_steps(multi_agent_runner: EnvRunner, chunk: MultiAgentEpisode) -> None:
    """Removes from a chunk the agents that took no step in it, which would crash the learner."""
    multi_agent_runner._prune_zero_len_sa_episodes(chunk)


def log_episode(runner: EnvRunner, *figures: object) -> None:
    """Logs an episode's length, return and duration, and with several agents their returns and steps."""
    runner._log_episode_metrics(*figures)


def count_steps_for_prometheus(runner: EnvRunner, steps: int) -> None:
    """Adds to the counter that Ray exports."""
    runner._metrics_num_env_steps_sampled.inc(steps)


def kill_runners(group: EnvRunnerGroup) -> None:
    """Ends a group's remote runners, without waiting for them."""
    group._worker_manager.clear()


# Learners, modules and connectors


def local_learner(algorithm: Algorithm) -> Learner | None:
    """An algorithm's learner, or None if it is in another process."""
    return algorithm.learner_group._learner


def count_update(learner: Learner) -> None:
    """Gives a learner's weights their next number, without which runners would not take them."""
    learner._weights_seq_no += 1


def log_off_policyness(learner: Learner, batches: dict[str, Nested]) -> None:
    """Logs how many updates old a batch's samples are."""
    learner._compute_off_policyness(batches)


def log_steps_trained(learner: Learner, batch: Nested) -> None:
    """Logs the counts of steps in a MultiAgentBatch."""
    learner._log_steps_trained_metrics(batch)


def learner_connector(learner: Learner) -> ConnectorPipelineV2:
    """The connectors that make a learner's batch."""
    return learner._learner_connector


def forward_train(module: TorchRLModule, batch: Nested) -> Nested:
    """A module's training pass, without the public method's switch of every layer's mode."""
    return module._forward_train(batch)


def forward(module: TorchRLModule, inputs: Nested, explore: bool, timestep: int) -> Nested:
    """A module's pass for acting, without the public method's switch of modes, which takes a fifth of it."""
    name = "forward_exploration" if explore else "forward_inference"
    if getattr(type(module), name) is not getattr(TorchRLModule, name):
        run = getattr(module, name)
    else:
        if module.training:
            module.eval()
        run = module._forward_exploration if explore else module._forward_inference
    return run(inputs, t=timestep) if explore else run(inputs)


def encoder_config(space: Space, model_config: dict[str, Nested]) -> ModelConfig:
    """The encoder that RLlib itself would choose for a space."""
    return Catalog._get_encoder_config(space, model_config)


def removed_keys(flattening: ConnectorV2) -> Sequence[str]:
    """The keys that a FlattenObservations leaves out."""
    return flattening._keys_to_remove


def flattens(flattening: ConnectorV2, agent: Hashable) -> bool:
    """Whether a FlattenObservations applies to an agent."""
    return not flattening._multi_agent or flattening._agent_ids is None or agent in flattening._agent_ids


def freeze_statistics(connector: ConnectorV2) -> None:
    """Keeps a MeanStdFilter connector as it was trained. Others stay as they are."""
    if hasattr(connector, "_update_stats"):
        connector._update_stats = False


def filter_of(connector: ConnectorV2, agent: Hashable) -> MeanStdFilter:
    """What a MeanStdFilter connector has learned for an agent, or for None."""
    return connector._filters[agent]


def is_stock_connector(connector: ConnectorV2) -> bool:
    """Whether a connector is one of those that RLlib adds by itself."""
    names = set(_FOR_SEVERAL_AGENTS).union(*_STOCK_CONNECTORS.values())
    return type(connector).__module__.startswith("ray.rllib.") and type(connector).__name__ in names


def is_stock_pipeline(pipeline: ConnectorPipelineV2, skipped: int = 0) -> bool:
    """Whether a pipeline, after its first `skipped` pieces, is just what RLlib builds by default."""
    kinds = [type(piece) for piece in pipeline.connectors[skipped:]]
    names = sorted(kind.__name__ for kind in kinds if kind.__name__ not in _FOR_SEVERAL_AGENTS)
    is_rllibs = all(kind.__module__.startswith("ray.rllib.") for kind in kinds)
    return is_rllibs and names == sorted(_STOCK_CONNECTORS.get(type(pipeline).__name__, ()))


# Patches


class _EpisodeWithAnAgentToCome(MultiAgentEpisode):
    """An episode that always lists one more agent, so that RLlib never finds all of them done."""

    __slots__ = ()

    @property
    def agent_ids(self) -> set[Hashable]:
        return {*self.agent_episodes, _NOBODY}


@contextlib.contextmanager
def ending_only_by_flags(episode: MultiAgentEpisode) -> Iterator[None]:
    """Surrounds `add_env_step`, which otherwise ends an episode once all agents that it has seen so far are done."""
    episode.__class__ = _EpisodeWithAnAgentToCome
    try:
        yield
    finally:
        episode.__class__ = MultiAgentEpisode


@contextlib.contextmanager
def with_any_batch_size() -> Iterator[None]:
    """Surrounds an export. The head for `free_log_std` takes the `len` of its batch, which would fix that size."""

    def run(head: TorchFreeLogStdMLPHead, inputs: torch.Tensor, **kwargs: object) -> torch.Tensor:
        mean = head.net(inputs)
        return torch.cat([mean, head.log_std.expand_as(mean)], -1)  # Only the mean matters to the likeliest action.

    with _replaced(TorchFreeLogStdMLPHead, "_forward", run):
        yield


@contextlib.contextmanager
def without_api_server() -> Iterator[None]:
    """Surrounds `ray.init`. Even with the dashboard and usage reports off, its API server asks cloud metadata."""
    with _replaced(Node, "start_api_server", lambda *args, **kwargs: None):
        yield


@contextlib.contextmanager
def without_cluster() -> Iterator[None]:
    """Lets an algorithm with no remote part run with no Ray cluster, which takes seconds to start.

    RLlib would start one only to pass objects through its store, from this process to this process.
    """
    put = ray.put
    get = ray.get

    def put_if_running(value: object, **options: object) -> object:
        return put(value, **options) if ray.is_initialized() else value

    def get_if_running(references: object, **options: object) -> object:
        is_stored = any(isinstance(item, ray.ObjectRef) for item in _as_list(references))
        return get(references, **options) if is_stored else references

    with _replaced(ray, "put", put_if_running), _replaced(ray, "get", get_if_running):
        yield


def _as_list(value: object) -> list[object]:
    return value if isinstance(value, list) else [value]


@contextlib.contextmanager
def _replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)
