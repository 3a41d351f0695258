"""A trained policy as a plain function, whether it comes from a checkpoint or from an ONNX file."""

from __future__ import annotations

import abc
from typing import Iterable, Sequence

import numpy as np
from gymnasium import Space

from bridge.batching.batch import Batch
from bridge.batching.finite import find_non_finite
from bridge.fitting import has_same_shapes, leaves, shape_of
from bridge.masks import FROM_METHOD, IN_INFO, find_mask, has_choices
from bridge.nested import Info, Nested, build, leaf_at, row_of
from bridge.policies.actor import Actor
from bridge.pool.events import Result
from sim_protocol.errors import ConfigError, InvalidValueError
from sim_protocol.spaces import MASK_KEY, Spaces
from sim_protocol.spaces.conform import ARRAY_SPACES, Conformance
from sim_protocol.values.flatten import prune
from sim_protocol.values.rows import Rows

# The keys of the env config that say what a policy was trained on. The others say how its servers were reached.
TASK_KEYS = ("init", "reset_options", "max_episode_steps")


class TrainedPolicy(Actor):
    """Maps a simulator's raw observation to its raw action. Call `reset` before each episode.

    Attributes:
        spaces: the simulator's spaces.
        env_config: the run's, with the `reset_options` that training had last.
        obeys_masks: whether it keeps to an action mask, if it is given one.
        mask_source: where the simulator gave its masks in training, if that is known.
        has_memory: whether an action may depend on earlier steps of the episode.
        allows_infinity: whether an observation may hold infinities.
    """

    env_config: dict[str, object]
    obeys_masks: bool
    mask_source: str | None
    has_memory: bool
    allows_infinity: bool

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces
        self._agents = spaces.agents
        self._conformance = Conformance(spaces)
        self._rows = 0
        self._under_way: set[int] = set()

    @abc.abstractmethod
    def _make_slots(self, slots: int) -> None:
        """Makes room for so many episodes, and forgets the earlier ones."""

    def prepare(self, spaces: Spaces, slots: int) -> None:
        if not has_same_shapes(spaces, self.spaces):
            raise ConfigError(
                f"the policy was trained on {self.spaces.observation} and {self.spaces.action}, "
                f"but the simulator has {spaces.observation} and {spaces.action}"
            )
        self._rows = slots
        self._under_way.clear()
        self._make_slots(slots)

    def reset(self, rows: Iterable[int] | Iterable[bool] | None = None) -> None:
        """Forgets the episode so far: recurrent state, and stacked frames.

        Args:
            rows: for a batch, the rows whose episodes have ended, as numbers or as one flag for each row.
        """
        if rows is None:
            self._under_way.clear()
            return
        chosen = np.array(list(rows))
        self._under_way.difference_update((np.flatnonzero(chosen) if chosen.dtype == np.bool_ else chosen).tolist())

    def __call__(
        self, observation: Nested, reward: Nested = 0.0, *, info: Nested = None, action_mask: Nested = None
    ) -> Nested:
        """Chooses an action, or a batch of actions for a batch of observations.

        A batch is what a vector env gives, or a list of observations. Each row is an episode of its own.
        With several agents, each argument is keyed by agent, for those that are to act, and a batch is a list.

        Args:
            observation: as the simulator gave it.
            reward: the previous step's. It matters only to connectors that pass it to the model.
            info: the one that came with the observation. It matters to such connectors, or if it has an action mask.
            action_mask: what the simulator's `action_masks()` returns.

        Returns:
            The action as the simulator takes it. A batch is as a vector env takes it, or a list with several agents.

        Raises:
            InvalidValueError: if an observation does not fit its space or holds a NaN, or a needed mask is missing.
        """
        observations = self._rows_of(observation)
        if observations is None:
            return self._choose([self._step_of(observation, reward, info, action_mask)])[0]
        count = len(observations)
        if np.ndim(reward) == 0:
            reward = [reward] * count
        given = {"reward": reward, "info": info, "action_mask": action_mask}
        rewards, infos, masks = (_split(name, value, count) for name, value in given.items())
        actions = self._choose([self._step_of(*parts) for parts in zip(observations, rewards, infos, masks)])
        if self.spaces.multi_agent:
            return actions
        return build(self.spaces.action, lambda path, _: np.array([leaf_at(action, path) for action in actions]))

    def _rows_of(self, observation: Nested) -> list[Nested] | None:
        """The observations in a batch, or None for what is no batch."""
        space = self.spaces.observation
        if self.spaces.multi_agent:
            return list(observation) if isinstance(observation, (list, tuple)) else None
        if _axes_before(space, observation) == 1:
            try:
                count = max(len(leaf_at(observation, path)) for path, _ in leaves(space))
                return [row_of(space, observation, row) for row in range(count)]
            except (LookupError, TypeError):
                raise InvalidValueError("observation: each leaf of a batch needs the same number of rows") from None
        is_list = isinstance(observation, list) and observation and _axes_before(space, observation) != 0
        return observation if is_list and _axes_before(space, observation[0]) == 0 else None

    def _step_of(self, observation: Nested, reward: Nested, info: Nested, mask: Nested) -> tuple[Nested, ...]:
        """The arguments of one row, in the form of a simulator's result."""
        info = None if info is None else prune(info, "info", {})
        if not self.spaces.multi_agent:
            return observation, reward, False, False, self._with_mask(info, mask, self.spaces.action)
        if not isinstance(observation, dict):
            raise InvalidValueError(f"observation: expected a dict keyed by agent, got {type(observation).__name__}")
        rewards = {}
        infos = {}
        for agent in observation:
            if agent not in self._agents:
                raise InvalidValueError(f"observation: unknown agent {agent!r}; the agents are {list(self._agents)}")
            rewards[agent] = reward.get(agent, 0.0) if isinstance(reward, dict) else 0.0
            own = None if info is None else info.get(agent, {})
            infos[agent] = self._with_mask(own, (mask or {}).get(agent), self._agents[agent].action)
        return observation, rewards, {}, {}, infos

    def _with_mask(self, info: Info | None, mask: Nested, actions: Space) -> Info:
        if mask is not None:
            return {**(info or {}), MASK_KEY: mask}
        if not (self.obeys_masks and has_choices(actions)) or find_mask(None, info) is not None:
            return info or {}
        if self.mask_source == FROM_METHOD:
            raise InvalidValueError("this policy was trained with action masks; pass `action_mask=env.action_masks()`")
        if self.mask_source == IN_INFO and info is None:
            raise InvalidValueError("this policy was trained with action masks; pass `info=info`")
        return info or {}

    def _choose(self, steps: Sequence[tuple[Nested, ...]]) -> list[Nested]:
        if len(steps) != self._rows:
            if self.has_memory and self._under_way:
                raise InvalidValueError(
                    f"this policy remembers {self._rows} episodes, but {len(steps)} observations came; call reset()"
                )
            self.prepare(self.spaces, len(steps))
        results = [Result.made_up(row, step, is_reset=row not in self._under_way) for row, step in enumerate(steps)]
        for result in results:
            self._conformance.check_results(Rows(result.layout, result.row, 1))
        for row, problem in find_non_finite(Batch(results), allow_infinite_observations=self.allows_infinity).items():
            raise InvalidValueError(f"{problem} in row {row}" if len(steps) > 1 else problem)
        for row in range(len(steps)):
            if row not in self._under_way:
                self.begin(row, 0)
                self._under_way.add(row)
        actions: dict[int, Nested] = {}
        for slots, rows in self.act(results) if results else ():
            actions.update(zip(slots, rows.values()))
        return [actions[row] for row in range(len(steps))]


def _axes_before(space: Space, value: Nested) -> int | None:
    """How many more axes a value's first array has than its space. None if the value has another structure."""
    for path, leaf in leaves(space):
        if isinstance(leaf, ARRAY_SPACES):
            try:
                array = np.asarray(leaf_at(value, path))
            except (LookupError, TypeError, ValueError):
                return None
            extra = array.ndim - len(shape_of(leaf))
            return extra if array.dtype.kind in "biuf" and array.shape[max(extra, 0) :] == leaf.shape else None
    return None


def _split(name: str, batch: Nested, count: int) -> list[Nested]:
    """An argument for each row. A dict is a vector env's info, in which `_key` says which rows have `key`."""
    if batch is None:
        return [None] * count
    if isinstance(batch, dict):
        rows: list[Info] = [{} for _ in range(count)]
        for key in batch:
            is_flags = isinstance(key, str) and key.startswith("_") and key[1:] in batch
            if not is_flags:
                present = batch.get(f"_{key}", [True] * count)
                for row, value, is_present in zip(rows, _split(name, batch[key], count), present):
                    if is_present:
                        row[key] = value
        return rows
    if not np.iterable(batch) or len(list(batch)) != count:
        raise InvalidValueError(f"{name}: expected one for each of the {count} observations")
    return list(batch)
