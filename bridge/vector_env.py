"""Many remote instances as a Gymnasium vector env."""

from __future__ import annotations

import math
import time
from typing import Any, Iterable, Sequence

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bridge.batching.batch import Batch, action_rows
from bridge.batching.infos import vector_info
from bridge.pool.blocking import BlockingPool, method_call
from bridge.pool.events import Fault, Result
from bridge.settings import Settings
from sim_protocol.errors import ConfigError, InvalidValueError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import pack_value


class RemoteSimVectorEnv(VectorEnv):
    """`config["num_envs"]` instances that all step at once.

    If some fail, the error's `env_ids` lists them, and they start new episodes on their next step.
    The others keep their state, and `recv` returns their results.
    """

    def __init__(self, config: Any = None, **overrides: Any) -> None:
        self.closed = True
        settings = Settings.parse(config, **overrides)
        self._blocking = BlockingPool(settings, settings.num_envs)
        self.closed, self.num_envs = False, settings.num_envs
        self.autoreset_mode = AutoresetMode[settings.autoreset_mode.upper()]
        self.metadata = {**self._blocking.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = self._blocking.render_mode
        spaces = self._blocking.pool.spaces
        self.single_observation_space, self.single_action_space = spaces.observation, spaces.action
        self.observation_space = batch_space(spaces.observation, self.num_envs)
        self.action_space = batch_space(spaces.action, self.num_envs)
        self._everyone = list(range(self.num_envs))
        self._forget()

    def _forget(self) -> None:
        self._latest: list[Any] = [None] * self.num_envs
        self._awaited: set[int] = set()
        self._ready: set[int] = set()
        self._needs_reset: set[int] = set()
        self._faults: list[Fault] = []
        self._final: dict[int, Result] = {}  # for same-step autoreset

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if self._blocking.recover():
            self._forget()
        if seed is None or isinstance(seed, (int, np.integer)):
            seed = [None if seed is None else int(seed) + i for i in self._everyone]
        if len(seed) != self.num_envs:
            raise InvalidValueError(f"seed: expected {self.num_envs} seeds, got {len(seed)}")
        chosen = set(self._everyone)
        if options is not None and "reset_mask" in options:
            options = dict(options)
            mask = np.asarray(options.pop("reset_mask"))
            if mask.shape != (self.num_envs,) or mask.dtype != np.bool_:
                raise InvalidValueError(f"reset_mask: expected {self.num_envs} bools, got {mask.dtype} {mask.shape}")
            chosen = set(np.flatnonzero(mask).tolist())
            if any(self._latest[i] is None for i in np.flatnonzero(~mask)):
                raise ConfigError("reset every env before resetting some with `reset_mask`")
        with self._blocking as pool:
            self._collect(self.num_envs, math.inf)
            self._faults = [fault for fault in self._faults if fault.slot not in chosen]
            self._ready.difference_update(chosen)
            for index in sorted(chosen):
                pool.reset(index, seed[index], self._blocking.options(options))
                self._awaited.add(index)
                self._latest[index] = None
                self._final.pop(index, None)
            self._collect(self.num_envs, math.inf)
            self._raise_faults()
            for index in self._ready.difference(chosen):
                self._note_end(index)
            self._ready.clear()
            self._needs_reset.difference_update(chosen)
        # Envs that were left alone show their latest observation, and no info.
        batch = Batch([result if result.slot in chosen else _without_info(result) for result in self._latest])
        return batch.observations(self.single_observation_space), vector_info(batch)

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
        if self._ready:  # Left over from a step that raised, or from `send`.
            self._hand_over()
        self.send(actions)
        return self.recv(self.num_envs)[1:]

    def send(self, actions: Any, env_ids: Iterable[int] | None = None) -> None:
        """Starts a step on those envs, or all. As in `step`, a finished env resets instead."""
        ids = self._everyone if env_ids is None else [int(index) for index in env_ids]
        with self._blocking as pool:
            if env_ids is not None and (len(set(ids)) < len(ids) or not all(0 <= i < self.num_envs for i in ids)):
                raise InvalidValueError(f"env_ids: expected distinct numbers below {self.num_envs}, got {ids}")
            if busy := (self._awaited or self._ready) and (self._awaited | self._ready).intersection(ids):
                raise ConfigError(f"envs {sorted(busy)} have a result on its way; call recv() first")
            restarting = self._needs_reset.intersection(ids)
            if restarting and self.autoreset_mode is AutoresetMode.DISABLED:
                raise ConfigError(f"envs {sorted(restarting)} have finished; reset them with `reset_mask`")
            steps = []
            for positions, rows in action_rows(self.single_action_space, actions, len(ids)):
                if restarting:
                    kept = [row for row, position in enumerate(positions) if ids[position] not in restarting]
                    positions, rows = [positions[row] for row in kept], rows.take(kept)
                if positions:
                    pool.check_actions(rows)  # All before any is sent, so that an error changes nothing.
                    steps.append(([ids[position] for position in positions], rows))
            for indices, rows in steps:
                pool.step(indices, rows)
            for index in restarting:
                self._latest[index] = None  # A failed reset has no episode to truncate.
                pool.reset(index, None, self._blocking.options(None))
            pool.flush()
            self._needs_reset -= restarting
            self._awaited.update(ids)

    def recv(
        self, min_ready: int = 1, timeout_s: float | None = None
    ) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        """Waits for `min_ready` envs, then returns the ids of all that are ready and their results."""
        with self._blocking:
            if not (self._awaited or self._ready or self._faults):
                raise ConfigError("no step is under way; call send() first")
            self._collect(min_ready, math.inf if timeout_s is None else timeout_s)
            self._raise_faults()
            return self._hand_over()

    def _hand_over(self) -> tuple[Any, Any, Any, Any, Any, dict[str, Any]]:
        ids, latest = sorted(self._ready), self._latest
        self._ready.clear()
        batch = Batch([_merge(self._final.pop(i), latest[i]) if i in self._final else latest[i] for i in ids])
        rewards, terminated, truncated = batch.outcomes()
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._needs_reset.update(ids[position] for position in np.flatnonzero(terminated | truncated))
        observations = batch.observations(self.single_observation_space)
        return np.array(ids, np.int64), observations, rewards, terminated, truncated, vector_info(batch)

    def _note_end(self, index: int) -> None:
        if not self._final.pop(index, None) and _ends_episode(self._latest[index]):
            self._needs_reset.add(index)

    def _collect(self, min_ready: int, timeout_s: float) -> None:
        blocking, deadline = self._blocking, time.monotonic() + timeout_s
        resets_at_once = self.autoreset_mode is AutoresetMode.SAME_STEP
        counts_steps = bool(blocking.settings.max_episode_steps)
        while self._awaited:
            has_enough = len(self._ready) + len(self._faults) >= min_ready
            event: Any
            for event in blocking.pool.poll(0 if has_enough else min(deadline - time.monotonic(), 60)):
                index = event.slot
                if type(event) is Fault:
                    fault, event = event, blocking.truncation(event, self._latest[index])
                    if event is None:
                        self._faults.append(fault)
                        self._final.pop(index, None)
                        self._awaited.discard(index)
                        continue
                if counts_steps:
                    event = blocking.noted(event)
                self._latest[index] = event
                if resets_at_once and _ends_episode(event):
                    self._final[index], self._latest[index] = event, None
                    blocking.pool.reset(index, None, blocking.options(None))
                else:
                    self._awaited.discard(index)
                    self._ready.add(index)
            if len(self._ready) + len(self._faults) >= min_ready or time.monotonic() >= deadline:
                return

    def _raise_faults(self) -> None:
        if self._faults:
            faults, self._faults = self._faults, []
            error: Any = faults[0].error
            error.env_ids = sorted(fault.slot for fault in faults)
            self._needs_reset.update(f.slot for f in faults if not isinstance(f.error, ConfigError))
            raise error

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def call(self, name: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        return self._call_each([method_call(name, *args, **kwargs)] * self.num_envs)

    def get_attr(self, name: str) -> tuple[Any, ...]:
        return self.call(name)

    def set_attr(self, name: str, values: Any) -> None:
        values = values if isinstance(values, (list, tuple)) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InvalidValueError(f"values: expected {self.num_envs} items, got {len(values)}")
        self._call_each([pb.Call(name=name, assign=pack_value(value, name)) for value in values])

    def _call_each(self, calls: Sequence[pb.Call]) -> tuple[Any, ...]:
        with self._blocking:
            self._collect(self.num_envs, math.inf)
        return self._blocking.call(calls)

    @property
    def np_random_seed(self) -> Any:
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> Any:
        """Copies of the simulators' generators."""
        generators = []
        for state in self.get_attr("np_random"):
            generators.append(np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]()))
            generators[-1].bit_generator.state = state
        return tuple(generators)

    def close_extras(self, **kwargs: Any) -> None:
        self._blocking.close()


_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


def _ends_episode(result: Result) -> bool:
    flags = result.layout.root.items[2:4]
    return any(flag.read(result.row, 0) for flag in flags)


def _without_info(result: Result) -> Result:
    return Result.made_up(result.slot, (*result.value()[:4], {}))


def _merge(final: Result, first: Result) -> Result:
    """Same-step autoreset: the outcome of the last step, with the start of the next episode."""
    final_observation, *outcome, final_info = final.value()
    observation, *_, info = first.value()
    info = {"final_obs": final_observation, "final_info": final_info, **(info or {})}
    return Result.made_up(final.slot, (observation, *outcome, info))
