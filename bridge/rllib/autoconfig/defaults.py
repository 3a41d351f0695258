"""The settings of learning that `remote-sim train` and `recommended_config` start from.

They follow the spaces and the measured times, never the simulator's name. `benchmarks/race.py` measures them.
"""

from __future__ import annotations

import math
from typing import Mapping

from gymnasium import spaces
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.algorithms.appo import APPOConfig
from ray.rllib.algorithms.dqn import DQNConfig
from ray.rllib.algorithms.impala import IMPALAConfig
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.algorithms.sac import SACConfig

from bridge import fitting
from bridge.env import RemoteSimEnv
from bridge.rllib.autoconfig import explicit_settings, rounds
from bridge.rllib.autoconfig.fleet_size import array_leaves, has_images, worthwhile_instances
from bridge.rllib.autoconfig.sizing import ASSUMED
from bridge.rllib.autoconfig.table import AS_SET, Choice, Table
from bridge.rllib.learning import learners
from bridge.rllib.learning.ppo import QuickPPOLearner
from bridge.rllib.plan import Style, style_of
from bridge.rllib.sampling.instance_count import Timing
from bridge.settings import Settings, unknown_key
from bridge.survey import Survey
from sim_protocol.spaces import Spaces

_ALGORITHMS = {
    "PPO": (PPOConfig, QuickPPOLearner),
    "APPO": (APPOConfig, learners.ScalingAPPOLearner),
    "IMPALA": (IMPALAConfig, learners.ScalingIMPALALearner),
    "DQN": (DQNConfig, learners.ScalingDQNLearner),
    "SAC": (SACConfig, learners.ScalingSACLearner),
}
_BATCH = "train_batch_size_per_learner"
_SMALLEST_BATCH = 512
_STEPS_PER_SECOND_FOR_MANY_EPOCHS = 800
_MOST_BATCH_BYTES = 256 << 20
_FEWEST_FOR_REPLAY = 4
_REPLAY_BYTES = 2 << 30
# About how many updates RLlib's DQN and SAC make in a second.
_REPLAY_UPDATES_PER_SECOND = 50


def blank_config(algorithm: str, env_config: Mapping[str, object]) -> AlgorithmConfig:
    """An algorithm's config for a target, with no setting of learning chosen yet."""
    name = algorithm.strip().upper()
    if name not in _ALGORITHMS:
        raise unknown_key(algorithm, _ALGORITHMS, "the choice of algorithm")
    kind, learner = _ALGORITHMS[name]
    config = kind().environment(RemoteSimEnv, env_config=dict(env_config)).learners(learner_class=learner)
    config.reporting(min_time_s_per_iteration=1, min_sample_timesteps_per_iteration=1)
    return config.debugging(log_level="ERROR", log_sys_usage=False)


def choose_model(config: AlgorithmConfig, real: Spaces, table: Table) -> None:
    """Sets the keys of `model_config` that the user has not."""
    is_visual = has_images(real)
    is_replay = style_of(config) is Style.REPLAY
    if is_visual:
        hiddens = Choice([128], "one layer after the convolutions")
    else:
        inputs = _observation_size(real)
        width = 256 if inputs > 64 else 128 if inputs > 16 or is_replay else 64
        hiddens = Choice([width, width], f"enough for {inputs} inputs; a small model updates quickly")
    chosen = {
        "fcnet_hiddens": hiddens,
        "fcnet_activation": Choice("relu", "it does not saturate")
        if is_replay or is_visual
        else Choice("tanh", "bounded, which keeps large updates stable"),
        "scale_observations": Choice(True, "by their running mean and deviation, so that units do not matter"),
        "scale_rewards": Choice(True, "for the learner only, so that units do not matter"),
    }
    if getattr(config, "num_atoms", 1) > 1:
        chosen["scale_rewards"] = Choice(False, "`v_min` and `v_max` are in the rewards' own units")
    if isinstance(config, SACConfig):
        chosen["fusionnet_hiddens"] = Choice([128], "one layer joins the observation and the action")
        chosen["fusionnet_activation"] = chosen["fcnet_activation"]
    if not is_replay:
        why = "the convolutions are computed once" if is_visual else "the critic then does not disturb the policy"
        chosen["vf_share_layers"] = Choice(is_visual, why)
        is_continuous = all(isinstance(leaf, spaces.Box) for _, leaf in fitting.leaves(real.action))
        is_flat = all(len(path) == real.multi_agent for path, _ in fitting.leaves(real.action))
        if is_continuous and is_flat and not rounds.sequence_length(config):
            chosen["free_log_std"] = Choice(True, "exploration then narrows slowly, and everywhere alike")
    own = dict(config._model_config)
    for key, choice in chosen.items():
        table.rows[key] = Choice(own[key], AS_SET) if key in own else choice
    config._model_config = {**{key: choice.value for key, choice in chosen.items()}, **own}
    if style_of(config) is Style.STREAM:
        table.set_once("num_learners", Choice(0, "a thread of this process learns, so no other need start"))


def most_instances(
    config: AlgorithmConfig, real: Spaces, survey: Survey, timing: Timing | None, settings: Settings
) -> Choice:
    """How many instances to make the train batch for. Servers and seats that the user provided are all used."""
    if style_of(config) is Style.REPLAY:  # The learner is the limit, so more than keep it fed would only wait.
        fed = _REPLAY_UPDATES_PER_SECOND / _fewest_updates_per_step(config) * (timing or ASSUMED).wait_s
        return Choice(max(math.ceil(2 * fed), _FEWEST_FOR_REPLAY), "enough to keep the learner busy")
    batch_room = _MOST_BATCH_BYTES // _observation_bytes(real) // rounds.shortest_fragment(config)
    most = max(batch_room, 4)
    is_provided = settings.max_instances or settings.max_replicas or not (survey.is_owned or survey.can_grow)
    if not is_provided:
        most = min(most, worthwhile_instances(real, timing.wait_s if timing else None))
    return Choice(most, "")


def choose_learning(config: AlgorithmConfig, real: Spaces, instances: int, timing: Timing | None, table: Table) -> None:
    """Sets the batch, the rates and the losses that the user has not."""
    steps_per_second = instances / (timing or ASSUMED).wait_s
    if style_of(config) is Style.REPLAY:
        _choose_replay(config, real, steps_per_second, table)
        return
    fragment = rounds.shortest_fragment(config)
    if isinstance(config.rollout_fragment_length, int) and table.is_given("rollout_fragment_length"):
        batch = Choice(instances * config.rollout_fragment_length, "one fragment from each instance")
    else:
        smallest = min(_SMALLEST_BATCH, _MOST_BATCH_BYTES // _observation_bytes(real))
        size = 64 * math.ceil(max(instances * fragment, smallest) / 64)
        batch = Choice(size, f"small, for frequent updates, yet {fragment} steps from each instance")
    if table.is_given("minibatch_size") and config.minibatch_size:
        batch = max(batch, Choice(batch.value * math.ceil(config.minibatch_size / batch.value), "one minibatch"))
    _set_batch(config, Choice(math.ceil(batch.value / max(config.num_learners, 1)), batch.why), table)
    table.set_once("entropy_coeff", Choice(0.005, "keeps the policy from settling too early"))
    if isinstance(config, PPOConfig):
        _choose_ppo(config, real, steps_per_second, table)
    else:
        table.set_once("lr", Choice(0.001, "each batch is used only once or twice"))
        table.set_once("grad_clip", Choice(10.0, "one odd batch then does little harm"))


def _choose_ppo(config: PPOConfig, real: Spaces, steps_per_second: float, table: Table) -> None:
    batch = config.train_batch_size_per_learner
    table.set_once("minibatch_size", Choice(min(max(256, batch // 8), batch), "a few SGD steps in each epoch"))
    if has_images(real):
        epochs = Choice(4, "convolutions make each epoch costly")
    elif steps_per_second > _STEPS_PER_SECOND_FOR_MANY_EPOCHS:
        epochs = Choice(5, "more would keep the simulators waiting")
    else:
        epochs = Choice(10, "simulator steps cost more than SGD steps")
    table.set_once("num_epochs", epochs)
    width = max([64, *config.model_config["fcnet_hiddens"]])
    rate = (0.003 if config.num_epochs <= 5 else 0.002) * math.sqrt(64 / width)
    table.set_once(
        "lr", Choice(round(rate, 4), "high, which clipping and `kl_target` make safe; lower for wide models")
    )
    table.set_once("lambda_", Choice(0.9, "fragments are short"))
    table.set_once("clip_param", Choice(0.2, "the usual bound on one update"))
    table.set_once("vf_clip_param", Choice(math.inf, "a clipped value loss has no gradient"))
    table.set_once("vf_loss_coeff", Choice(0.5, "the value loss is in standardized units"))
    table.set_once("grad_clip", Choice(1.0, "one odd minibatch then does little harm"))
    has_penalty = table.is_given("kl_coeff")
    table.set_once("use_kl_loss", Choice(has_penalty, "you set `kl_coeff`" if has_penalty else "clipping is enough"))
    if not config.use_kl_loss:
        table.set_once("kl_target", Choice(0.01, "an update ends early at three times this"))


def _choose_replay(config: AlgorithmConfig, real: Spaces, steps_per_second: float, table: Table) -> None:
    is_sac = isinstance(config, SACConfig)
    _set_batch(config, Choice(128 if is_sac else 64, "RLlib's buffer takes time for each row"), table)
    if is_sac:
        for name in ("actor_lr", "critic_lr", "alpha_lr"):
            table.set_once(name, Choice(0.001, "suits standardized inputs"))
        table.set_once("initial_alpha", Choice(0.2, "suits scaled rewards"))
        table.set_once("num_steps_sampled_before_learning_starts", Choice(500, "enough for the first statistics"))
        table.set_once("tau", Choice(0.01, "the target network keeps up with the higher rate"))
    else:
        table.set_once("lr", Choice(0.001, "suits standardized inputs"))
        # `n_step` stays 1: with more, RLlib's buffer never draws the last steps of an episode.
        table.set_once("target_network_update_freq", Choice(200, "values spread one step with each"))
    ratio = min(max(_REPLAY_UPDATES_PER_SECOND / steps_per_second, _fewest_updates_per_step(config)), 1)
    intensity = round(ratio * config.total_train_batch_size / (config.num_env_runners + 1), 1)
    why = f"{ratio:.2g} updates for each step; slower simulators get more"
    table.set_once("training_intensity", Choice(intensity, why))
    room = _REPLAY_BYTES // _observation_bytes(real)
    is_given = "replay_buffer_config" in explicit_settings.noted(config)
    if not is_given and room < config.replay_buffer_config["capacity"]:
        config.replay_buffer_config = {**config.replay_buffer_config, "capacity": room}
        table.rows["replay buffer capacity"] = Choice(room, "2 GiB of observations")


def _fewest_updates_per_step(config: AlgorithmConfig) -> float:
    return 1 / 2 if isinstance(config, SACConfig) else 1 / 4


def _set_batch(config: AlgorithmConfig, choice: Choice, table: Table) -> None:
    if table.is_given("train_batch_size") and _BATCH not in explicit_settings.noted(config):
        config.train_batch_size_per_learner = config.train_batch_size // max(config.num_learners, 1)
        table.rows[_BATCH] = Choice(config.train_batch_size_per_learner, AS_SET)
    else:
        table.set_once(_BATCH, choice)


def _observation_size(real: Spaces) -> int:
    agents = len(real.agents) or 1
    return sum(map(fitting.flat_size, array_leaves(real))) // agents


def _observation_bytes(real: Spaces) -> int:
    """Of one step, as it is stored: a lone array keeps its type, and anything else becomes floats."""
    each = real.observation.low.itemsize if isinstance(real.observation, spaces.Box) else 4
    return each * sum(map(fitting.flat_size, array_leaves(real)))
