"""Writes transitions on a thread, so that no simulator waits for the disk."""

from __future__ import annotations

import atexit
import threading
from collections import defaultdict
from pathlib import Path
from typing import Hashable, NamedTuple

from bridge.fitting import flat_size, leaves
from bridge.nested import Nested
from bridge.rllib.offline.files import ParquetFiles
from bridge.rllib.offline.tables import Tables
from bridge.rllib.offline.transitions import EpisodeTransitions, Transition
from bridge.user_text import as_file_name
from sim_protocol.errors import ConfigError, RemoteSimError
from sim_protocol.spaces import Spaces
from sim_protocol.spaces.conform import ARRAY_SPACES

# A process that is killed loses the transitions of about this long.
_PERIOD_S = 2.0
# Beyond this many numbers in waiting observations, sampling waits for the disk.
_MOST_WAITING_NUMBERS = 32 << 20
# An episode that is written whole may never end, so it is split after so many steps.
_LONGEST_EPISODE = 10_000


class Layout(NamedTuple):
    """RLlib's settings for a recording, with the values that `--record` uses."""

    write_episodes: bool = False
    max_rows_per_file: int | None = None
    normalize_actions: bool = True


def make_folder(folder: Path) -> None:
    """Makes a recording's folder.

    Raises:
        ConfigError: if that is impossible.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ConfigError(f"cannot record to {folder}: {error.strerror}") from None


class TransitionWriter:
    """Records episodes in a folder. With several agents, each gets a folder in it.

    If writing fails, the next transition raises a RemoteSimError, so that no run goes on unrecorded.
    """

    def __init__(self, folder: Path, spaces: Spaces, layout: Layout) -> None:
        make_folder(folder)
        self._folder = folder
        self._multi_agent = spaces.multi_agent
        self._writes_episodes = layout.write_episodes
        self._outputs: dict[Hashable, tuple[Tables, ParquetFiles]] = {}
        by_agent: dict[Nested, Spaces] = spaces.agents or {None: spaces}
        for agent, own in by_agent.items():
            place = folder / as_file_name(str(agent)) if spaces.multi_agent else folder
            tables = Tables(own.observation, own.action, normalize_actions=layout.normalize_actions)
            self._outputs[agent] = tables, ParquetFiles(place, layout.max_rows_per_file)
        numbers = sum(flat_size(leaf) for _, leaf in leaves(spaces.observation) if isinstance(leaf, ARRAY_SPACES))
        self._most_waiting = _MOST_WAITING_NUMBERS // (numbers + 200)
        self._unended: dict[str, dict[Hashable, list[Transition]]] = defaultdict(lambda: defaultdict(list))
        self._waiting: list[list[Transition]] = []  # each a step, or an episode
        self._waiting_steps = 0
        self._waiting_lock = threading.Lock()
        self._writing_lock = threading.Lock()
        self._error: Exception | None = None
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_writing, daemon=True).start()
        atexit.register(self.close)

    def begin(self, seed: int, first: tuple[Nested, ...]) -> EpisodeTransitions:
        """Starts to record an episode, given the value of its reset's result."""
        return EpisodeTransitions(self, seed, first, multi_agent=self._multi_agent)

    def add(self, transition: Transition) -> None:
        """Takes a transition."""
        self._raise_error()
        if not self._writes_episodes:
            self._queue([transition])
            return
        steps = self._unended[transition.episode_id][transition.agent]
        steps.append(transition)
        if len(steps) >= _LONGEST_EPISODE:
            self.end(transition.episode_id)

    def end(self, episode_id: str) -> None:
        """Takes note that an episode has no more transitions."""
        for steps in self._unended.pop(episode_id, {}).values():
            self._queue(steps)

    def close(self) -> None:
        """Writes all that is left, unfinished episodes too.

        Raises:
            RemoteSimError: if some transitions could not be written.
        """
        if self._is_closed.is_set():
            return
        self._is_closed.set()
        atexit.unregister(self.close)
        for episode_id in list(self._unended):
            self.end(episode_id)
        self._write_waiting()
        self._raise_error()

    def _queue(self, steps: list[Transition]) -> None:
        with self._waiting_lock:
            self._waiting.append(steps)
            self._waiting_steps += len(steps)
        if self._waiting_steps > self._most_waiting:
            self._write_waiting()

    def _keep_writing(self) -> None:
        while not self._is_closed.wait(_PERIOD_S):
            self._write_waiting()

    def _write_waiting(self) -> None:
        with self._writing_lock:
            with self._waiting_lock:
                waiting = self._waiting
                self._waiting = []
                self._waiting_steps = 0
            by_agent = defaultdict(list)
            for steps in waiting:
                by_agent[steps[0].agent].append(steps)
            try:
                for agent, runs in by_agent.items():
                    tables, files = self._outputs[agent]
                    if self._writes_episodes:
                        files.append(tables.of_episodes(runs))
                    else:
                        files.append(tables.of_steps([step for [step] in runs]))
            except Exception as error:
                self._error = error

    def _raise_error(self) -> None:
        if error := self._error:
            self._error = None
            raise RemoteSimError(f"transitions could not be recorded in {self._folder}: {error}") from error
