"""Fits the rounds of sampling to what the learner needs: fragment lengths, updates for each step, and timeouts."""

from __future__ import annotations

import math

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig

from bridge.rllib import compat
from bridge.rllib.autoconfig import sizing
from bridge.rllib.autoconfig.table import Choice, Table
from bridge.rllib.plan import ENVS, Style, steps_in_round, style_of
from bridge.rllib.sampling.instance_count import Timing
from sim_protocol.errors import ConfigError

_FRAGMENT = "rollout_fragment_length"
# More would only put off learning, since a replay algorithm's update is the costly part.
_REPLAY_INSTANCES = 64


def sequence_length(config: AlgorithmConfig) -> int:
    """The longest sequence that a recurrent module of the config learns from, or 0."""
    spec = config.rl_module_spec
    lengths = [0]
    for own in getattr(spec, "rl_module_specs", {"": spec}).values():
        settings = {**config.model_config, **compat.spec_model_config(own)}
        is_default = "remote_sim" in settings or compat.module_spec(config) is None
        if settings.get("use_lstm") or (not is_default and "use_lstm" not in settings and "max_seq_len" in settings):
            lengths.append(settings.get("max_seq_len", 20))
    return int(max(lengths))


def shortest_fragment(config: AlgorithmConfig) -> int:
    """How many steps in a row a train batch must hold of each instance."""
    return max(sizing.MIN_FRAGMENT, sequence_length(config))


def most_instances(config: AlgorithmConfig, table: Table) -> Choice:
    """How many instances the learner's batches have room for."""
    if style_of(config) is Style.REPLAY:
        return Choice(_REPLAY_INSTANCES, "more would only wait for the learner")
    fragment = shortest_fragment(config)
    why = f"fragments of at least {fragment} steps in the train batch"
    if fragment > sizing.MIN_FRAGMENT:
        why += ", for `max_seq_len`"
    if isinstance(config.rollout_fragment_length, int) and table.is_given(_FRAGMENT):
        fragment = config.rollout_fragment_length
        why = f"fragments of {fragment} steps in the train batch"
    return Choice(max(_batch_size(config) // fragment, 1), why)


def fit_fragment(config: AlgorithmConfig, table: Table) -> None:
    """Sets the fragment length for the counts of runners and envs, which may be lowered to fit the user's."""
    runners = max(config.num_env_runners, 1)
    envs = config.num_envs_per_env_runner
    fragment = config.rollout_fragment_length
    if style_of(config) is Style.REPLAY:
        table.choose(_FRAGMENT, Choice(fragment, "the algorithm's own"))
        _keep_update_ratio(config, table)
    elif style_of(config) is Style.STREAM:
        # The length is also the v-trace horizon, and `minibatch_size` must be a multiple of it.
        if fragment != "auto" and not config.minibatch_size:
            fragment = max(min(fragment, math.ceil(_batch_size(config) / envs)), shortest_fragment(config))
        table.choose(_FRAGMENT, Choice(fragment, "the v-trace horizon; calls add up to one train batch"))
    elif fragment == "auto":
        each = _batch_size(config) // (runners * envs)
        table.choose(_FRAGMENT, Choice("auto", f"about {each} steps; fast instances give more"))
    else:
        _fit_envs_to_fragment(config, table)


def _fit_envs_to_fragment(config: AlgorithmConfig, table: Table) -> None:
    runners = max(config.num_env_runners, 1)
    envs = config.num_envs_per_env_runner
    batch = _batch_size(config)
    fragment = config.rollout_fragment_length
    counts = range(envs, 0, -1) if ENVS in table.chosen else [envs]
    fitting = next((count for count in counts if sizing.fits_batch(batch, runners * count * fragment)), None)
    if fitting is None:
        instances = runners * envs
        nearest = " or ".join([*map(str, sizing.nearest_fragments(batch, instances, fragment)), "'auto'"])
        whole_rounds = max(round(batch / (instances * fragment)), 1)
        raise ConfigError(
            f"{instances} instances with `{_FRAGMENT}` {fragment} cannot fill a train batch of {batch}. "
            f"Set `{_FRAGMENT}` to {nearest}, or the batch to {whole_rounds * instances * fragment}"
        )
    if fitting < envs:
        table.choose(ENVS, Choice(fitting, "the most that fit your fragment length and the train batch"))
    table.choose(_FRAGMENT, Choice(fragment, ""))


def _keep_update_ratio(config: AlgorithmConfig, table: Table) -> None:
    """RLlib updates once a round however large it is, so each added instance needs an update too."""
    is_known = isinstance(compat.given_batch_size(config) or config.train_batch_size, int)
    if config.num_envs_per_env_runner > 1 and is_known and "training_intensity" not in table.rows:
        steps = config.get_rollout_fragment_length() * (config.num_env_runners + 1)
        intensity = config.total_train_batch_size / steps
        table.choose("training_intensity", Choice(intensity, "as many updates a step as with one env"))


def fit_timeouts(config: AlgorithmConfig, table: Table, timing: Timing | None, *, lockstep: bool) -> None:
    """Sets RLlib's timeouts so that they catch only a frozen runner."""
    steps_each = steps_in_round(config) / config.num_envs_per_env_runner / max(config.num_env_runners, 1)
    why = "runners return before it, so nothing is dropped"
    if lockstep:
        table.choose("sample_timeout_s", Choice(None, "lockstep must not depend on the clock"))
    else:
        table.choose("sample_timeout_s", Choice(sizing.sample_timeout_s(timing, steps_each), why))
    if config.evaluation_num_env_runners:
        table.choose("evaluation_sample_timeout_s", Choice(max(sizing.sample_timeout_s(timing, 1000), 120.0), why))
    # An iteration then waits for a restarted runner, instead of returning with nothing learned.
    config.min_sample_timesteps_per_iteration = config.min_sample_timesteps_per_iteration or 1
    if not table.is_given("delay_between_env_runner_restarts_s"):
        config.delay_between_env_runner_restarts_s = 1.0


def _batch_size(config: AlgorithmConfig) -> int:
    if not isinstance(compat.given_batch_size(config) or config.train_batch_size, int):
        raise ConfigError(
            "the train batch size holds a Tune search space; call `autoconfigure` on each variant instead"
        )
    return int(config.total_train_batch_size)
