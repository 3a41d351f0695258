"""Many remote instances as a Gymnasium vector env."""

from __future__ import annotations

import math
import time
from typing import Iterable, Sequence, Tuple

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from bridge.batching.actions import action_rows
from bridge.batching.batch import Batch
from bridge.batching.infos import vector_info
from bridge.pool.blocking import BlockingPool, method_call
from bridge.pool.events import Answer, Cause, Fault, Result
from bridge.settings import Settings
from sim_protocol.errors import ConfigError, InvalidValueError
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import pack_value

# The ids of some envs, and their observations, rewards, two flags and infos.
Received = Tuple[np.ndarray, object, np.ndarray, np.ndarray, np.ndarray, dict]


class RemoteSimVectorEnv(VectorEnv):
    """`config["num_envs"]` instances that all step at once.

    If some fail, the error's `env_ids` lists them, and they start new episodes on their next step.
    The others keep their state, and `recv` returns their results.
    """

    def __init__(self, config: object = None, **overrides: object) -> None:
        """Takes the same arguments as `RemoteSimEnv`, and raises the same errors."""
        self.closed = True
        settings = Settings.parse(config, **overrides)
        self._blocking = BlockingPool(settings, settings.num_envs)
        self.closed = False
        self.num_envs = settings.num_envs
        self.autoreset_mode = AutoresetMode[settings.autoreset_mode.upper()]
        self.metadata = {**self._blocking.metadata, "autoreset_mode": self.autoreset_mode}
        self.render_mode = self._blocking.render_mode
        spaces = self._blocking.pool.spaces
        self.single_observation_space = spaces.observation
        self.single_action_space = spaces.action
        self.observation_space = batch_space(spaces.observation, self.num_envs)
        self.action_space = batch_space(spaces.action, self.num_envs)
        self._everyone = list(range(self.num_envs))
        self._forget()

    def _forget(self) -> None:
        self._latest: dict[int, Result] = {}  # of the envs that are in an episode
        self._awaited: set[int] = set()
        self._ready: set[int] = set()
        self._needs_reset: set[int] = set()
        self._faults: list[Fault] = []
        self._final: dict[int, Result] = {}  # for same-step autoreset

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict | None = None
    ) -> tuple[object, dict]:
        """Resets every env, or those in `options["reset_mask"]`. One seed gives env i the seed + i."""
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
            if any(i not in self._latest for i in np.flatnonzero(~mask)):
                raise ConfigError("reset every env before resetting some with `reset_mask`")
        with self._blocking as pool:
            self._collect(self.num_envs, math.inf)
            self._faults = [fault for fault in self._faults if fault.slot not in chosen]
            self._ready.difference_update(chosen)
            for index in sorted(chosen):
                pool.reset(index, seed[index], self._blocking.options(options))
                self._awaited.add(index)
                self._latest.pop(index, None)
                self._final.pop(index, None)
            self._collect(self.num_envs, math.inf)
            self._raise_faults()
            for index in self._ready.difference(chosen):
                self._note_end(index)
            self._ready.clear()
            self._needs_reset.difference_update(chosen)
        # Envs that were left alone show their latest observation, and no info.
        batch = Batch([self._latest[i] if i in chosen else _without_info(self._latest[i]) for i in self._everyone])
        return batch.observations(self.single_observation_space), vector_info(batch)

    def step(self, actions: object) -> tuple[object, np.ndarray, np.ndarray, np.ndarray, dict]:
        """Steps every env, and waits for all. The error of a failed step has `env_ids`."""
        if self._ready:  # Left over from a step that raised, or from `send`.
            self._hand_over()
        self.send(actions)
        return self.recv(self.num_envs)[1:]

    def send(self, actions: object, env_ids: Iterable[int] | None = None) -> None:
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
                    positions = [positions[row] for row in kept]
                    rows = rows.take(kept)
                if positions:
                    pool.check_actions(rows)  # All before any is sent, so that an error changes nothing.
                    steps.append(([ids[position] for position in positions], rows))
            for indices, rows in steps:
                pool.step(indices, rows)
            for index in restarting:
                self._latest.pop(index, None)  # A failed reset has no episode to truncate.
                pool.reset(index, None, self._blocking.options(None))
            pool.flush()
            self._needs_reset -= restarting
            self._awaited.update(ids)

    def recv(self, min_ready: int = 1, timeout_s: float | None = None) -> Received:
        """Waits for `min_ready` envs, then returns the ids of all that are ready and their results."""
        with self._blocking:
            if not (self._awaited or self._ready or self._faults):
                raise ConfigError("no step is under way; call send() first")
            self._collect(min_ready, math.inf if timeout_s is None else timeout_s)
            self._raise_faults()
            return self._hand_over()

    def _hand_over(self) -> Received:
        ids = sorted(self._ready)
        latest = self._latest
        self._ready.clear()
        results = [latest[index] for index in ids]
        if self._final:
            results = [_merge(self._final.pop(r.slot), r) if r.slot in self._final else r for r in results]
        batch = Batch(results)
        rewards, terminated, truncated = batch.outcomes()
        if self.autoreset_mode is not AutoresetMode.SAME_STEP:
            self._needs_reset.update(ids[position] for position in (terminated | truncated).nonzero()[0].tolist())
        observations = batch.observations(self.single_observation_space, copy=self._blocking.settings.copy)
        return np.array(ids, np.int64), observations, rewards, terminated, truncated, vector_info(batch)

    def _note_end(self, index: int) -> None:
        if not self._final.pop(index, None) and self._latest[index].ends_episode:
            self._needs_reset.add(index)

    def _collect(self, min_ready: int, timeout_s: float) -> None:
        blocking = self._blocking
        deadline = time.monotonic() + timeout_s
        is_plain = not (blocking.must_note or self.autoreset_mode is AutoresetMode.SAME_STEP)
        while self._awaited:
            has_enough = len(self._ready) + len(self._faults) >= min_ready
            answered = []
            for event in blocking.pool.poll(0 if has_enough else min(deadline - time.monotonic(), 60)):
                if is_plain and type(event) is Result:
                    self._latest[event.slot] = event
                    answered.append(event.slot)
                elif not isinstance(event, Answer):
                    self._take(event)
            self._awaited.difference_update(answered)
            self._ready.update(answered)
            if len(self._ready) + len(self._faults) >= min_ready or time.monotonic() >= deadline:
                return

    def _take(self, event: Result | Fault) -> None:
        blocking = self._blocking
        index = event.slot
        if isinstance(event, Fault):
            truncation = blocking.truncation(event, self._latest.get(index))
            if truncation is None:
                self._faults.append(event)
                self._final.pop(index, None)
                self._awaited.discard(index)
                return
            event = truncation
        result = blocking.noted(event) if blocking.must_note else event
        if self.autoreset_mode is AutoresetMode.SAME_STEP and result.ends_episode:
            self._final[index] = result
            self._latest.pop(index, None)
            blocking.pool.reset(index, None, blocking.options(None))
        else:
            self._latest[index] = result
            self._awaited.discard(index)
            self._ready.add(index)

    def _raise_faults(self) -> None:
        if self._faults:
            faults = self._faults
            self._faults = []
            # The culprit's error says more than those of the neighbours that it took with it.
            error = min(faults, key=lambda fault: fault.cause is not Cause.OWN).error
            error.env_ids = sorted(fault.slot for fault in faults)
            self._needs_reset.update(f.slot for f in faults if not isinstance(f.error, ConfigError))
            raise error

    def render(self) -> tuple:
        """What each simulator renders."""
        return self.call("render")

    def call(self, name: str, *args: object, **kwargs: object) -> tuple:
        """Calls a public method of every simulator, or reads a public attribute."""
        return self._call_each([method_call(name, *args, **kwargs)] * self.num_envs)

    def get_attr(self, name: str) -> tuple:
        """Reads a public attribute of every simulator."""
        return self.call(name)

    def set_attr(self, name: str, values: object) -> None:
        """Sets a public attribute: to one value everywhere, or from a list with one for each env."""
        values = values if isinstance(values, (list, tuple)) else [values] * self.num_envs
        if len(values) != self.num_envs:
            raise InvalidValueError(f"values: expected {self.num_envs} items, got {len(values)}")
        self._call_each([pb.Call(name=name, assign=pack_value(value, name)) for value in values])

    def _call_each(self, calls: Sequence[pb.Call]) -> tuple:
        with self._blocking:
            self._collect(self.num_envs, math.inf)
        return self._blocking.call(calls)

    @property
    def np_random_seed(self) -> tuple:  # type: ignore[override]
        """The simulators' seeds."""
        return self.get_attr("np_random_seed")

    @property  # type: ignore[misc]
    def np_random(self) -> tuple:  # type: ignore[override]
        """Copies of the simulators' generators."""
        generators = []
        for state in self.get_attr("np_random"):
            generators.append(np.random.Generator(_BIT_GENERATORS[state["bit_generator"]]()))
            generators[-1].bit_generator.state = state
        return tuple(generators)

    def close_extras(self, **kwargs: object) -> None:
        self._blocking.close()


_BIT_GENERATORS = {kind.__name__: kind for kind in np.random.BitGenerator.__subclasses__()}


def _without_info(result: Result) -> Result:
    return Result.made_up(result.slot, (*result.value()[:4], {}))


def _merge(final: Result, first: Result) -> Result:
    """Same-step autoreset: the outcome of the last step, with the start of the next episode."""
    final_observation, *outcome, final_info = final.value()
    observation, *_, info = first.value()
    info = {"final_obs": final_observation, "final_info": final_info, **(info or {})}
    return Result.made_up(final.slot, (observation, *outcome, info))
