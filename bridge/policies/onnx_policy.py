"""Runs the files that `remote-sim export` writes."""

from __future__ import annotations

import base64
import glob
import json
import os
from collections import defaultdict
from pathlib import Path
from typing import Hashable, NamedTuple, Sequence

import numpy as np
from gymnasium import Space

from bridge.extras import import_with_extra
from bridge.masks import find_mask, has_choices, legal_choices
from bridge.nested import Nested, build, leaf_at
from bridge.policies.actor import Actions, actions_for
from bridge.policies.manifest import FORMAT, MANIFEST_KEY, Manifest, State
from bridge.policies.trained import TrainedPolicy
from bridge.pool.events import Result
from sim_protocol.errors import ConfigError
from sim_protocol.files import read_file
from sim_protocol.spaces import Spaces, of_actors
from sim_protocol.v1 import simulator_pb2 as pb
from sim_protocol.values.rows import unpack_dict

SUFFIX = ".onnx"


def is_onnx(path: str | os.PathLike[str]) -> bool:
    """Whether a path names an exported policy, as opposed to a checkpoint."""
    return str(path).lower().endswith(SUFFIX) and not Path(path).is_dir()


class Turn(NamedTuple):
    """What one agent has to act on. `state` holds its episode's memory, and is updated in place."""

    observation: Nested
    info: Nested
    state: dict[str, np.ndarray]


class OnnxModel:
    """One exported file.

    Raises:
        ConfigError: if it is no ONNX model, or was not written by `remote-sim export`.
    """

    def __init__(self, contents: bytes, name: str) -> None:
        runtime = import_with_extra("onnxruntime", "export")
        options = runtime.SessionOptions()
        options.intra_op_num_threads = 1  # Idle threads spin, on the cores that local simulators need.
        options.log_severity_level = 3
        try:
            self._session = runtime.InferenceSession(contents, options, providers=["CPUExecutionProvider"])
        except Exception as error:  # Its errors have no common base.
            raise ConfigError(f"{name} cannot be opened as an ONNX model: {error}") from None
        text = self._session.get_modelmeta().custom_metadata_map.get(MANIFEST_KEY)
        if text is None:
            raise ConfigError(f"{name} was not written by `remote-sim export`, so its inputs are unknown")
        self.manifest: Manifest = json.loads(text)
        if self.manifest["format"] > FORMAT:
            raise ConfigError(f"{name} was written by a newer remote-sim; upgrade to open it")
        self._name = name
        self._outputs = [output.name for output in self._session.get_outputs()]
        self._action_names = {tuple(path): name for name, path in self.manifest["actions"].items()}

    def run(self, turns: Sequence[Turn], spaces: Spaces) -> list[Nested]:
        """An action for each turn, given the spaces of one agent."""
        manifest = self.manifest
        action_space = spaces.action
        inputs = {}
        for name, path in manifest["observations"].items():
            dtype = leaf_at(spaces.observation, path).dtype
            inputs[name] = np.array([leaf_at(turn.observation, path) for turn in turns], dtype)
        for state in manifest["states"]:
            for turn in turns:
                if state["input"] not in turn.state:
                    turn.state[state["input"]] = _initial(state)
            inputs[state["input"]] = np.array([turn.state[state["input"]] for turn in turns])
        if manifest["mask_input"]:
            masks = [legal_choices(action_space, find_mask(None, turn.info)) for turn in turns]
            inputs[manifest["mask_input"]] = np.array(masks, np.float32)
        elif manifest["obeys_masks"] and has_choices(action_space):
            self._refuse_masks(turns)
        outputs = dict(zip(self._outputs, self._session.run(None, inputs)))
        for state in manifest["states"]:
            for turn, value in zip(turns, outputs[state["output"]]):
                turn.state[state["input"]] = value
        return [self._action(action_space, outputs, row) for row in range(len(turns))]

    def _action(self, space: Space, outputs: dict[str, np.ndarray], row: int) -> Nested:
        def leaf_of(path: Sequence[str | int], leaf: Space) -> Nested:
            return outputs[self._action_names[tuple(path)]][row, ...]

        return build(space, lambda path, leaf: leaf_of(path, leaf)[()] if has_choices(leaf) else leaf_of(path, leaf))

    def _refuse_masks(self, turns: Sequence[Turn]) -> None:
        for turn in turns:
            if find_mask(turn.observation, None) is None and find_mask(None, turn.info) is not None:
                raise ConfigError(f"{self._name} has no input for action masks; export it again with --action-mask")


def _initial(state: State) -> np.ndarray:
    if state["initial"] is None:
        return np.zeros(state["shape"], state["dtype"])
    return np.array(state["initial"], state["dtype"]).reshape(state["shape"])


class OnnxPolicy(TrainedPolicy):
    """An exported policy. If the export wrote several files, it finds them beside the one that is named.

    Attributes:
        init_keys: the constructor arguments that training had, whose values the file does not hold.

    Raises:
        ConfigError: if a file is missing or cannot be used.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        file = Path(path).expanduser()
        if not file.exists():  # It may be what --out was, for an export that wrote several.
            file = next(iter(sorted(file.parent.glob(f"{glob.escape(file.stem)}-*{file.suffix}"))), file)
        first = _open(file)
        manifest = first.manifest
        super().__init__(Spaces.unpack(pb.Spaces.FromString(base64.b64decode(manifest["spaces"]))))
        self._models: dict[Hashable, OnnxModel] = {None: first}
        if self.spaces.multi_agent:
            self._models = _models_by_agent(file, first, list(self._agents))
        self.env_config = unpack_dict(pb.Value.FromString(base64.b64decode(manifest["task"])), "task")
        self.init_keys = manifest["init_keys"]
        self.obeys_masks = manifest["obeys_masks"]
        self.mask_source = manifest["mask_source"]
        self.allows_infinity = manifest["allows_infinity"]
        self.has_memory = any(model.manifest["states"] for model in self._models.values())

    def _make_slots(self, slots: int) -> None:
        self._states: list[dict[Hashable, dict[str, np.ndarray]]] = [defaultdict(dict) for _ in range(slots)]

    def begin(self, slot: int, seed: int) -> None:
        self._states[slot].clear()

    def act(self, results: Sequence[Result]) -> Actions:
        values = [result.value() for result in results]
        states = [self._states[result.slot] for result in results]
        if not self.spaces.multi_agent:
            turns = [Turn(value[0], value[4], state[None]) for value, state in zip(values, states)]
            return actions_for(results, self._models[None].run(turns, self.spaces))
        by_agent: dict[str, dict[int, Turn]] = defaultdict(dict)
        for row, (value, state) in enumerate(zip(values, states)):
            for agent, observation in of_actors(value).items():
                by_agent[agent][row] = Turn(observation, (value[4] or {}).get(agent), state[agent])
        actions: list[dict[Hashable, Nested]] = [{} for _ in results]
        for agent, own in by_agent.items():
            chosen = self._models[agent].run(list(own.values()), self._agents[agent])
            for row, action in zip(own, chosen):
                actions[row][agent] = action
        return actions_for(results, actions)


def _open(file: Path) -> OnnxModel:
    return OnnxModel(read_file(str(file), "policy"), str(file))


def _models_by_agent(file: Path, first: OnnxModel, agents: list[Hashable]) -> dict[Hashable, OnnxModel]:
    models = dict.fromkeys(first.manifest["agents"], first)
    for name in first.manifest["files"]:
        if len(models) == len(agents):
            break
        other = _open(file.with_name(Path(name).name))
        if other.manifest["export_id"] != first.manifest["export_id"]:
            raise ConfigError(f"{file.with_name(name)} is from another export than {file}")
        models.update(dict.fromkeys(other.manifest["agents"], other))
    return {agent: models[str(agent)] for agent in agents}
