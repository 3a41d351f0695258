"""What the plain envs share: blocking requests that stay safe across Ctrl-C."""

from __future__ import annotations

from typing import Any, Sequence

from bridge.pool import Pool
from bridge.settings import Settings
from bridge.slots import Answer, Fault, Result
from sim_protocol.errors import ConfigError, RemoteSimError, costs_only_the_episode
from sim_protocol.rows import pack_value, unpack_value
from sim_protocol.spaces import EVERYONE
from sim_protocol.v1 import simulator_pb2 as pb

LOST_KEY = "remote_sim_lost"


class Exchange:
    def __init__(self, settings: Settings, size: int, *, multi_agent: bool = False) -> None:
        self.settings, self.pool = settings, Pool(settings, size)
        if self.pool.spaces.multi_agent != multi_agent:
            self.pool.close()
            kind, env = ("single", "RemoteSimEnv") if multi_agent else ("multi", "RemoteSimMultiAgentEnv")
            raise ConfigError(f"{settings.target} is a {kind}-agent simulator; use {env}")
        self.metadata = {"render_modes": [], **(unpack_value(self.pool.description.metadata) or {})}
        self.render_mode = self.pool.description.render_mode or settings.render_mode
        self._is_interrupted = False

    def __enter__(self) -> Pool:
        """Guards one call. If Ctrl-C cuts it short, a reply may be half read or still on its way."""
        if self._is_interrupted:
            raise ConfigError("an earlier call was interrupted, so the episode is lost; call reset()")
        self._is_interrupted = True
        return self.pool

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        self._is_interrupted = error is not None and not isinstance(error, RemoteSimError)

    def recover(self) -> bool:
        was_interrupted = self._is_interrupted
        if was_interrupted:
            self.pool.start_over()
            self._is_interrupted = False
        return was_interrupted

    def close(self) -> None:
        self.recover()
        self.pool.close()

    def options(self, given: Any) -> Any:
        """Given options are laid over the scenario, so that RLlib's `{}` does not erase it."""
        scenario = self.settings.reset_options
        return given if scenario is None else {**scenario, **(given or {})}

    def truncation(self, fault: Fault, latest: Result | None) -> Result | None:
        """With `on_lost="truncate"`, the step that stands in for a lost one."""
        if self.settings.on_lost != "truncate" or not costs_only_the_episode(fault.error) or not latest:
            return None
        observation, info = latest.value()[0], {LOST_KEY: str(fault.error)}
        if self.pool.spaces.multi_agent:
            flags = {EVERYONE: False}, {EVERYONE: True}
            return Result.made_up(
                fault.slot, (observation, dict.fromkeys(observation, 0.0), *flags, {"__common__": info})
            )
        return Result.made_up(fault.slot, (observation, 0.0, False, True, info))

    def call(self, calls: Sequence[pb.Call]) -> tuple[Any, ...]:
        with self as pool:
            for index, call in enumerate(calls):
                pool.call(index, call)
            events = sorted(pool.wait(len(calls)), key=lambda event: event.slot)
        for event in events:
            if isinstance(event, Fault):
                raise event.error
        return tuple(event.value for event in events if isinstance(event, Answer))


def method_call(name: str, *args: Any, **kwargs: Any) -> pb.Call:
    return pb.Call(name=name, arguments=pack_value((args, kwargs), "arguments"))
