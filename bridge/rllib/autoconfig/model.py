"""Fits a config's policies, connectors and default model to a simulator's spaces."""

from __future__ import annotations

import copy
import functools
from typing import Hashable

from gymnasium import Space, spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.multi_rl_module import MultiRLModuleSpec
from ray.rllib.core.rl_module.rl_module import RLModuleSpec

from bridge import fitting
from bridge.masks import FROM_METHOD, IN_INFO, IN_OBSERVATION, find_mask, has_choices
from bridge.rllib import adapting, compat
from bridge.rllib.autoconfig import validation
from bridge.rllib.autoconfig.table import Choice, Table
from bridge.rllib.learning import catalogs, modules
from bridge.rllib.plan import Style, plan_of, style_of, update_plan
from bridge.rllib.recording.spaces import Fitting, PolicySpaces
from bridge.settings import Settings
from bridge.survey import Survey
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import MASK_KEY, Spaces

# A subclass comes before its base.
_MODELS = {
    APPOConfig: (modules.APPOModule, catalogs.AnyPPOCatalog),
    IMPALAConfig: (modules.IMPALAModule, catalogs.AnyPPOCatalog),
    PPOConfig: (modules.PPOModule, catalogs.AnyPPOCatalog),
    SACConfig: (modules.SACModule, catalogs.AnySACCatalog),
    DQNConfig: (modules.DQNModule, catalogs.AnyDQNCatalog),
}
# For a connector of the user's own, which does not say how far it looks back.
_UNKNOWN_LOOKBACK = 16


def choose_policies(config: AlgorithmConfig, real: Spaces, table: Table) -> None:
    """Gives agents policies, if the config names none."""
    if not config.is_multi_agent:
        pairs = [(own.observation, own.action) for own in real.agents.values()]
        if all(pair == pairs[0] for pair in pairs):
            config.multi_agent(policies={adapting.SHARED_POLICY}, policy_mapping_fn=adapting.to_shared_policy)
            table.rows["policies"] = Choice(1, "all agents have the same spaces")
        else:
            policies = set(map(str, real.agents))
            config.multi_agent(policies=policies, policy_mapping_fn=adapting.to_own_policy)
            table.rows["policies"] = Choice(len(policies), "one for each agent, since their spaces differ")
    kind = getattr(config, "replay_buffer_config", {}).get("type") if style_of(config) is Style.REPLAY else None
    if kind in ("EpisodeReplayBuffer", "PrioritizedEpisodeReplayBuffer"):
        config.replay_buffer_config = {**config.replay_buffer_config, "type": f"MultiAgent{kind}"}
        table.rows["replay buffer"] = Choice("multi-agent", "RLlib's usual one takes only one agent")
    validation.check_policy_mapping(config, real.agents)


def has_default_model(config: AlgorithmConfig) -> bool:
    """Whether every policy has RLlib's default module for one of the five algorithms, or the one made from it here."""
    model = _model_for(config)
    if model is None or config.get_default_rl_module_spec().module_class not in model[0].__mro__:
        return False
    return all(
        (spec.module_class is None or spec.module_class in model[0].__mro__) and spec.catalog_class in (None, model[1])
        for spec in _specs(config).values()
    )


def fit_model(config: AlgorithmConfig, real: Spaces, table: Table, *, is_recommended: bool) -> None:
    """Installs the default model, and whatever it needs to take the simulator's spaces."""
    _undo_flattening(config)
    fitting.check_actions(real.action)
    fit: Fitting = {"left_out": []}
    if not compat.env_to_module_factory(config) or fitting.unfit_leaves(
        _observed(config, real, fit), multi_agent=real.multi_agent
    ):
        fit["left_out"] = fitting.unfit_leaves(real.observation, multi_agent=real.multi_agent)
    for path in fit["left_out"]:
        table.rows[fitting.name_of("observation", path)] = Choice("left out", "no model can take such a leaf")
    update_plan(config, {"fitting": fit})
    seen = PolicySpaces(real, fit)
    validation.check_action_space(config, real, seen.action_space)

    observed = _observed(config, real, fit)
    if unfit := fitting.unfit_leaves(observed, multi_agent=real.multi_agent):
        name = fitting.name_of("observation", unfit[0])
        raise ConfigError(f"after your connectors, {name} is a kind of space that the default model cannot take")
    by_agent: dict[Hashable, Space] = dict(observed) if real.multi_agent else {None: observed}  # type: ignore[call-overload]
    nested = [agent for agent, space in by_agent.items() if not _is_one_array(space)]
    if nested:
        agents = nested if real.multi_agent else None
        compat.set_env_to_module_factory(
            config,
            functools.partial(adapting.then_flatten, compat.env_to_module_factory(config), real.multi_agent, agents),
        )
        table.rows["connector"] = Choice("flatten", "the model takes one array")
    plan: catalogs.ModelPlan = {"images": {}, "is_recommended": is_recommended}
    for agent, space in by_agent.items():
        size, images = catalogs.find_images(space)
        if images and agent in nested:
            plan["images"][str(size)] = [(image.offset, list(image.shape), image.is_bytes) for image in images]
        if images:
            sizes = ", ".join(f"{image.shape.height} x {image.shape.width}" for image in images)
            table.rows["images"] = Choice(len(images), f"read by convolutions: {sizes}")
    _install_model(config, plan)
    adds_masks = getattr(compat.learner_connector_factory(config), "func", None) is adapting.then_add_masks
    if style_of(config) is Style.REPLAY and has_choices(real.action) and not adds_masks:
        compat.set_learner_connector_factory(
            config, functools.partial(adapting.then_add_masks, compat.learner_connector_factory(config))
        )


def note_masks(config: AlgorithmConfig, real: Spaces, survey: Survey, settings: Settings, table: Table) -> None:
    """Says where action masks come from, as far as that is known before training."""
    if not (settings.action_masks and has_choices(real.action)):
        return
    infos = [survey.first_result.value()[4] or {}] if survey.first_result else []
    observations = [real.observation]
    if real.multi_agent:
        infos = [info for by_agent in infos for info in by_agent.values()]
        observations = [own.observation for own in real.agents.values()]
    if any(isinstance(space, spaces.Dict) and MASK_KEY in space.spaces for space in observations):
        source = IN_OBSERVATION
    elif survey.description.has_action_masks and not real.multi_agent:
        source = FROM_METHOD
    elif any(find_mask(None, info) is not None for info in infos):
        source = IN_INFO
    else:
        if survey.description.has_action_masks:
            advice = "action_masks() is not read for several agents; put `action_mask` in each one's info"
            table.rows["action masks"] = Choice("not applied", advice)
        return
    if "fitting" in plan_of(config):
        table.rows["action masks"] = Choice("obeyed", f"from {source}")
        update_plan(config, {"mask_source": source})
    else:
        table.rows["action masks"] = Choice("not applied", f"{source} has them, and they are left to this run's module")


def fit_lookback(config: AlgorithmConfig, real: Spaces, table: Table) -> None:
    """Lets each chunk carry as much of its episode's past as the connectors read."""
    seen = PolicySpaces(real, plan_of(config).get("fitting"))
    pieces = [
        *config.build_env_to_module_connector(env=seen.spaces_only_env(1)).connectors,
        *config.build_learner_connector(None, None).connectors,
    ]
    needed = max(map(_lookback_of, pieces), default=0)
    if needed > config.episode_lookback_horizon:
        table.choose("episode_lookback_horizon", Choice(needed, "connectors read earlier steps, as for frame stacks"))


def _lookback_of(piece: ConnectorV2) -> int:
    stated = [getattr(piece, name, None) for name in ("num_frames", "n_prev_actions", "n_prev_rewards")]
    if counts := [count for count in stated if isinstance(count, int)]:
        return max(counts)
    return 0 if type(piece).__module__.startswith(("ray.rllib.connectors.", "bridge.")) else _UNKNOWN_LOOKBACK


def _model_for(config: AlgorithmConfig) -> tuple[type, type] | None:
    return next((model for kind, model in _MODELS.items() if isinstance(config, kind)), None)


def _specs(config: AlgorithmConfig) -> dict[str, RLModuleSpec]:
    spec = compat.module_spec(config)
    return spec.rl_module_specs if isinstance(spec, MultiRLModuleSpec) else {"": spec or RLModuleSpec()}


def _install_model(config: AlgorithmConfig, plan: catalogs.ModelPlan) -> None:
    compat.set_module_spec(config, copy.deepcopy(compat.module_spec(config)) or RLModuleSpec())
    specs = _specs(config)
    if isinstance(compat.module_spec(config), MultiRLModuleSpec):
        specs.update({policy: RLModuleSpec() for policy in config.policies if policy not in specs})
    model = _model_for(config)
    assert model
    for spec in specs.values():
        spec.module_class, spec.catalog_class = model
        own = compat.spec_model_config(spec)
        is_recommended = plan["is_recommended"] or own.get(catalogs.MODEL_KEY, {}).get("is_recommended", False)
        spec.model_config = {**own, catalogs.MODEL_KEY: {**plan, "is_recommended": is_recommended}}


def _undo_flattening(config: AlgorithmConfig) -> None:
    makes = compat.env_to_module_factory(config)
    if isinstance(makes, functools.partial) and makes.func is adapting.then_flatten:
        compat.set_env_to_module_factory(config, makes.args[0])


def _observed(config: AlgorithmConfig, real: Spaces, fit: Fitting) -> Space:
    """The observation space after the user's own connectors."""
    pipeline = config.build_env_to_module_connector(env=PolicySpaces(real, fit).spaces_only_env(1))
    own = [piece for piece in pipeline.connectors if type(piece).__name__ != "AgentToModuleMapping"]
    # The last pieces before the mapping to modules are RLlib's own, and keep the space as it is.
    return own[-3].observation_space if real.multi_agent and len(own) > 2 else pipeline.observation_space


def _is_one_array(space: Space) -> bool:
    return isinstance(space, spaces.Box) and (len(space.shape) in (1, 3) or fitting.image_shape(space) is not None)
