"""Parses an ONNX file so that its weights are read only when they are asked for."""

import math
from collections.abc import Iterable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from narrowgauge.errors import ModelError
from narrowgauge.formats.beside import find_beside, mapped, part_of
from narrowgauge.formats.limits import DEEPEST, Tally
from narrowgauge.formats.onnx.wire import LEFT_IN_FILE, without_weights
from narrowgauge.graph.tensor import Array

SPARSE_BYTES = "narrowgauge.sparse_bytes"
"""The key, in a sparse tensor's `meta`, of the bytes that it took in the file."""


def _count_model(model: onnx.ModelProto, tally: Tally) -> None:
    """Count a model against the limits with its calls unfolded, as shape inference unfolds them."""
    functions = {
        (function.domain, function.name, function.overload): function
        for function in model.functions
    }

    def count_graph(graph: onnx.GraphProto, depth: int) -> None:
        tally.add("tensors", len(graph.input) + len(graph.initializer))
        count_nodes(graph.node, depth)

    def count_nodes(nodes: Iterable[onnx.NodeProto], depth: int) -> None:
        tally.descend(depth)
        for node in nodes:
            tally.add("operators")
            tally.add("tensors", len(node.output))
            if called := functions.get((node.domain, node.op_type, node.overload)):
                count_nodes(called.node, depth + 1)
            for attribute in node.attribute:
                for subgraph in [attribute.g] if attribute.HasField("g") else attribute.graphs:
                    count_graph(subgraph, depth + 1)

    count_graph(model.graph, 0)


def parse(path: Path) -> ir.Model:
    """Parse a model. Its large tensors are views of its files, and sparse ones read as dense."""
    data = mapped(path)
    proto = _outline(path, data.size)
    sparse = _take_sparse(proto.graph)
    model = ir.serde.deserialize_model(proto)
    find = cache(partial(find_beside, path))

    def resolve(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        """Connect a tensor to its data, wherever that lies."""
        if isinstance(tensor, ir.ExternalTensor):
            return _bind(tensor, find(str(tensor.location)), path)
        if tensor.doc_string in sparse:
            return _dense(sparse[tensor.doc_string])
        if min(tensor.shape.numpy(), default=0) < 0:
            raise ValueError(f"the tensor {tensor.name!r} has a negative size")
        return _in_place(tensor, data) if LEFT_IN_FILE in tensor.metadata_props else tensor

    for graph in _all_graphs(model):
        for value in graph.initializers.values():
            value.const_value = value.const_value and resolve(value.const_value)
        for node in graph:
            for name, attribute in list(node.attributes.items()):
                if _holds_tensor(attribute):
                    node.attributes[name] = ir.AttrTensor(name, resolve(attribute.value))
    return model


def _outline(path: Path, size: int) -> onnx.ModelProto:
    """Parse the file without its large weights, and check it against the limits."""
    with path.open("rb") as file:
        content = without_weights(file, 0, size, Tally(path))
    try:
        proto = onnx.ModelProto.FromString(content)
    except DecodeError as cause:
        if "depth" in str(cause).lower():
            Tally(path).descend(DEEPEST + 1)
        raise
    _count_model(proto, Tally(path))
    return proto


def _all_graphs(model: ir.Model) -> Iterator[ir.Graph]:
    yield from model.graphs()
    for function in model.functions.values():
        yield function.graph
        yield from function.subgraphs()


def stored_tensors(model: ir.Model) -> Iterator[ir.TensorProtocol]:
    """Yield the initializers and tensor attributes, in subgraphs and functions too."""
    for graph in _all_graphs(model):
        yield from (
            initializer.const_value
            for initializer in graph.initializers.values()
            if initializer.const_value
        )
        attributes = (attribute for node in graph for attribute in node.attributes.values())
        yield from (attribute.value for attribute in attributes if _holds_tensor(attribute))


def external_files(model: ir.Model) -> set[str]:
    """Return the paths of the weights files that the model still reads from."""
    return {
        tensor_protocol.path
        for tensor_protocol in stored_tensors(model)
        if isinstance(tensor_protocol, ir.ExternalTensor)
    }


def map_external_weights(model: ir.Model) -> None:
    """Map external weights into memory. Saving would close a file that later candidates read."""
    files = cache(mapped)

    def array_in(tensor: ir.ExternalTensor) -> Array:
        if tensor.dtype.bitwidth < 8:
            return tensor.numpy()
        raw = part_of(files(Path(tensor.path)), tensor.offset or 0, tensor.nbytes)
        return raw.view(tensor.dtype.numpy()).reshape(tensor.shape.numpy())

    for graph in model.graphs():
        for value in graph.initializers.values():
            if isinstance(tensor := value.const_value, ir.ExternalTensor):
                value.const_value = ir.Tensor(array_in(tensor), tensor.dtype, name=tensor.name)


def _holds_tensor(attribute: ir.Attr) -> bool:
    return attribute.type is ir.AttributeType.TENSOR and not attribute.is_ref()


def _in_place(tensor: ir.TensorProtocol, data: Array) -> ir.TensorProtocol:
    """Make a tensor whose values are a view of the model's file."""
    properties = dict(tensor.metadata_props)
    raw = part_of(data, *map(int, properties.pop(LEFT_IN_FILE).split()))
    if raw.size != tensor.nbytes:
        raise ValueError(f"the tensor {tensor.name!r} does not fill its shape")
    notes: Any = {
        "name": tensor.name,
        "doc_string": tensor.doc_string,
        "metadata_props": properties,
    }
    shape = tensor.shape.numpy()
    if tensor.dtype.bitwidth < 8:
        return ir.PackedTensor(raw, tensor.dtype, shape=shape, **notes)
    return ir.Tensor(raw.view(tensor.dtype.numpy()).reshape(shape), tensor.dtype, **notes)


def _bind(tensor: ir.ExternalTensor, file: Path, model: Path) -> ir.ExternalTensor:
    """Point an external tensor at its real file, and check that the file holds all of it."""
    status, offset = file.stat(), tensor.offset or 0
    if min(offset, *tensor.shape.numpy(), 0) < 0 or (tensor.length or math.inf) < tensor.nbytes:
        raise ValueError(f"the size of the tensor {tensor.name!r} is wrong")
    if offset + (tensor.length or tensor.nbytes) > status.st_size:
        raise ModelError(
            f"{model.parent / tensor.location} is truncated: it ends before the tensor "
            f"{tensor.name!r} does. Export or download it again."
        )
    if status.st_nlink == 1 and file.is_relative_to(model.parent.resolve()):
        tensor.base_dir = model.parent.absolute()
        return tensor
    # onnx_ir refuses the links that caches use, unless it is given no base folder.
    return ir.ExternalTensor(
        file, tensor.offset, tensor.length, tensor.dtype, shape=tensor.shape, name=tensor.name
    )


def _take_sparse(graph: onnx.GraphProto) -> dict[str | None, onnx.SparseTensorProto]:
    """Swap sparse tensors, which onnx_ir drops, for stand-ins keyed by their doc string."""
    sparse_tensors: dict[str | None, onnx.SparseTensorProto] = {}

    def stand_in(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        key = f"{SPARSE_BYTES}.{len(sparse_tensors)}"
        sparse_tensors[key] = sparse
        values = sparse.values
        return onnx.TensorProto(
            name=values.name, data_type=values.data_type, dims=sparse.dims, doc_string=key
        )

    pending = [graph]
    while pending:
        graph = pending.pop()
        graph.initializer.extend(
            [stand_in(sparse_tensor_proto) for sparse_tensor_proto in graph.sparse_initializer]
        )
        for attribute in (held for node in graph.node for held in node.attribute):
            if attribute.type == attribute.GRAPH:
                pending.append(attribute.g)
            elif attribute.name == "sparse_value":
                attribute.t.CopyFrom(stand_in(attribute.sparse_tensor))
                attribute.name, attribute.type = "value", attribute.TENSOR
    return sparse_tensors


def _dense(sparse: onnx.SparseTensorProto) -> ir.LazyTensor:
    """Make a tensor that expands a sparse one when it is first read."""
    values, indices = ir.TensorProtoTensor(sparse.values), ir.TensorProtoTensor(sparse.indices)
    shape = tuple(sparse.dims)

    def expand() -> ir.Tensor[Array]:
        dense, positions = np.zeros(shape, values.dtype.numpy()), indices.numpy()
        if positions.ndim == 2:
            dense[tuple(positions.T)] = values.numpy()
        else:
            dense.reshape(-1)[positions] = values.numpy()
        return ir.Tensor(dense)

    tensor = ir.LazyTensor(expand, values.dtype, ir.Shape(shape), name=values.name)
    tensor.meta[SPARSE_BYTES] = values.nbytes + indices.nbytes
    return tensor
