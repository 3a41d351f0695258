"""One agent's whole policy as a torch module, from the simulator's raw observation to its raw action."""

from __future__ import annotations

from collections import Counter
from typing import Hashable, NamedTuple, Sequence

import numpy as np
import torch
import tree
from gymnasium import Space, spaces
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import Tensor, nn

from bridge.fitting import Path, leaves, name_of, shape_of
from bridge.masks import choice_sizes, has_choices
from bridge.nested import Nested, build, leaf_at
from bridge.policies.manifest import MASK_INPUT, STATE_IN, STATE_OUT
from bridge.rllib import compat
from bridge.rllib.exporting import observations
from bridge.rllib.exporting.actions import for_simulator
from bridge.rllib.exporting.observations import FrameStacking, Observed
from bridge.rllib.learning.modules import LEGAL
from bridge.rllib.plan import plan_of
from bridge.rllib.policy import Policy
from sim_protocol.errors import ConfigError
from sim_protocol.spaces import MASK_KEY
from sim_protocol.spaces.conform import ARRAY_SPACES

_FRAMES = "frames"


class Port(NamedTuple):
    """An input or an output. Its shape lacks the batch's axis."""

    name: str
    shape: tuple[int, ...]
    dtype: np.dtype


class Memory(NamedTuple):
    """An array that goes out of one step, and into the next."""

    input: Port
    output: Port
    initial: np.ndarray


class PolicyGraph(nn.Module):
    """Takes a tensor for each of `inputs`, and gives one for each of `outputs`.

    Args:
        policy: a checkpoint's.
        module: the one of its modules to run.
        agent: whose spaces to use, or None if there is only one.
        takes_mask: whether to have an input for action masks that are not in the observation.

    Attributes:
        observations: the leaf for each input that is part of the observation.
        actions: the leaf for each output that is part of the action.

    Raises:
        ConfigError: if a connector or a space cannot be included.
    """

    def __init__(self, policy: Policy, module: TorchRLModule, agent: Hashable, *, takes_mask: bool) -> None:
        super().__init__()
        runner = policy.runner
        self.module = module
        self._agent = agent
        self._config = runner.config
        self._connectors = observations.own_connectors(compat.env_to_module(runner), compat.module_to_env(runner))
        root = [] if agent is None else [agent]
        self.observation_space: Space = leaf_at(policy.spaces.observation, root)
        self.action_space: Space = leaf_at(policy.spaces.action, root)
        self._seen_observations = leaf_at(runner.policy_spaces.observation_space, root)
        self._seen_actions = leaf_at(runner.policy_spaces.action_space, root)
        fitting = plan_of(self._config).get("fitting")
        self._is_fitted = fitting is not None
        left_out = fitting["left_out"] if fitting else []
        used = [path for path, _ in leaves(self.observation_space) if [*root, *path] not in left_out]

        self._obeys_masks = policy.obeys_masks and has_choices(self.action_space)
        self._has_mask_in_observation = any(path[:1] == [MASK_KEY] for path in used)
        self.mask: Port | None = None
        if self._obeys_masks and takes_mask and not self._has_mask_in_observation:
            self.mask = Port(MASK_INPUT, (sum(choice_sizes(self.action_space)),), np.dtype(np.float32))
        self._initial_state = module.get_initial_state() if module.is_stateful() else {}
        self.memories = self._memories()
        self.actions = _named("action", [path for path, _ in leaves(self.action_space)], always_prefix=True)
        self.outputs = _ports("action", self.action_space, self.actions) + [own.output for own in self.memories]
        others = [*filter(None, [self.mask]), *(own.input for own in self.memories)]
        self.observations = _named("obs", used, taken=[port.name for port in others + self.outputs])
        self.inputs = _ports("observation", self.observation_space, self.observations) + others

    def _memories(self) -> list[Memory]:
        initial = {}
        for path, value in tree.flatten_with_path(self._initial_state):
            initial[".".join(map(str, path))] = torch.as_tensor(value).detach().numpy()
        if self._stacks_frames():
            stacking = self._connectors[-1]
            space = stacking.input_observation_space
            frame = space if self._agent is None else space[self._agent]
            initial[_FRAMES] = np.zeros((*frame.shape[:-1], stacking.num_frames - 1), np.float32)
        memories = []
        for name, value in initial.items():
            ports = (Port(f"{side}.{name}".rstrip("."), value.shape, value.dtype) for side in (STATE_IN, STATE_OUT))
            memories.append(Memory(next(ports), next(ports), value))
        return memories

    def _stacks_frames(self) -> bool:
        return any(type(piece) is FrameStacking and piece.num_frames > 1 for piece in self._connectors)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        raw = dict(zip(map(tuple, self.observations.values()), inputs))
        state = list(inputs[len(inputs) - len(self.memories) :])
        seen = self._see(raw)
        frames = []
        if self._stacks_frames():
            seen = torch.cat([state.pop(), seen.float()], -1)
            frames = [seen[..., 1:]]
        batch = {Columns.OBS: seen}
        if (mask := self._mask_among(raw, inputs)) is not None:
            batch[LEGAL] = observations.legal_choices(self.action_space, mask, inputs[0])
        action, state = self._run_module(batch, state)
        actions = [self._for_simulator(action, path) for path in self.actions.values()]
        return (*actions, *state, *frames)

    def _see(self, raw: dict[tuple[str | int, ...], Tensor]) -> Nested:
        """The observation as the module takes it."""
        by_path = {}
        for (path, value), (seen_path, seen) in zip(raw.items(), leaves(self._seen_observations)):
            by_path[tuple(seen_path)] = observations.from_zero(value, leaf_at(self.observation_space, path), seen)
        value = build(self._seen_observations, lambda path, _: by_path[tuple(path)])
        observed = Observed(value, self._seen_observations)
        for connector in self._connectors:
            if type(connector) is MeanStdFilter:
                observed = observations.standardize(observed, connector, self._agent)
            elif type(connector) is not FrameStacking:
                observed = observations.flatten(observed, connector, self._agent)

        def in_single_precision(path: Path, _: Space) -> Tensor:
            leaf = leaf_at(observed.value, path)
            return leaf.float() if leaf.dtype is torch.float64 else leaf

        return build(observed.space, in_single_precision)

    def _mask_among(self, raw: dict[tuple[str | int, ...], Tensor], inputs: Sequence[Tensor]) -> Nested:
        if self.mask:
            return inputs[len(raw)]
        if not (self._obeys_masks and self._has_mask_in_observation):
            return None
        assert isinstance(self.observation_space, spaces.Dict)
        return build(self.observation_space[MASK_KEY], lambda path, _: raw[tuple(path)], [MASK_KEY])

    def _run_module(self, batch: dict[str, Nested], state: list[Tensor]) -> tuple[Nested, list[Tensor]]:
        """The likeliest action, and the next recurrent state."""
        if state:  # A recurrent module takes sequences, here of one step.
            batch = tree.map_structure(lambda column: column.unsqueeze(1), batch)
            batch[Columns.STATE_IN] = tree.unflatten_as(self._initial_state, state)
        outputs = compat.forward(self.module, batch, explore=False, timestep=0)
        action = outputs.get(Columns.ACTIONS)
        if action is None:
            distribution = self.module.get_inference_action_dist_cls().from_logits(outputs[Columns.ACTION_DIST_INPUTS])
            action = distribution.to_deterministic().sample()
        if not (self._config.normalize_actions or self._config.clip_actions):
            action = outputs.get(Columns.ACTIONS_FOR_ENV, action)
        return action, tree.flatten(outputs[Columns.STATE_OUT]) if state else []

    def _for_simulator(self, action: Nested, path: Path) -> Tensor:
        real = leaf_at(self.action_space, path)
        seen = leaf_at(self._seen_actions, path)
        return for_simulator(leaf_at(action, path), real, seen, self._config, is_fitted=self._is_fitted)


def _named(root: str, paths: list[Path], *, always_prefix: bool = False, taken: Sequence[str] = ()) -> dict[str, Path]:
    """A name for each leaf: `root` for a lone one, and otherwise its keys, joined by dots."""
    if len(paths) == 1:
        return {root: paths[0]}
    names = [".".join(map(str, path)) for path in paths]
    uses = Counter([*names, *taken])
    named: dict[str, Path] = {}
    for name, path in zip(names, paths):
        if always_prefix or uses[name] > 1 or not name or not isinstance(path[0], str):
            name = f"{root}.{name}"
        while name in named:  # A key may itself hold a dot.
            name += "_"
        named[name] = path
    return named


def _ports(what: str, space: Space, paths: dict[str, Path]) -> list[Port]:
    ports = []
    for name, path in paths.items():
        leaf = leaf_at(space, path)
        if not isinstance(leaf, ARRAY_SPACES):
            raise ConfigError(f"{name_of(what, path)} is a {type(leaf).__name__}, but an ONNX file takes only arrays")
        ports.append(Port(name, shape_of(leaf), np.dtype(leaf.dtype)))
    return ports
