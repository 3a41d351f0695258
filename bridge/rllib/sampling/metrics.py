"""Adds up episodes across their chunks, and logs them under RLlib's own metric names.

With many instances, short and quick episodes end first. So returns are reported in the order in which
episodes started: each waits for all that started before it.
"""

from __future__ import annotations

import itertools
from collections import Counter, deque
from typing import Mapping, NamedTuple

from ray.rllib.core import DEFAULT_AGENT_ID, DEFAULT_MODULE_ID
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import metrics as names

from bridge.rllib import compat
from bridge.rllib.recording.base import SEED, Chunk
from bridge.rllib.sampling.episodes import Ending, Episode

RESULTS_KEY = "remote_sim"
# An episode this long may never end. If others wait for it, its return so far is reported.
ENDLESS_STEPS = 10_000


class Outcome(NamedTuple):
    """An episode that counts in the returns. RLlib logs all but its KPIs, in this order."""

    length: int
    total: float
    duration_s: float
    agent_returns: dict[str, float]
    module_returns: dict[str, float]
    agent_steps: dict[str, int]
    kpis: dict[str, float]


class EpisodeMetrics:
    """Keeps sums, not chunks, so that an endless episode costs no memory."""

    def __init__(self, runner: EnvRunner) -> None:
        self._runner = runner
        self._unreported: deque[Episode] = deque()  # in the order they started
        self._open: dict[int, Episode] = {}  # by seed: those that may have more chunks
        self._has_reported = False
        # The driver takes these, to make means over a fixed number of episodes.
        self.outcomes: deque[Outcome] = deque(maxlen=100_000)

    def asked(self, episode: Episode) -> None:
        """Takes note of an episode whose reset has been asked for."""
        self._open[episode.seed] = episode

    def began(self, episode: Episode) -> None:
        """Puts an episode in line, once its reset is answered. One that waits for an instance holds up no other."""
        self._unreported.append(episode)

    def forget(self) -> None:
        """Drops every episode that has not been reported."""
        self._unreported.clear()
        self._open.clear()
        compat.earlier_chunks(self._runner).clear()
        self._has_reported = False

    def add(self, chunks: list[Chunk], env_steps: int) -> None:
        """Takes in all chunks that were handed over, and logs the counts of steps."""
        agent_steps: Counter[str] = Counter()
        module_steps: Counter[str] = Counter()
        for chunk in chunks:
            episode = self._open[chunk.custom_data[SEED]]
            episode.chunk_id = chunk.id_
            for own in chunk.agent_episodes.values() if self._runner.config.is_multi_agent else [chunk]:
                agent = DEFAULT_AGENT_ID if own.agent_id is None else str(own.agent_id)
                module = own.module_id or DEFAULT_MODULE_ID
                gained = float(own.get_return())
                episode.agent_returns[agent] += gained
                episode.module_returns[module] += gained
                episode.agent_steps[agent] += len(own)
                agent_steps[agent] += len(own)
                module_steps[module] += len(own)
            if not chunk.is_done and self._runner.has_episode_callbacks:  # `on_episode_end` gets the earlier chunks.
                compat.earlier_chunks(self._runner)[chunk.id_].append(chunk)
        self._log_steps(env_steps, agent_steps or {DEFAULT_AGENT_ID: 0}, module_steps)

    def close(self, ended: list[Episode]) -> int:
        """Takes the episodes whose last chunk has been added, and logs and returns how many of them finished."""
        for episode in ended:
            del self._open[episode.seed]
            compat.earlier_chunks(self._runner).pop(episode.chunk_id, None)
        finished = sum(episode.ending is Ending.FINISHED for episode in ended)
        self._runner.metrics.log_value(names.NUM_EPISODES, finished, reduce="sum")
        self._runner.metrics.log_value(names.NUM_EPISODES_LIFETIME, finished, reduce="lifetime_sum")
        return finished

    def report_in_order(self, first_group: int) -> None:
        """Logs the returns that no longer wait for an earlier episode.

        The first few to end may all be short ones. So while a longer one runs, the first report needs `first_group`.
        """
        ready = list(itertools.takewhile(self._is_settled, self._unreported))
        if not self._has_reported:
            lengths = [episode.steps for episode in ready if episode.is_counted and episode.ending is Ending.FINISHED]
            longest_running = max((episode.steps for episode in self._open.values()), default=0)
            if not lengths or (len(lengths) < first_group and longest_running > max(lengths)):
                return
        self._has_reported = True
        self._report([self._unreported.popleft() for _ in ready])

    def _is_settled(self, episode: Episode) -> bool:
        is_endless = episode.steps > ENDLESS_STEPS and len(self._unreported) > ENDLESS_STEPS // 10
        return episode.seed not in self._open or not episode.is_counted or is_endless

    def report_all(self) -> None:
        """Logs the return of every episode that is closed, where episodes are chosen without regard to length."""
        self._report([episode for episode in self._unreported if episode.seed not in self._open])
        self._unreported = deque(episode for episode in self._unreported if episode.seed in self._open)

    def _report(self, episodes: list[Episode]) -> None:
        for episode in episodes:
            if episode.is_counted and episode.ending in (Ending.FINISHED, None) and episode.agent_returns:
                outcome = Outcome(
                    episode.steps,
                    sum(episode.agent_returns.values()),
                    episode.duration_s,
                    dict(episode.agent_returns),
                    dict(episode.module_returns),
                    dict(episode.agent_steps),
                    episode.kpis.values() if episode.kpis else {},
                )
                self.outcomes.append(outcome)
                compat.log_episode(self._runner, *outcome[: 6 if self._runner.config.is_multi_agent else 3])

    def _log_steps(self, env_steps: int, agent_steps: Mapping[str, int], module_steps: Mapping[str, int]) -> None:
        log = self._runner.metrics.log_value
        log(names.NUM_ENV_STEPS_SAMPLED, env_steps, reduce="sum")
        log(names.NUM_ENV_STEPS_SAMPLED_LIFETIME, env_steps, reduce="lifetime_sum", with_throughput=True)
        for counts, name, lifetime_name in (
            (agent_steps, names.NUM_AGENT_STEPS_SAMPLED, names.NUM_AGENT_STEPS_SAMPLED_LIFETIME),
            (module_steps, names.NUM_MODULE_STEPS_SAMPLED, names.NUM_MODULE_STEPS_SAMPLED_LIFETIME),
        ):
            for key, steps in counts.items():
                log((name, key), steps, reduce="sum")
                log((lifetime_name, key), steps, reduce="lifetime_sum")
        if env_steps:
            compat.count_steps_for_prometheus(self._runner, env_steps)
