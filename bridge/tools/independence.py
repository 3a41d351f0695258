"""Finds out whether instances disturb each other, by repeating an episode while another instance runs."""

from __future__ import annotations

from typing import NamedTuple

from gymnasium.utils.env_checker import data_equivalence

from bridge.pool.events import Event, Fault, Result
from bridge.pool.pool import Pool
from bridge.tools.random_actions import random_action
from sim_protocol.values.rows import Rows

ADVICE = (
    "If they share files in the working folder, pass --private-dirs to the server, or add ?private_dirs=true to a "
    "local:// or docker:// target. Otherwise give each its own state and ports (see REMOTE_SIM_INSTANCE), and do not "
    "pack them with --per-process"
)
_REPEATING = 0
_NEIGHBOUR = 1


class Recording(NamedTuple):
    """The start of an episode. `results` has the reset's, and then one for each action."""

    seed: int
    actions: list[object]
    results: list[tuple]


def first_difference(pool: Pool, recording: Recording, *, with_neighbour: bool) -> int | None:
    """Repeats the episode in slot 0, and gives the first step that fails or differs. The reset is step 0.

    With a neighbour, slot 1 is stepped at the same time, for as long as each call of slot 0 runs.

    Raises:
        RemoteSimError: if the neighbour cannot start.
    """
    neighbour = _Neighbour(pool, recording.seed + 1) if with_neighbour else None
    try:
        for step, expected in enumerate(recording.results):
            if step:
                pool.step([_REPEATING], Rows.of_action(recording.actions[step - 1]))
            else:
                pool.reset(_REPEATING, recording.seed, pool.settings.reset_options)
            pool.flush()
            event = neighbour.run_until_answered() if neighbour else pool.wait(1)[0]
            if not (isinstance(event, Result) and data_equivalence(event.value()[:4], expected[:4])):
                return step
        return None
    finally:
        if neighbour:
            neighbour.finish()


class _Neighbour:
    """Plays random episodes with other seeds."""

    def __init__(self, pool: Pool, seed: int) -> None:
        self._pool = pool
        self._seed = seed
        self._latest: tuple | None = None
        self._is_busy = False
        self._ask()
        [event] = pool.wait(1)
        self._take(event)
        if isinstance(event, Fault):
            raise event.error

    def run_until_answered(self) -> Event:
        """Keeps busy until the other slot has an event, and gives that."""
        while True:
            if not self._is_busy:
                self._ask()
            events = {event.slot: event for event in self._pool.wait(1)}
            if _NEIGHBOUR in events:
                self._take(events[_NEIGHBOUR])
            if _REPEATING in events:
                return events[_REPEATING]

    def finish(self) -> None:
        if self._is_busy:
            self._take(self._pool.wait(1)[0])

    def _ask(self) -> None:
        pool = self._pool
        self._is_busy = True
        if self._latest is None or pool.spaces.ends_episode(self._latest):
            self._seed += 1
            pool.reset(_NEIGHBOUR, self._seed, pool.settings.reset_options)
        else:
            action = random_action(pool.spaces, self._latest, obeys_masks=pool.settings.action_masks)
            pool.step([_NEIGHBOUR], Rows.of_action(action))

    def _take(self, event: Event) -> None:
        self._is_busy = False
        self._latest = event.value() if isinstance(event, Result) else None
