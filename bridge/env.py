"""One remote instance as a Gymnasium env."""

from __future__ import annotations

import functools
import logging
import weakref

import gymnasium
import numpy as np

from bridge.pool.blocking import BlockingPool, method_call
from bridge.pool.events import Fault, Result
from bridge.settings import Settings
from sim_protocol.values.rows import Rows

log = logging.getLogger(__name__)


class OneInstance:
    """`reset`, `step`, `render` and `close`, for both the single-agent and the multi-agent env."""

    def _connect(self, config: object, overrides: dict[str, object], *, multi_agent: bool) -> None:
        self._blocking = BlockingPool(Settings.parse(config, **overrides), 1, multi_agent=multi_agent)
        self.metadata = self._blocking.metadata
        self.render_mode = self._blocking.render_mode
        self._latest: Result | None = None
        # RLlib's env config carries this attribute.
        self._may_hint = "worker_index" in getattr(config, "__dict__", ())

    def _reset(self, seed: int | None, options: dict | None) -> tuple[object, dict]:
        self._blocking.recover()
        self._latest = None
        with self._blocking as pool:
            pool.reset(0, seed, self._blocking.options(options))
            observation, *_, info = self._result()
        return observation, info

    def step(self, action: object) -> tuple:
        """Takes one step, and returns the simulator's observation, reward, terminated, truncated and info.

        Raises:
            SimulatorError: if the simulator raised an exception.
            InstanceLostError: if it crashed, hung or was cut off. The next `reset` takes another instance.
            InvalidValueError: if the action or the result does not fit its space.
        """
        if self._may_hint:
            self._may_hint = False
            _stepping_in_rllib.add(self)
            if len(_stepping_in_rllib) > 1:
                _hint()
        with self._blocking as pool:
            pool.step((0,), Rows.of_action(action))
            return self._result()

    def _result(self) -> tuple:
        blocking = self._blocking
        [event] = blocking.pool.wait(1)
        if type(event) is not Result:
            assert isinstance(event, Fault)
            truncation = blocking.truncation(event, self._latest)
            if truncation is None:
                raise event.error
            event = truncation
        self._latest = blocking.noted(event) if blocking.must_note else event
        return self._latest.value()

    def call(self, name: str, /, *args: object, **kwargs: object) -> object:
        """Calls a public method of the simulator, or reads a public attribute."""
        return self._blocking.call([method_call(name, *args, **kwargs)])[0]

    def action_masks(self) -> object:
        """What the simulator's method of this name returns."""
        return self.call("action_masks")

    def render(self) -> np.ndarray | str | list | None:
        """What the simulator renders, in the `render_mode` of the config."""
        return self.call("render")  # type: ignore[return-value]

    def close(self) -> None:
        """Frees the instance, and ends any server that was started for this env alone."""
        self._blocking.close()


class RemoteSimEnv(OneInstance, gymnasium.Env):  # type: ignore[misc]
    """A simulator behind `config["target"]`. It takes an instance at its first reset."""

    # `gymnasium.make` reads this before the server can be asked.
    metadata = {"render_modes": ["human", "rgb_array", "ansi", "depth_array"]}  # noqa: RUF012

    def __init__(self, config: object = None, **overrides: object) -> None:
        """Connects, and reads the simulator's spaces.

        Args:
            config: the env config as a dict, or just the target.
            overrides: keys of the env config, which win over `config`.

        Raises:
            ConfigError: if a key or value is wrong, or a server refuses the token.
            NoServerError: if no server of the target answers.
            SimulatorStartError: if the simulator cannot be built.
        """
        self._connect(config, overrides, multi_agent=False)
        spaces = self._blocking.pool.spaces
        self.observation_space = spaces.observation
        self.action_space = spaces.action

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[object, dict]:
        """Starts an episode, on a new instance if the last was lost. `options` are laid over `reset_options`."""
        outcome = self._reset(seed, options)
        super().reset(seed=None if seed is None else int(seed))
        return outcome


_stepping_in_rllib: weakref.WeakSet[OneInstance] = weakref.WeakSet()


@functools.lru_cache(maxsize=None)
def _hint() -> None:
    log.warning("several remote simulators are stepping in turn; `bridge.autoconfigure(config)` runs them at once")
