"""The functions that `autoconfigure` puts into a config. Checkpoints name them."""

from __future__ import annotations

from typing import Callable, Hashable, Sequence

from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.utils import force_list

from bridge.rllib.recording.masks import AddMasksToTrainBatch

SHARED_POLICY = "shared"

MakesConnectors = Callable[..., object]


def to_shared_policy(agent: Hashable, *args: object, **kwargs: object) -> str:
    """Maps every agent to one policy."""
    return SHARED_POLICY


def to_own_policy(agent: Hashable, *args: object, **kwargs: object) -> str:
    """Maps each agent to the policy of its name."""
    return str(agent)


def then_flatten(
    own: MakesConnectors | None,
    multi_agent: bool,
    agents: Sequence[Hashable] | None,
    env: object = None,
    spaces: object = None,
    device: object = None,
) -> list[ConnectorV2]:
    """The user's env-to-module connectors, and then one that flattens observations."""
    return [
        *force_list(own(env, spaces, device) if own else None),
        FlattenObservations(multi_agent=multi_agent, agent_ids=agents),
    ]


def then_add_masks(own: MakesConnectors | None, *spaces: object) -> list[ConnectorV2]:
    """The user's learner connectors, and then one that adds action masks."""
    return [*force_list(own(*spaces) if own else None), AddMasksToTrainBatch()]
