"""Exports a checkpoint: which files it takes, what each says about itself, and writing them."""

from __future__ import annotations

import base64
import json
import os
import uuid
from pathlib import Path
from typing import Hashable, NamedTuple

import numpy as np
import onnx
from gymnasium import Space, spaces
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.env.multi_agent_episode import MultiAgentEpisode

from bridge.masks import FROM_METHOD, IN_INFO
from bridge.nested import Nested, leaf_at
from bridge.policies.manifest import FORMAT, MANIFEST_KEY, Manifest, State
from bridge.policies.onnx_policy import OnnxModel
from bridge.rllib import compat
from bridge.rllib.exporting.check import check
from bridge.rllib.exporting.graph import Memory, PolicyGraph, Port
from bridge.rllib.exporting.tracing import trace
from bridge.rllib.policy import Policy
from bridge.user_text import as_file_name
from sim_protocol.errors import ConfigError
from sim_protocol.values.rows import pack_value


class Exported(NamedTuple):
    """A file that was written, and the agents that act by it."""

    path: Path
    agents: list[Hashable]
    inputs: list[Port]
    outputs: list[Port]


class _Part(NamedTuple):
    """A module, and the agents that use it with the same spaces. `example` is an agent with those spaces."""

    module_id: str
    example: Hashable
    agents: list[Hashable]


def export_policy(checkpoint: str | os.PathLike[str], out: Path, *, takes_mask: bool = False) -> list[Exported]:
    """Writes a checkpoint's policies as ONNX files, once each has been checked against `load_policy`.

    Args:
        checkpoint: whatever `load_policy` takes.
        out: the file. With several policies, each one's name is added to it.
        takes_mask: whether to add an input for action masks, even if training was not known to have any.

    Raises:
        ConfigError: if some part of a policy cannot be included, or a file cannot be written.
        RemoteSimError: if an exported policy does not act as the checkpoint does.
    """
    policy = Policy(checkpoint, explore=False)
    runner = policy.runner
    takes_mask = takes_mask or policy.mask_source in (IN_INFO, FROM_METHOD)
    parts = _parts(policy)
    paths = _paths(out, parts)
    export_id = uuid.uuid4().hex
    contents = {}
    exported = []
    for part, path in zip(parts, paths):
        module = runner.module[part.module_id] if policy.spaces.multi_agent else runner.module
        graph = PolicyGraph(policy, module, part.example, takes_mask=takes_mask)
        model = trace(graph)
        manifest = _manifest(policy, graph, part, export_id, paths)
        onnx.helper.set_model_props(model, {MANIFEST_KEY: json.dumps(manifest), **_readable_spaces(graph)})
        contents[path] = model.SerializeToString()
        runner.config.policy_mapping_fn = lambda *args, chosen=part.module_id, **kwargs: chosen
        check(OnnxModel(contents[path], str(path)), graph, policy, part.example)
        exported.append(Exported(path, part.agents, graph.inputs, graph.outputs))
    _write(contents)
    return exported


def _parts(policy: Policy) -> list[_Part]:
    if not policy.spaces.multi_agent:
        return [_Part(DEFAULT_MODULE_ID, None, [])]
    runner = policy.runner
    # That connector keeps statistics for each agent.
    is_each_own = any(type(piece) is MeanStdFilter for piece in compat.env_to_module(runner).connectors)
    episode = MultiAgentEpisode(agent_to_module_mapping_fn=runner.config.policy_mapping_fn)
    parts: dict[tuple[object, ...], _Part] = {}
    for agent, own in policy.spaces.agents.items():
        module_id = episode.module_for(agent)
        own_spaces = own.pack().SerializeToString()
        key = (module_id, agent if is_each_own else own_spaces)
        parts.setdefault(key, _Part(module_id, agent, [])).agents.append(agent)
    found = list(parts.values())
    for module_id, module in runner.module.items():  # Such as an opponent that only some episodes have.
        if all(part.module_id != module_id for part in found):
            fitting = (
                agent for agent, space in runner.policy_spaces.action_space.items() if space == module.action_space
            )
            found.append(_Part(module_id, next(fitting, found[0].example), []))
    return found


def _paths(out: Path, parts: list[_Part]) -> list[Path]:
    if len(parts) == 1:
        return [out]
    names: list[str] = []
    for number, part in enumerate(parts, 1):
        is_split = sum(other.module_id == part.module_id for other in parts) > 1
        name = as_file_name(f"{part.module_id}-{part.example}" if is_split else part.module_id)
        names.append(f"{name}-{number}" if name.lower() in map(str.lower, names) else name)
    return [out.with_name(f"{out.stem}-{name}{out.suffix}") for name in names]


def _manifest(policy: Policy, graph: PolicyGraph, part: _Part, export_id: str, paths: list[Path]) -> Manifest:
    task = {key: policy.env_config.get(key) for key in ("reset_options", "max_episode_steps")}
    init: Nested = policy.env_config.get("init") or {}
    return Manifest(
        format=FORMAT,
        export_id=export_id,
        spaces=base64.b64encode(policy.spaces.pack().SerializeToString()).decode(),
        observations=graph.observations,
        actions=graph.actions,
        states=[_state(memory) for memory in graph.memories],
        mask_input=graph.mask.name if graph.mask else None,
        mask_source=policy.mask_source,
        obeys_masks=policy.obeys_masks,
        allows_infinity=policy.allows_infinity,
        agents=[str(agent) for agent in part.agents],
        files=[path.name for path in paths],
        task=base64.b64encode(pack_value(task).SerializeToString()).decode(),
        init_keys=sorted(map(str, init)),
    )


def _state(memory: Memory) -> State:
    return State(
        input=memory.input.name,
        output=memory.output.name,
        shape=list(memory.input.shape),
        dtype=memory.input.dtype.name,
        initial=memory.initial.reshape(-1).tolist() if memory.initial.any() else None,
    )


def _readable_spaces(graph: PolicyGraph) -> dict[str, str]:
    """The space of each input and output, as JSON that any language reads."""
    sides = {
        "observation_space": (graph.observation_space, graph.observations),
        "action_space": (graph.action_space, graph.actions),
    }
    return {
        key: json.dumps({name: _describe(leaf_at(space, path)) for name, path in paths.items()})
        for key, (space, paths) in sides.items()
    }


def _describe(space: Space) -> dict[str, object]:
    described: dict[str, object] = {"type": type(space).__name__, "shape": space.shape, "dtype": str(space.dtype)}
    if isinstance(space, spaces.Box):
        described.update(low=_bound(space.low), high=_bound(space.high))
    elif isinstance(space, spaces.Discrete):
        described.update(n=int(space.n), start=int(space.start))
    elif isinstance(space, spaces.MultiDiscrete):
        described.update(nvec=space.nvec.tolist(), start=space.start.tolist())
    return described


def _bound(bounds: np.ndarray) -> object:
    """One number if all are equal. JSON has no infinity, so that becomes null."""
    shown = bounds.reshape(-1)[:1].reshape(()) if np.unique(bounds).size == 1 else bounds
    return np.where(np.isfinite(shown), shown.astype(object), np.array(None)).tolist()


def _write(contents: dict[Path, bytes]) -> None:
    """Replaces no file until all are written."""
    unfinished = {path: path.with_name(f".{path.name}.new") for path in contents}
    try:
        for path, new in unfinished.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            new.write_bytes(contents[path])
        for path, new in unfinished.items():
            new.replace(path)
    except OSError as error:
        for new in filter(Path.is_file, unfinished.values()):
            new.unlink()
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
