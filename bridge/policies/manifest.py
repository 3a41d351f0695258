"""What an exported ONNX file says about itself, in the metadata entry `remote_sim`."""

from __future__ import annotations

from typing import TypedDict

from bridge.fitting import Path

MANIFEST_KEY = "remote_sim"
FORMAT = 1
MASK_INPUT = "action_mask"
STATE_IN = "state_in"
STATE_OUT = "state_out"


class State(TypedDict):
    """One array that an episode carries from step to step."""

    input: str
    output: str
    shape: list[int]  # without the batch's axis
    dtype: str
    initial: list[float] | None  # flattened, or None if it is all zeros


class Manifest(TypedDict):
    """It is stored as JSON. With several agents, the inputs and outputs are those of one agent."""

    format: int
    export_id: str  # the same for all files of one export
    spaces: str  # the simulator's, as a serialized `Spaces` message in base64
    observations: dict[str, Path]  # for each input, its leaf
    actions: dict[str, Path]  # for each output, its leaf
    states: list[State]
    mask_input: str | None
    mask_source: str | None
    obeys_masks: bool
    allows_infinity: bool
    agents: list[str]  # that act by this file
    files: list[str]  # of the whole export
    task: str  # `reset_options` and `max_episode_steps`, as a serialized `Value` message in base64
    init_keys: list[str]  # The values may be secret, so they are left out.
