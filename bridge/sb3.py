"""Many remote instances as a Stable-Baselines3 `VecEnv`."""

from __future__ import annotations

import dataclasses
import re
import time
from collections import defaultdict
from typing import TYPE_CHECKING, Iterable, Mapping, Sequence

import gymnasium
import numpy as np

from bridge.batching.actions import action_rows
from bridge.batching.batch import INFO, Batch
from bridge.extras import import_with_extra
from bridge.masks import find_mask, has_choices, legal_choices
from bridge.nested import Nested, row_of
from bridge.pool.blocking import LOST_KEY, BlockingPool, method_call
from bridge.pool.events import Answer, Cause, Event, Fault, Result
from bridge.settings import Settings
from sim_protocol.errors import ConfigError, InstanceLostError, SimulatorError, costs_only_the_episode
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import pack_value

if not TYPE_CHECKING:
    import_with_extra("stable_baselines3", "sb3")

from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env.base_vec_env import VecEnv, VecEnvIndices, VecEnvObs, VecEnvStepReturn

_MASK_METHOD = "action_masks"
_RESET_ATTEMPTS = 3
# One outage can take every running episode, so the simulator counts as broken only after this many more.
_SPARE_LOSSES = 10
# An episode that got this far shows that the simulator works, even if it never ends.
_HEALTHY_STEPS = 200


class RemoteSimVecEnv(VecEnv):
    """`config["num_envs"]` instances that all step at once, with Stable-Baselines3's conventions.

    A finished episode's info has `terminal_observation`, and `episode` as from SB3's `Monitor`. If an instance is
    lost, its episode is truncated, its info has `remote_sim_lost`, and a new instance takes its place.

    Args:
        config: the env config, or just its target. Here `on_lost` is "truncate" by default.
        overrides: keys of the env config.

    Raises:
        RemoteSimError: if the config is wrong, or the simulator cannot be reached or has several agents.
    """

    def __init__(self, config: Mapping[str, object] | str | None = None, **overrides: object) -> None:
        settings = Settings.parse(config, **overrides)
        given = {**config, **overrides} if isinstance(config, Mapping) else overrides
        if given.get("on_lost") is None:
            settings = dataclasses.replace(settings, on_lost="truncate")
        self._blocking = BlockingPool(settings, settings.num_envs)
        self._settings = settings
        self._everyone = range(settings.num_envs)
        self._began = time.monotonic()
        self._latest: dict[int, Result] = {}
        self._returns = np.zeros(settings.num_envs)
        self._lengths = np.zeros(settings.num_envs, np.int64)
        self._assigned: dict[int, dict[str, pb.Call]] = defaultdict(dict)  # by `set_attr`, for replacements too
        # The last step of each episode whose instance was lost in a call, and has been replaced since.
        self._lost_meanwhile: dict[int, Result] = {}
        self._awaited: set[int] | None = None  # while a step is under way
        self._losses_in_a_row = 0
        spaces = self._blocking.pool.spaces
        super().__init__(settings.num_envs, spaces.observation, spaces.action)
        self.metadata = {**self._blocking.metadata, **self.metadata}

    def reset(self) -> VecEnvObs:
        """Starts new episodes, with what `seed` and `set_options` were given since the last reset."""
        self._blocking.recover()
        with self._blocking as pool:
            self._latest = {}
            self._lost_meanwhile = {}
            self._awaited = None
            pool.poll(0)
            for index in self._everyone:
                pool.reset(index, self._seeds[index], self._blocking.options(self._options[index] or None))
            for event in pool.wait(self.num_envs):
                if isinstance(event, Fault):
                    event = self._replace(event, self._seeds[event.slot], self._options[event.slot] or None)
                assert isinstance(event, Result)
                self._begin(event)
        self._reset_seeds()
        self._reset_options()
        return self._observations()

    def step_async(self, actions: np.ndarray) -> None:
        """Starts a step on every instance."""
        with self._blocking as pool:
            if len(self._latest) < self.num_envs or self._awaited is not None:
                raise ConfigError("call step_wait() first" if self._awaited else "call reset() before step()")
            groups = action_rows(self.action_space, actions, self.num_envs)
            for _, rows in groups:
                pool.check_actions(rows)  # All before any is sent, so that an error changes nothing.
            for indices, rows in groups:
                kept = [row for row, index in enumerate(indices) if index not in self._lost_meanwhile]
                if kept:
                    pool.step([indices[row] for row in kept], rows.take(kept) if self._lost_meanwhile else rows)
            pool.flush()
            self._awaited = set(self._everyone) - self._lost_meanwhile.keys()

    def step_wait(self) -> VecEnvStepReturn:
        """Waits for the step. An instance whose episode ends is reset at once, while the others still work.

        Raises:
            RemoteSimError: if the simulator keeps failing, or at its first fault with `on_lost="raise"`.
                Call `reset` after that.
        """
        if self._awaited is None:
            raise ConfigError("no step is under way; call step_async() first")
        rewards = np.zeros(self.num_envs)
        dones = np.zeros(self.num_envs, np.bool_)
        infos: list[dict[str, Nested]] = [{} for _ in self._everyone]
        with self._blocking as pool:
            awaited = self._awaited
            self._awaited = None
            failed: list[Fault] = []
            self._take_steps(list(self._lost_meanwhile.values()), rewards, dones, infos)
            self._lost_meanwhile = {}
            going_on: list[Result] = []  # These are read together, which is quicker than as they come.
            while awaited:
                last_steps: list[Result] = []
                for step in self._sort(pool.poll(60), awaited, dones, failed):
                    (last_steps if step.ends_episode else going_on).append(step)
                for index in self._take_steps(last_steps, rewards, dones, infos):
                    del self._latest[index]
                    if LOST_KEY in infos[index]:
                        pool.release(index)
                    pool.reset(index, None, self._blocking.options(None))
                    awaited.add(index)
            self._take_steps(going_on, rewards, dones, infos)
            for fault in failed:
                if not dones[fault.slot]:
                    raise fault.error
                self._begin(self._replace(fault))
            for index in np.flatnonzero(dones).tolist():
                if LOST_KEY in infos[index] and self._assigned[index]:
                    self._begin(self._assign_again(index))
        return self._observations(), rewards.astype(np.float32), dones, infos

    def _sort(self, events: list[Event], awaited: set[int], dones: np.ndarray, failed: list[Fault]) -> list[Result]:
        """Takes in resets, notes the faults that no last step can stand in for, and returns the steps."""
        steps = []
        for event in events:
            awaited.discard(event.slot)
            if isinstance(event, Result) and event.is_reset:
                self._begin(event)
            elif isinstance(event, Result):
                steps.append(self._blocking.noted(event) if self._blocking.must_note else event)
                self._latest[event.slot] = steps[-1]
            elif isinstance(event, Fault):
                if last_step := None if dones[event.slot] else self._last_step(event):
                    steps.append(last_step)
                else:
                    self._latest.pop(event.slot, None)
                    failed.append(event)
        return steps

    def _take_steps(
        self, steps: list[Result], rewards: np.ndarray, dones: np.ndarray, infos: list[dict[str, Nested]]
    ) -> list[int]:
        """Fills in what those steps gave, and returns the instances whose episodes they end."""
        if not steps:
            return []
        batch = Batch(steps)
        indices = np.array([step.slot for step in steps])
        gained, terminated, truncated = batch.outcomes()
        is_over = terminated | truncated
        rewards[indices] = gained
        dones[indices] = is_over
        is_cut_off = (truncated & ~terminated).tolist()
        for step, info, flag in zip(steps, batch.values(batch.pieces(INFO)), is_cut_off):
            infos[step.slot] = {**(info or {}), "TimeLimit.truncated": flag}
        if not self._lost_meanwhile:  # Those instances are in their next episodes already.
            self._returns[indices] += gained
            self._lengths[indices] += 1
        for row in np.flatnonzero(is_over):
            index = steps[row].slot
            last = Batch([steps[row]]).observations(self.observation_space)
            infos[index]["terminal_observation"] = row_of(self.observation_space, last, 0)
            is_lost = LOST_KEY in infos[index]
            if terminated[row] or not is_lost:
                seconds = round(time.monotonic() - self._began, 6)
                infos[index]["episode"] = {
                    "r": float(self._returns[index]),
                    "l": int(self._lengths[index]),
                    "t": seconds,
                }
            if not is_lost:
                self._losses_in_a_row = 0
        return indices[is_over].tolist()

    def _begin(self, reset: Result) -> None:
        self._latest[reset.slot] = self._blocking.noted(reset)
        self.reset_infos[reset.slot] = reset.value()[INFO] or {}
        self._returns[reset.slot] = 0
        self._lengths[reset.slot] = 0

    def _observations(self) -> VecEnvObs:
        batch = Batch([self._latest[index] for index in self._everyone])
        observations: Nested = batch.observations(self.observation_space)
        return observations

    # Faults

    def _last_step(self, fault: Fault, *, may_penalise: bool = True) -> Result | None:
        """The step that stands in for a lost one, or None if the fault is to be raised."""
        self._losses_in_a_row = 1 if self._lengths[fault.slot] >= _HEALTHY_STEPS else self._losses_in_a_row + 1
        penalty = self._settings.crash_penalty
        is_penalised = may_penalise and penalty is not None and fault.cause is Cause.OWN
        if is_penalised and self._lengths[fault.slot]:
            self._losses_in_a_row = 0
        if self._losses_in_a_row > self.num_envs + _SPARE_LOSSES:
            return None
        step = self._blocking.truncation(fault, self._latest.get(fault.slot))
        if step is None or not is_penalised:
            return step
        observation, *_, info = step.value()
        return Result.made_up(fault.slot, (observation, penalty, True, False, info))

    def _replace(self, fault: Fault, seed: int | None = None, options: Nested = None) -> Result:
        """Resets a new instance, in place of one that failed. No other request may be under way."""
        pool = self._blocking.pool
        event: Event = fault
        for attempt in range(_RESET_ATTEMPTS):
            assert isinstance(event, Fault)
            if self._settings.on_lost != "truncate" or not costs_only_the_episode(event.error):
                break
            pool.release(fault.slot)
            # The seed may be what the simulator fails on.
            pool.reset(fault.slot, None if attempt else seed, self._blocking.options(options), 0.25 * attempt)
            [event] = pool.wait(1)
            if isinstance(event, Result):
                return self._assign_again(fault.slot) if self._assigned[fault.slot] else event
        assert isinstance(event, Fault)
        raise event.error

    def _assign_again(self, index: int) -> Result:
        """Gives a new instance what `set_attr` gave the lost one, and then starts its episode again."""
        pool = self._blocking.pool
        for call in self._assigned[index].values():
            pool.call(index, call)
            _answer(pool.wait(1)[0])
        pool.reset(index, None, self._blocking.options(None))
        [event] = pool.wait(1)
        if isinstance(event, Fault):
            raise event.error
        assert isinstance(event, Result)
        return event

    # Calls

    def _call(self, call: pb.Call, indices: Iterable[int]) -> list[Nested]:
        chosen = [self._everyone[index] for index in indices]
        with self._blocking as pool:
            if self._awaited is not None:
                raise ConfigError("call step_wait() first")
            for index in set(chosen):
                pool.call(index, call)
            events = {event.slot: event for event in pool.wait(len(set(chosen)))} if chosen else {}
            for index, event in events.items():
                if isinstance(event, Fault) and isinstance(event.error, InstanceLostError):
                    events[index] = self._call_replacement(event, call)
        return [_answer(events[index]) for index in chosen]

    def _call_replacement(self, fault: Fault, call: pb.Call) -> Event:
        """Replaces an instance that was lost between two steps. The next step then ends its episode."""
        last_step = self._last_step(fault, may_penalise=False)
        if last_step is None:
            return fault
        self._lost_meanwhile.setdefault(fault.slot, last_step)
        self._begin(self._replace(fault))
        self._blocking.pool.call(fault.slot, call)
        return self._blocking.pool.wait(1)[0]

    def env_method(
        self, method_name: str, *method_args: Nested, indices: VecEnvIndices = None, **method_kwargs: Nested
    ) -> list[Nested]:
        """Calls a public method of the simulators, all at once.

        If they have no `action_masks`, that gives the `action_mask` in their observations or infos.
        """
        if method_name == _MASK_METHOD and self._has_masks_in_results():
            return [legal_choices(self.action_space, self._mask(index)) for index in self._get_indices(indices)]
        # HER passes its infos as an array of objects.
        arguments = [
            own.tolist() if isinstance(own, np.ndarray) and own.dtype == object else own for own in method_args
        ]
        return self._call(method_call(method_name, *arguments, **method_kwargs), self._get_indices(indices))

    def _mask(self, index: int) -> Nested:
        observation, *_, info = self._latest[index].value()
        return find_mask(observation, info)

    def _has_masks_in_results(self) -> bool:
        if self._blocking.pool.description.has_action_masks or not has_choices(self.action_space):
            return False
        return self._settings.action_masks and any(self._mask(index) is not None for index in self._latest)

    def get_attr(self, attr_name: str, indices: VecEnvIndices = None) -> list[Nested]:
        """Reads a public attribute of the simulators. A method cannot be sent, so it is called instead.

        Raises:
            AttributeError: if they have none of that name.
        """
        if attr_name == "render_mode":  # SB3 asks for this before any instance need start.
            return [self._blocking.render_mode for _ in self._get_indices(indices)]
        return self.env_method(attr_name, indices=indices)

    def has_attr(self, attr_name: str) -> bool:
        """Whether the simulators have a public attribute."""
        if attr_name == _MASK_METHOD and (
            self._blocking.pool.description.has_action_masks or self._has_masks_in_results()
        ):
            return True
        try:
            self.get_attr(attr_name, 0)
        except AttributeError:
            return False
        except SimulatorError:  # It is a method that needs arguments.
            pass
        return True

    def set_attr(self, attr_name: str, value: Nested, indices: VecEnvIndices = None) -> None:
        """Sets a public attribute of the simulators, and of the instances that may replace them."""
        call = pb.Call(name=attr_name, assign=pack_value(value, attr_name))
        chosen = [self._everyone[index] for index in self._get_indices(indices)]
        self._call(call, chosen)
        for index in chosen:
            self._assigned[index][attr_name] = call

    def env_is_wrapped(self, wrapper_class: type[gymnasium.Wrapper], indices: VecEnvIndices = None) -> list[bool]:
        """True only for SB3's `Monitor`, whose `episode` entry this env gives."""
        return [wrapper_class is Monitor for _ in self._get_indices(indices)]

    def get_images(self) -> Sequence[np.ndarray | None]:
        """What each simulator's `render` returns."""
        return self.env_method("render")

    def close(self) -> None:
        """Frees the instances."""
        self._blocking.close()


def _answer(event: Event) -> Nested:
    if isinstance(event, Answer):
        return event.value
    assert isinstance(event, Fault)
    if isinstance(event.error, SimulatorError) and re.search(r"^AttributeError\b.*\Z", str(event.error).strip(), re.M):
        raise AttributeError(str(event.error)) from None
    raise event.error
