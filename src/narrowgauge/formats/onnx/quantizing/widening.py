"""Widens a float16 model to float32 for quantization, and narrows it again afterwards."""

from collections.abc import Collection, Iterable

import numpy as np
import onnx
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    array_of,
    attribute,
    is_standard,
    name_of,
    operand,
)
from narrowgauge.formats.onnx.quantizing.operands import WITH_WEIGHTS
from narrowgauge.formats.onnx.read import infer_shapes
from narrowgauge.graph.tensor import Array

KEEP_FLOAT16 = "keep-float16"
"""The rewrite that narrows the model again, since TensorRT computes in the file's types."""

_BIASED, _DEQUANTIZE = ("Conv", "ConvTranspose", "Gemm"), "DequantizeLinear"
_HALF, _SINGLE = ir.DataType.FLOAT16, ir.DataType.FLOAT


def widen_float16(model: ir.Model) -> bool:
    """Widen a model whose heavy layers are in float16. Its inputs and outputs keep their types."""
    return _widened_for(
        model, (node for node in model.graph if is_standard(node, "Conv", "Gemm", "MatMul"))
    )


def widen_other_float16(model: ir.Model) -> bool:
    """Widen a float16 model whose heavy layers are of other types, or all lie in subgraphs."""
    return _widened_for(
        model, (node for node in model.graph.all_nodes() if node.op_type in WITH_WEIGHTS)
    )


def _widened_for(model: ir.Model, heavy: Iterable[ir.Node]) -> bool:
    """Widen the model if any of these nodes computes in float16, and say whether it did."""
    if is_narrow := any(node.outputs[0].dtype is _HALF for node in heavy):
        widen_all(model)
    return is_narrow


def widen_all(model: ir.Model) -> None:
    """Make all float16 arithmetic float32. The inputs and outputs keep their types."""
    main = model.graph
    inputs = [value for value in main.inputs if value.dtype is _HALF]
    outputs = [value for value in main.outputs if value.dtype is _HALF and value.producer()]
    for graph in model.graphs():
        _widen_graph(graph)
    editor = ModelEditor(model)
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


def _widen_graph(graph: ir.Graph) -> None:
    """Change one graph's float16 values, constants and attributes to float32."""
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
        for name, stored in list(node.attributes.items()):
            if stored.type is ir.AttributeType.TENSOR and stored.value.dtype is _HALF:
                node.attributes.add(ir.AttrTensor(name, _widened(stored.value)))


def _widened(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)


def nodes_in_float32(model: ir.Model) -> frozenset[str]:
    """Name the nodes that a float16 model keeps in float32, for fear of overflow."""

    def is_single(node: ir.Node) -> bool:
        floats = (value.dtype for value in (*node.outputs, *node.inputs) if value is not None)
        return (
            next((data_type for data_type in floats if data_type in (_HALF, _SINGLE)), None)
            is _SINGLE
        )

    return frozenset(name_of(node) for node in model.graph if is_single(node))


def narrow_float16(model: ir.Model, in_float32: Collection[str]) -> None:
    """Put the main graph back into float16, with the conversions and constants that it gained."""
    editor, made = ModelEditor(model), dict[tuple[ir.Value, ir.DataType], ir.Value]()
    _set_biases_apart(editor)
    infer_shapes(model)
    declared = [output.dtype for output in model.graph.outputs]

    def as_type(value: ir.Value, dtype: ir.DataType, before: ir.Node | None) -> ir.Value:
        """Return the value in this type, and cast it if that has not been done yet."""
        if value.dtype is not dtype and (value, dtype) not in made:
            name = f"{name_of(value)}/{dtype.name.lower()}"
            if value.const_value is None:
                made[value, dtype] = editor.value(before, "Cast", [value], name, to=dtype)
                made[value, dtype].type = ir.TensorType(dtype)
            else:
                made[value, dtype] = editor.constant(name, _as(value.const_value.numpy(), dtype))
        return made.get((value, dtype), value)

    for node in list(model.graph):
        wanted = _type_for(node, in_float32)
        for slot, value in enumerate(node.inputs):
            if value is not None and value.dtype in (_HALF, _SINGLE) and node.op_type != "Cast":
                dtype = wanted if _takes_float16(model, node, slot) else _SINGLE
                node.replace_input_with(slot, as_type(value, dtype, node))
        if wanted is _HALF:
            _narrow_results(node)
    for value, dtype_ in zip(list(model.graph.outputs), declared, strict=True):
        if dtype_ is not None and value.dtype is not dtype_:
            cast = editor.add(None, "Cast", [value], f"{name_of(value)}/port", to=dtype_)
            inside = [reader for reader, _ in value.uses()]
            editor.hand_over(value, cast.outputs[0], spare=inside)
            cast.outputs[0].type = ir.TensorType(dtype_)


def _set_biases_apart(editor: ModelEditor) -> None:
    """Move biases into Adds. ONNX Runtime would quantize them in float16, which overflows."""
    for node in [candidate for candidate in editor.graph if is_standard(candidate, *_BIASED)]:
        maker = weights.producer() if (weights := operand(node, 1)) else None
        integers = array_of(maker.inputs[0]) if maker and maker.op_type == _DEQUANTIZE else None
        if integers is None or (bias := array_of(operand(node, 2))) is None:
            continue
        if node.op_type != "Gemm":
            bias = bias.reshape(-1, *[1] * (integers.ndim - 2))
        node.resize_inputs(2)
        addend = editor.constant(f"{node.name}/bias", bias * attribute(node, "beta", 1))
        add = editor.add(None, "Add", [node.outputs[0], addend], f"{node.name}/biased")
        node.append(add)
        editor.hand_over(node.outputs[0], add.outputs[0], spare=[add])


def _type_for(node: ir.Node, in_float32: Collection[str]) -> ir.DataType:
    """Choose a node's float type. One that was added takes that of the layer that it serves."""
    if is_standard(node, _DEQUANTIZE) and (readers := node.outputs[0].consumers()):
        return _type_for(readers[0], in_float32)
    if is_standard(node, "QuantizeLinear") and node.inputs[0] is not None:
        return node.inputs[0].dtype or _HALF
    names = (name_of(node), name_of(node).rpartition("/")[0])
    return _SINGLE if any(name in in_float32 for name in names) else _HALF


def _as(values: Array, dtype: ir.DataType) -> Array:
    """Cast constants so that no scale becomes 0, and no finite value becomes infinite."""
    limits = np.finfo(dtype.numpy())
    sizes = np.clip(np.abs(values), limits.smallest_subnormal, limits.max)
    return np.where(np.isfinite(values), np.sign(values) * sizes, values).astype(dtype.numpy())


def _takes_float16(model: ir.Model, node: ir.Node, slot: int) -> bool:
    """Say whether a node accepts float16 at this input. Resize's scales, for one, do not."""
    if node.domain:
        return True
    formal = onnx.defs.get_schema(node.op_type, model.opset_imports[""]).inputs
    return "tensor(float16)" in formal[min(slot, len(formal) - 1)].types


def _narrow_results(node: ir.Node) -> None:
    """Change a node's float32 outputs and attributes to float16."""
    for value in node.outputs:
        if value.dtype is _SINGLE:
            value.type = ir.TensorType(_HALF)
    for name, stored in list(node.attributes.items()):
        if name in ("to", "dtype") and not node.domain and stored.value == _SINGLE:
            node.attributes.add(ir.AttrInt64(name, _HALF))
        elif stored.type is ir.AttributeType.TENSOR and stored.value.dtype is _SINGLE:
            node.attributes.add(ir.AttrTensor(name, ir.Tensor(_as(stored.value.numpy(), _HALF))))
