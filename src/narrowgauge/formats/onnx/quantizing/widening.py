"""Turning a model that computes in float16 into one that computes in float32."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import Editor, attribute, is_standard, name_of
from narrowgauge.formats.onnx.quantizing.operands import WITH_WEIGHTS

_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_float16(model: ir.Model) -> bool:
    """The model's inputs and outputs keep their types."""
    return _widened_for(model, (e for e in model.graph if is_standard(e, "Conv", "Gemm", "MatMul")))


def widen_other_float16(model: ir.Model) -> bool:
    """The same, where the heavy layers are of other types, or all lie in bodies."""
    return _widened_for(model, (e for e in model.graph.all_nodes() if e.op_type in WITH_WEIGHTS))


def _widened_for(model: ir.Model, heavy: Iterable[ir.Node]) -> bool:
    main = model.graph
    if not any(node.outputs[0].dtype is _HALF for node in heavy):
        return False
    inputs = [value for value in main.inputs if value.dtype is _HALF]
    outputs = [value for value in main.outputs if value.dtype is _HALF and value.producer()]
    for graph in model.graphs():
        _widen_graph(graph)
    editor = Editor(model)
    for value in inputs:
        readers = list(value.uses())
        value.type = ir.TensorType(_HALF)
        wide = editor.value(main[0], "Cast", [value], f"{name_of(value)}/wide", to=_SINGLE)
        for node, slot in readers:
            node.replace_input_with(slot, wide)
    for value in outputs:
        readers_inside = [node for node, _ in value.uses()]
        cast = editor.add(None, "Cast", [value], f"{name_of(value)}/narrow", to=_HALF)
        editor.hand_over(value, cast.outputs[0], spare=[cast, *readers_inside])
        cast.outputs[0].type = ir.TensorType(_HALF)
    return True


def _widen_graph(graph: ir.Graph) -> None:
    made = [value for node in graph for value in node.outputs]
    for value in (*graph.inputs, *graph.initializers.values(), *made):
        if value.const_value is not None and value.const_value.dtype is _HALF:
            value.const_value = _widened(value.const_value)
        if value.dtype is _HALF:
            value.type = ir.TensorType(_SINGLE)
    for node in graph:
        for name in ("to", "dtype"):
            if not node.domain and attribute(node, name) == _HALF:
                node.attributes.add(ir.AttrInt64(name, _SINGLE))
        for name, found in list(node.attributes.items()):
            if found.type is ir.AttributeType.TENSOR and found.value.dtype is _HALF:
                node.attributes.add(ir.AttrTensor(name, _widened(found.value)))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
