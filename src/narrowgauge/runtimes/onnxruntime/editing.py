"""The changes to a model that loading it may call for. They need the `onnx` package."""

from collections.abc import Mapping
from pathlib import Path

import onnx

from narrowgauge.graph.naming import unique_names


def read_outline(model: Path) -> onnx.GraphProto:
    """Its graph without the weights, and with its nodes named as `inspect` shows them."""
    proto = _read(model)
    _rename(proto)
    for tensor in proto.graph.initializer:
        tensor.ClearField("raw_data")
    # Only a new message lets go of the memory.
    return onnx.GraphProto.FromString(proto.graph.SerializeToString())


def lacks_names(model: Path) -> bool:
    """Whether some node has no name of its own."""
    return _rename(_read(model))


def edited(
    model: Path, shapes: Mapping[str, tuple[int, ...]], devices: Mapping[str, str] | None
) -> bytes:
    """With named nodes and these shapes. `devices` are by node, and under "" for the rest."""
    proto = _read(model)
    _rename(proto)
    if shapes:
        _fix_shapes(proto.graph, shapes)
    if devices:
        for node in proto.graph.node:
            del node.metadata_props[:]
            if devices.get(node.name, devices[""]) == "cpu":
                node.metadata_props.add(key="layer_ann", value="host")
    return proto.SerializeToString()


def _read(model: Path) -> onnx.ModelProto:
    return onnx.load(model, format="protobuf", load_external_data=False)


def _rename(proto: onnx.ModelProto) -> bool:
    nodes = proto.graph.node
    own = [node.name for node in nodes]
    names = list(unique_names(own, [node.op_type for node in nodes]))
    for node, name in zip(nodes, names, strict=True):
        node.name = name
    return names != own


def _fix_shapes(graph: onnx.GraphProto, shapes: Mapping[str, tuple[int, ...]]) -> None:
    for value in graph.input:
        if value.name in shapes:
            del value.type.tensor_type.shape.dim[:]
            for size in shapes[value.name]:
                value.type.tensor_type.shape.dim.add(dim_value=size)
    del graph.value_info[:]
    for value in graph.output:
        if value.type.HasField("tensor_type"):
            value.type.tensor_type.ClearField("shape")
