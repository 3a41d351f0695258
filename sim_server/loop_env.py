"""A Gymnasium env for a simulator that owns its loop, and calls a function whenever it needs an action."""

from __future__ import annotations

import queue
import threading
from typing import SupportsFloat

import gymnasium


class EpisodeStopped(BaseException):
    """Raised by `decide` to leave the loop, when the env is reset or closed before `run` has returned."""


class _Episode:
    """One call of `run`, on a thread of its own. Only one of the two threads runs at a time."""

    def __init__(self) -> None:
        self.actions: queue.SimpleQueue[object] = queue.SimpleQueue()
        self.results: queue.SimpleQueue[tuple | BaseException] = queue.SimpleQueue()
        self.observation: object = None  # the latest
        self.is_stopped = False
        self.is_over = False
        self.thread: threading.Thread | None = None


class LoopEnv(gymnasium.Env):
    """Subclass it, set the two spaces, and write `run`.

    `run` plays one episode, and calls `decide` for each action. It runs on a thread of its own.
    """

    _episode: _Episode | None = None

    def run(self, options: dict | None) -> tuple | None:
        """Plays one episode. `self.np_random` has been seeded.

        Returns:
            The last observation and reward, and optionally an info; the episode then ends as terminated.
            None stands for the latest observation and no reward.
        """
        raise NotImplementedError

    def stop(self) -> None:
        """Asks `run` to return soon. Override it where an exception cannot leave the loop, as from a C callback."""

    def decide(
        self,
        observation: object,
        reward: SupportsFloat = 0.0,
        *,
        terminated: bool = False,
        truncated: bool = False,
        info: dict | None = None,
    ) -> object:
        """Hands over an observation and the reward since the last call, and waits for the action.

        The first call of an episode answers `reset`, and its reward is ignored.

        Raises:
            EpisodeStopped: if no action will come. Let it pass; `finally` blocks run as usual.
        """
        episode = self._episode
        if episode is None or episode.is_stopped:
            raise EpisodeStopped
        episode.observation = observation
        episode.results.put((observation, reward, terminated, truncated, info or {}))
        action = episode.actions.get()
        if episode.is_stopped:
            raise EpisodeStopped
        return action

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        """Ends the episode that is running, and runs the next until its first `decide`."""
        self._end_episode()
        super().reset(seed=seed)
        episode = self._episode = _Episode()
        episode.thread = threading.Thread(target=self._play, args=(episode, options), daemon=True)
        episode.thread.start()
        observation, *_, info = self._await_result(episode)
        if episode.is_over:
            raise RuntimeError(f"the episode of {type(self).__name__}.run() ended before it asked for any action")
        return observation, info

    def step(self, action: object) -> tuple[object, SupportsFloat, bool, bool, dict]:
        """Gives `decide` its action, and runs until the next `decide`, or until `run` returns or raises."""
        episode = self._episode
        if episode is None or episode.is_over:
            raise gymnasium.error.ResetNeeded("no episode is running; call reset()")
        episode.actions.put(action)
        return self._await_result(episode)

    def close(self) -> None:
        """Ends the episode that is running. A subclass that overrides this calls it first."""
        self._end_episode()

    def _play(self, episode: _Episode, options: dict | None) -> None:
        try:
            observation, reward, *info = self.run(options) or (episode.observation, 0.0)
            episode.results.put((observation, reward, True, False, info[0] if info else {}))
        except BaseException as error:
            episode.results.put(error)

    def _await_result(self, episode: _Episode) -> tuple:
        episode.is_over = True  # It stays so if the wait is interrupted, since the next result would be stale.
        result = episode.results.get()
        if isinstance(result, BaseException):
            raise result
        episode.is_over = bool(result[2] or result[3])
        return result

    def _end_episode(self) -> None:
        """Raises what the loop raised while it was being left, other than EpisodeStopped."""
        episode = self._episode
        if episode is None or episode.thread is None:
            return
        episode.is_stopped = episode.is_over = True
        if episode.thread.is_alive():
            self.stop()
        episode.actions.put(None)
        episode.thread.join()
        self._episode = None
        while not episode.results.empty():
            if isinstance(error := episode.results.get(), Exception):
                raise error
