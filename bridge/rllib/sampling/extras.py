"""What a runner keeps of its episodes on request, beside the samples: their KPIs and their transitions."""

from __future__ import annotations

import logging
from typing import Collection, Sequence

from bridge.batching.batch import INFO, Batch
from bridge.kpis import EpisodeKpis, Kpi, explain_missing
from bridge.pool.events import Result
from bridge.rllib.offline.writer import TransitionWriter
from bridge.rllib.sampling.episodes import Ending, Episode
from bridge.user_text import one_line
from sim_protocol.values.rows import Rows

log = logging.getLogger(__name__)


class EpisodeExtras:
    """Follows the sampling loop. It sees the simulator's own values, which no connector has changed."""

    def __init__(self, kpis: Sequence[Kpi], writer: TransitionWriter | None, *, multi_agent: bool) -> None:
        self.is_needed = bool(kpis or writer)
        self._kpis = kpis
        self._writer = writer
        self._multi_agent = multi_agent
        self._has_checked_kpis = not kpis

    def observed(
        self, episodes: Sequence[Episode], results: Sequence[Result], batch: Batch, cut_off: Collection[int]
    ) -> None:
        """Takes in a result of each episode. The runner ends those in the slots `cut_off`."""
        if self._kpis:
            for episode, info in zip(episodes, batch.values(batch.pieces(INFO))):
                if episode.kpis:
                    episode.kpis.add(info)
                else:
                    episode.kpis = EpisodeKpis(self._kpis, multi_agent=self._multi_agent)
        if self._writer:
            for episode, result in zip(episodes, results):
                if episode.transitions:
                    episode.transitions.stepped(result.value(), is_cut_off=result.slot in cut_off)
                else:
                    episode.transitions = self._writer.begin(episode.seed, result.value())

    def acted(self, episodes: Sequence[Episode], actions: Rows) -> None:
        """Takes in the action that was sent for each episode."""
        for episode, action in zip(episodes, actions.values() if self._writer else ()):
            if episode.transitions:
                episode.transitions.acted(action)

    def ended(self, episode: Episode) -> None:
        """Takes note of an episode that has ended, or is abandoned."""
        if episode.transitions:
            episode.transitions.end()
        if episode.kpis and episode.latest and episode.ending is Ending.FINISHED and not self._has_checked_kpis:
            self._has_checked_kpis = True
            if missing := [kpi.name for kpi in self._kpis if kpi.name not in episode.kpis.values()]:
                log.warning("%s", one_line(explain_missing(missing, episode.latest.value()[INFO])))
