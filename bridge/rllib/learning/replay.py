"""Makes DQN and SAC treat a round of many steps as they would so many rounds of one."""

from __future__ import annotations

import functools
from typing import Callable

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.dqn.dqn import calculate_rr_weights
from ray.rllib.utils.metrics import NUM_ENV_STEPS_SAMPLED_LIFETIME

from bridge.rllib.plan import steps_in_round


def spread_updates_over_round(algorithm: Algorithm) -> None:
    """Tells each update of a round its own step count.

    Target networks are updated by that count, so all the updates of a round would otherwise bring at most one.
    """
    rounds, updates = calculate_rr_weights(algorithm.config)
    steps = rounds * steps_in_round(algorithm.config)
    update: Callable[..., object] = algorithm.learner_group.update
    latest = -1
    to_come = 0

    def update_at_own_step(*, timesteps: dict[str, int] | None = None, **arguments: object) -> object:
        nonlocal latest, to_come
        if timesteps:
            now = timesteps[NUM_ENV_STEPS_SAMPLED_LIFETIME]
            to_come = max(to_come - 1, 0) if now == latest else updates - 1
            latest = now
            timesteps = {**timesteps, NUM_ENV_STEPS_SAMPLED_LIFETIME: max(now - steps * to_come // updates, 0)}
        return update(timesteps=timesteps, **arguments)

    algorithm.learner_group.update = update_at_own_step


def replay_infos(algorithm: Algorithm) -> None:
    """Keeps the infos in what the buffer returns, since action masks are in them."""
    buffer = algorithm.local_replay_buffer
    buffer.sample = functools.partial(buffer.sample, include_infos=True)
