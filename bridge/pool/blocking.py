"""What the plain envs share: blocking requests that stay safe across Ctrl-C."""

from __future__ import annotations

import logging
import math
from types import TracebackType
from typing import Sequence

from bridge.pool.events import Answer, Fault, Result
from bridge.pool.pool import Pool
from bridge.settings import Settings
from sim_protocol.errors import ConfigError, RemoteSimError, costs_only_the_episode
from sim_protocol.log_throttle import ThrottledLog
from sim_protocol.spaces import EVERYONE, of_actors
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import pack_value, unpack_dict

log = logging.getLogger(__name__)

LOST_KEY = "remote_sim_lost"


class BlockingPool:
    """A pool for one plain env, with the rules for time limits and lost episodes that all of them follow."""

    def __init__(self, settings: Settings, size: int, *, multi_agent: bool = False) -> None:
        self.settings = settings
        self.pool = Pool(settings, size)
        if self.pool.spaces.multi_agent != multi_agent:
            self.pool.close()
            kind, env = ("single", "RemoteSimEnv") if multi_agent else ("multi", "RemoteSimMultiAgentEnv")
            raise ConfigError(f"{settings.target_name} is a {kind}-agent simulator; use {env}")
        self.metadata = {"render_modes": [], **unpack_dict(self.pool.description.metadata, "metadata")}
        self.render_mode = self.pool.description.render_mode or settings.render_mode
        self.must_note = bool(settings.max_episode_steps) or multi_agent  # Otherwise `noted` changes nothing.
        self._is_interrupted = False
        self._steps = [0] * size
        self._agents: list[dict] = [{} for _ in range(size)]  # the last observation of each that is there
        self._warn = ThrottledLog(log, logging.WARNING, burst=3, period_s=60)

    def __enter__(self) -> Pool:
        """Guards one call. If Ctrl-C cuts it short, a reply may be half read or still on its way."""
        if self._is_interrupted:
            raise ConfigError("an earlier call was interrupted, so the episode is lost; call reset()")
        self._is_interrupted = True
        return self.pool

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._is_interrupted = error is not None and not isinstance(error, RemoteSimError)

    def recover(self) -> bool:
        """Starts over if a call was interrupted, and says whether one was."""
        was_interrupted = self._is_interrupted
        if was_interrupted:
            self.pool.start_over()
            self._is_interrupted = False
        return was_interrupted

    def close(self) -> None:
        self.recover()
        self.pool.close()

    def options(self, given: dict | None) -> dict | None:
        """Given options are laid over the scenario, so that RLlib's `{}` does not erase it."""
        scenario = self.settings.reset_options
        return given if scenario is None else {**scenario, **(given or {})}

    def noted(self, result: Result) -> Result:
        """Takes note of a result, and gives it back, truncated if its episode has reached `max_episode_steps`."""
        slot = result.slot
        self._steps[slot] = 0 if result.is_reset else self._steps[slot] + 1
        if self.pool.spaces.multi_agent:
            self._note_agents(result)
        if self._steps[slot] < (self.settings.max_episode_steps or math.inf):
            return result
        observation, reward, terminated, truncated, info = value = result.value()
        if not self.pool.spaces.multi_agent:
            return Result.made_up(slot, (observation, reward, terminated, True, info))
        if self.pool.spaces.ends_episode(value):
            return result
        waiting = self._agents[slot]
        flags = {**truncated, **dict.fromkeys([*waiting, EVERYONE], True)}
        return Result.made_up(
            slot, ({**waiting, **observation}, {**dict.fromkeys(waiting, 0.0), **reward}, terminated, flags, info)
        )

    def _note_agents(self, result: Result) -> None:
        observations, _, terminated, truncated, _ = result.value()
        seen = observations if result.is_reset else {**self._agents[result.slot], **observations}
        self._agents[result.slot] = of_actors((seen, None, terminated, truncated, None))

    def truncation(self, fault: Fault, latest: Result | None) -> Result | None:
        """With `on_lost="truncate"`, the step that stands in for a lost one."""
        if self.settings.on_lost != "truncate" or not costs_only_the_episode(fault.error) or not latest:
            return None
        self._warn(f"an episode was truncated: {fault.error}")
        info = {LOST_KEY: str(fault.error)}
        if not self.pool.spaces.multi_agent:
            return Result.made_up(fault.slot, (latest.value()[0], 0.0, False, True, info))
        # Agents that wait for their turn need a last observation too.
        agents = self._agents[fault.slot]
        flags = {EVERYONE: False}, {EVERYONE: True}
        return Result.made_up(fault.slot, (agents, dict.fromkeys(agents, 0.0), *flags, {"__common__": info}))

    def call(self, calls: Sequence[pb.Call]) -> tuple[object, ...]:
        """Makes one call of each slot, and gives the answers or raises the first error."""
        with self as pool:
            for index, call in enumerate(calls):
                pool.call(index, call)
            events = sorted(pool.wait(len(calls)), key=lambda event: event.slot)
        for event in events:
            if isinstance(event, Fault):
                raise event.error
        return tuple(event.value for event in events if isinstance(event, Answer))


def method_call(name: str, /, *args: object, **kwargs: object) -> pb.Call:
    """The request to call a simulator's method, or to read its attribute."""
    return pb.Call(name=name, arguments=pack_value((args, kwargs), "arguments"))
