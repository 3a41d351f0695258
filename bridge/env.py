"""One remote instance as a Gymnasium env."""

from __future__ import annotations

import functools
import logging
import weakref
from typing import Any

import gymnasium

from bridge.pool.blocking import BlockingPool, method_call
from bridge.pool.events import Fault, Result
from bridge.settings import Settings
from sim_protocol.values.rows import Rows

log = logging.getLogger(__name__)


class OneInstance:
    """`reset`, `step`, `render` and `close`, for both the single-agent and the multi-agent env."""

    def _connect(self, config: Any, overrides: dict[str, Any], *, multi_agent: bool) -> None:
        self._blocking = BlockingPool(Settings.parse(config, **overrides), 1, multi_agent=multi_agent)
        self.metadata, self.render_mode = self._blocking.metadata, self._blocking.render_mode
        self._latest: Result | None = None
        # RLlib's env config carries this attribute.
        self._may_hint = "worker_index" in getattr(config, "__dict__", ())

    def _reset(self, seed: int | None, options: Any) -> tuple[Any, Any]:
        self._blocking.recover()
        self._latest = None
        with self._blocking as pool:
            pool.reset(0, seed, self._blocking.options(options))
            observation, *_, info = self._result()
        return observation, info

    def step(self, action: Any) -> Any:
        if self._may_hint:
            self._may_hint = False
            _stepping_in_rllib.add(self)
            if len(_stepping_in_rllib) > 1:
                _hint()
        with self._blocking as pool:
            pool.step((0,), Rows.of(action, "action"))
            return self._result()

    def _result(self) -> Any:
        event: Any = self._blocking.pool.wait(1)[0]
        if isinstance(event, Fault):
            fault, event = event, self._blocking.truncation(event, self._latest)
            if event is None:
                raise fault.error
        self._latest = self._blocking.noted(event)
        return self._latest.value()

    def call(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """Calls a public method of the simulator, or reads a public attribute."""
        return self._blocking.call([method_call(name, *args, **kwargs)])[0]

    def action_masks(self) -> Any:
        return self.call("action_masks")

    def render(self) -> Any:
        return self.call("render")

    def close(self) -> None:
        self._blocking.close()


class RemoteSimEnv(OneInstance, gymnasium.Env):
    """A simulator behind `config["target"]`. It takes an instance at its first reset."""

    # `gymnasium.make` reads this before the server can be asked.
    metadata = {"render_modes": ["human", "rgb_array", "ansi", "depth_array"]}  # noqa: RUF012

    def __init__(self, config: Any = None, **overrides: Any) -> None:
        self._connect(config, overrides, multi_agent=False)
        spaces = self._blocking.pool.spaces
        self.observation_space, self.action_space = spaces.observation, spaces.action

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, Any]:
        outcome = self._reset(seed, options)
        super().reset(seed=None if seed is None else int(seed))
        return outcome


_stepping_in_rllib: weakref.WeakSet[OneInstance] = weakref.WeakSet()


@functools.lru_cache(maxsize=None)
def _hint() -> None:
    log.warning("several remote simulators are stepping in turn; `bridge.autoconfigure(config)` runs them at once")
