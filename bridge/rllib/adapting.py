"""Fits RLlib's defaults to a simulator's spaces. Checkpoints refer to these functions by name."""

from __future__ import annotations

import functools
from typing import Any

from gymnasium import spaces
from ray.rllib.connectors.common.flatten_observations import FlattenObservations
from ray.rllib.utils import force_list

from sim_protocol.conform import ARRAY_SPACES, inside
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import Spaces

SHARED_POLICY = "shared"


def to_shared_policy(agent: Any, *args: Any, **kwargs: Any) -> str:
    return SHARED_POLICY


def to_own_policy(agent: Any, *args: Any, **kwargs: Any) -> str:
    return str(agent)


def choose_policies(config: Any, real: Spaces) -> str:
    pairs = [(real.observation[agent], real.action[agent]) for agent in real.observation.spaces]
    if all(pair == pairs[0] for pair in pairs):
        config.multi_agent(policies={SHARED_POLICY}, policy_mapping_fn=to_shared_policy)
        return "one, since all agents have the same spaces"
    config.multi_agent(policies=set(map(str, real.observation.spaces)), policy_mapping_fn=to_own_policy)
    return "one for each agent, since their spaces differ"


def then_flatten(
    own: Any, multi_agent: bool, agents: Any, env: Any = None, spaces: Any = None, device: Any = None
) -> Any:
    return [
        *force_list(own(env, spaces, device) if own else None),
        FlattenObservations(multi_agent=multi_agent, agent_ids=agents),
    ]


def add_flattening(config: Any, observed: Any, multi_agent: bool) -> bool:
    """`observed` is the space after the user's own connectors. The default model takes only vectors and images."""
    by_agent = observed.spaces if multi_agent else {None: observed}
    unfit = [
        agent for agent, space in by_agent.items() if not (isinstance(space, spaces.Box) and len(space.shape) in (1, 3))
    ]
    for agent in unfit:
        _check_flat(by_agent[agent], "observation" if agent is None else inside("observation", agent))
    if unfit:
        flatten = functools.partial(
            then_flatten, config._env_to_module_connector, multi_agent, unfit if multi_agent else None
        )
        config.env_runners(env_to_module_connector=flatten)
    return bool(unfit)


def _check_flat(space: Any, path: str) -> None:
    if isinstance(space, (spaces.Dict, spaces.Tuple)):
        for key, member in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            _check_flat(member, inside(path, key))
    elif not isinstance(space, ARRAY_SPACES):
        raise ConfigError(
            f"{path} is a {type(space).__name__}, which RLlib's default model cannot take; "
            "give it a connector or a module"
        )
