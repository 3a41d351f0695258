"""Adds up episodes across their chunks, and logs them under RLlib's own metric names."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.utils import metrics as names

from bridge.rllib.recording.base import LOST, SEED

RESULTS_KEY = "remote_sim"


@dataclass
class _Totals:
    episode_id: str
    length: int = 0
    agent_returns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    module_returns: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    agent_steps: Counter[str] = field(default_factory=Counter)


class EpisodeMetrics:
    """Keeps sums, not chunks, so that an endless episode costs no memory."""

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._totals: dict[int, _Totals] = {}

    def forget(self, seeds: Any = None) -> None:
        for seed in list(self._totals) if seeds is None else seeds:
            if totals := self._totals.pop(seed, None):
                self._runner._ongoing_episodes_for_metrics.pop(totals.episode_id, None)

    def add(self, chunks: list[Any], durations: dict[int, float | None], env_steps: int) -> None:
        runner, finished = self._runner, 0
        agent_steps: Counter[str] = Counter()
        module_steps: Counter[str] = Counter()
        for chunk in chunks:
            seed = chunk.custom_data[SEED]
            totals = self._totals.get(seed) or self._totals.setdefault(seed, _Totals(chunk.id_))
            totals.length += len(chunk)
            for own in chunk.agent_episodes.values() if runner.config.is_multi_agent else [chunk]:
                agent = DEFAULT_AGENT_ID if own.agent_id is None else str(own.agent_id)
                module, gained = own.module_id or DEFAULT_MODULE_ID, float(own.get_return())
                totals.agent_returns[agent] += gained
                totals.module_returns[module] += gained
                for counter, key in ((totals.agent_steps, agent), (agent_steps, agent), (module_steps, module)):
                    counter[key] += len(own)
            if not chunk.is_done:
                if runner.has_episode_callbacks:  # `on_episode_end` is given the earlier chunks.
                    runner._ongoing_episodes_for_metrics[chunk.id_].append(chunk)
                continue
            if LOST not in chunk.custom_data:
                finished += 1
                self._log_episode(totals, durations.pop(seed))
            self.forget([seed])
        self._log_counts(env_steps, finished, agent_steps or {DEFAULT_AGENT_ID: 0}, module_steps)

    def _log_episode(self, totals: _Totals, duration_s: float | None) -> None:
        runner = self._runner
        per_agent = (dict(totals.agent_returns), dict(totals.module_returns), dict(totals.agent_steps))
        whole = (totals.length, sum(totals.agent_returns.values()), duration_s)
        runner._log_episode_metrics(*whole, *(per_agent if runner.config.is_multi_agent else ()))

    def _log_counts(self, env_steps: int, episodes: int, agent_steps: Any, module_steps: Any) -> None:
        log = self._runner.metrics.log_value
        log(names.NUM_ENV_STEPS_SAMPLED, env_steps, reduce="sum")
        log(names.NUM_ENV_STEPS_SAMPLED_LIFETIME, env_steps, reduce="lifetime_sum", with_throughput=True)
        log(names.NUM_EPISODES, episodes, reduce="sum")
        log(names.NUM_EPISODES_LIFETIME, episodes, reduce="lifetime_sum")
        for counts, name, lifetime_name in (
            (agent_steps, names.NUM_AGENT_STEPS_SAMPLED, names.NUM_AGENT_STEPS_SAMPLED_LIFETIME),
            (module_steps, names.NUM_MODULE_STEPS_SAMPLED, names.NUM_MODULE_STEPS_SAMPLED_LIFETIME),
        ):
            for key, steps in counts.items():
                log((name, key), steps, reduce="sum")
                log((lifetime_name, key), steps, reduce="lifetime_sum")
        if env_steps:
            self._runner._metrics_num_env_steps_sampled.inc(env_steps)
