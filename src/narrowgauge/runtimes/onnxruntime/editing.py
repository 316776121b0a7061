"""Edits a model before it is loaded: node names, input shapes, devices and noise.

This needs the `onnx` package, so it never runs on a remote device.
"""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import external_data_helper

from narrowgauge.graph.naming import unique_names
from narrowgauge.runtimes.onnxruntime.noise import fix_noise


def read_outline(model: Path) -> onnx.GraphProto:
    """Read the graph without its weights, and name its nodes as `inspect` shows them."""
    proto = _read(model)
    _rename(proto)
    for tensor in proto.graph.initializer:
        tensor.ClearField("raw_data")
    # Protobuf frees the weights' memory only when the graph is copied to a new message.
    return onnx.GraphProto.FromString(proto.graph.SerializeToString())


def lacks_names(model: Path) -> bool:
    """Say whether some node has no name, or shares its name with another."""
    return _rename(_read(model))


def weight_files(model: Path) -> list[str]:
    """Name the files beside the model that hold its weights, as the model names them."""
    tensors = external_data_helper._get_all_tensors(_read(model))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return sorted({entry.value for entry in entries if entry.key == "location"})


def edited(
    model: Path,
    shapes: Mapping[str, tuple[int, ...]],
    devices: Mapping[str, str] | None,
    same_noise: bool,
) -> bytes:
    """Serialize the model with unique node names, these input shapes and these devices.

    `devices` maps a node's name to its device. The key "" gives the device of all other nodes.
    """
    proto = _read(model)
    _rename(proto)
    if shapes:
        _fix_shapes(proto.graph, shapes)
    if same_noise:
        fix_noise(
            proto.graph, next(e.version for e in proto.opset_import if e.domain in ("", "ai.onnx"))
        )
    if devices:
        for node in proto.graph.node:
            del node.metadata_props[:]
            if devices.get(node.name, devices[""]) == "cpu":
                node.metadata_props.add(key="layer_ann", value="host")
    return proto.SerializeToString()


def _read(model: Path) -> onnx.ModelProto:
    return onnx.load(model, format="protobuf", load_external_data=False)


def _rename(proto: onnx.ModelProto) -> bool:
    """Give every node a unique name, and say whether any name changed."""
    nodes = proto.graph.node
    own = [node.name for node in nodes]
    names = list(unique_names(own, [node.op_type for node in nodes]))
    for node, name in zip(nodes, names, strict=True):
        node.name = name
    return names != own


def _fix_shapes(graph: onnx.GraphProto, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Set the inputs' shapes, and clear the inner and output shapes that no longer hold."""
    for value in graph.input:
        if value.name in shapes:
            del value.type.tensor_type.shape.dim[:]
            for size in shapes[value.name]:
                value.type.tensor_type.shape.dim.add(dim_value=size)
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
