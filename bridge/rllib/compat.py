"""Patches of Ray and RLlib, and knowledge of their insides, with the reason for each."""

from __future__ import annotations

import contextlib
from typing import Hashable, Iterator

import ray
from ray._private.node import Node
from ray.rllib.connectors.connector_pipeline_v2 import ConnectorPipelineV2
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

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


def is_stock_pipeline(pipeline: ConnectorPipelineV2, skipped: int = 0) -> bool:
    """Whether a pipeline, after its first `skipped` pieces, is just what RLlib builds by default."""
    kinds = [type(piece) for piece in pipeline.connectors[skipped:]]
    names = sorted(kind.__name__ for kind in kinds if kind.__name__ not in _FOR_SEVERAL_AGENTS)
    is_rllibs = all(kind.__module__.startswith("ray.rllib.") for kind in kinds)
    return is_rllibs and names == sorted(_STOCK_CONNECTORS.get(type(pipeline).__name__, ()))


class _EpisodeWithAnAgentToCome(MultiAgentEpisode):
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
def without_api_server() -> Iterator[None]:
    """Surrounds `ray.init`. Even with the dashboard and usage reports off, its API server asks cloud metadata."""
    with _replaced(Node, "start_api_server", lambda *args, **kwargs: None):
        yield


@contextlib.contextmanager
def without_cluster() -> Iterator[None]:
    """Lets an algorithm with no remote part run with no Ray cluster, which takes seconds to start.

    RLlib would start one only to pass objects through its store, from this process to this process.
    """
    put, get = ray.put, ray.get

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
