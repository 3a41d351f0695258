"""Turns a `PolicyGraph` into an ONNX model whose inputs and outputs have the simulator's names and types."""

from __future__ import annotations

import contextlib
import logging
import warnings
from typing import Iterator

import numpy as np
import onnx
import torch
from onnx import helper

from bridge.rllib import compat
from bridge.rllib.exporting.graph import PolicyGraph, Port
from sim_protocol.errors import ConfigError

_OPSET = 18
_BATCH = "batch"
# Torch would take a batch of one row to be always one.
_TRACED_ROWS = 3
_PREFIX = "policy/"


def trace(graph: PolicyGraph) -> onnx.ModelProto:
    """The graph as an ONNX model, for batches of any size.

    Raises:
        ConfigError: if the module does something that torch cannot export.
    """
    examples = tuple(
        torch.from_numpy(np.zeros((_TRACED_ROWS, *port.shape), _computed_as(port))) for port in graph.inputs
    )
    any_rows = tuple({0: torch.export.Dim.DYNAMIC} for _ in examples)
    try:
        with _quietly(), compat.with_any_batch_size(), torch.no_grad():
            program = torch.onnx.export(
                graph.eval(), examples, dynamo=True, dynamic_shapes=(any_rows,), opset_version=_OPSET, verbose=False
            )
    except torch.onnx.OnnxExporterError as error:
        cause = "\n".join(str(error.__cause__ or error).strip().splitlines()[:3])
        raise ConfigError(f"torch cannot export the module {type(graph.module).__name__}: {cause}") from error
    model = onnx.compose.add_prefix(program.model_proto, _PREFIX)
    _add_ports(model.graph, graph.inputs, graph.outputs)
    _drop_annotations(model.graph)
    return model


def _computed_as(port: Port) -> type[np.generic]:
    """Torch and ONNX Runtime each have all that is needed for only a few types."""
    if port.dtype in (np.float64, np.uint8):
        return port.dtype.type
    return np.float32 if port.dtype.kind == "f" else np.int64


def _add_ports(graph: onnx.GraphProto, inputs: list[Port], outputs: list[Port]) -> None:
    """Puts a cast between each port and the traced graph's own input or output."""
    nodes = [
        helper.make_node("Cast", [port.name], [inner.name], to=inner.type.tensor_type.elem_type)
        for port, inner in zip(inputs, graph.input)
    ]
    nodes += graph.node
    for port, inner in zip(outputs, graph.output):
        nodes.append(
            helper.make_node("Cast", [inner.name], [port.name], to=helper.np_dtype_to_tensor_dtype(port.dtype))
        )
    for field, items in (("node", nodes), ("input", map(_value_info, inputs)), ("output", map(_value_info, outputs))):
        graph.ClearField(field)
        getattr(graph, field).extend(items)


def _value_info(port: Port) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(port.name, helper.np_dtype_to_tensor_dtype(port.dtype), [_BATCH, *port.shape])


def _drop_annotations(graph: onnx.GraphProto) -> None:
    """Torch notes a stack trace for each node, with the paths of the machine that exported it."""
    graph.ClearField("value_info")
    for item in (graph, *graph.node, *graph.initializer):
        item.ClearField("metadata_props")
        item.ClearField("doc_string")


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns about its own insides, and about packages that no policy needs."""
    earlier = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(earlier)
