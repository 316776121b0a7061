"""Adds to a Network what a GPU or Qualcomm's HTP can run beyond the CPU's kernels."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import onnx
import onnx_ir as ir

from narrowgauge.formats.onnx.constants import subgraphs_of
from narrowgauge.formats.onnx.quantizing.editor import ModelEditor, array_of, is_standard, name_of
from narrowgauge.formats.onnx.quantizing.network import SHAPE_READERS
from narrowgauge.formats.onnx.quantizing.patterns import GELU_GATE, match
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.float16 import LARGEST_FLOAT16
from narrowgauge.quantize.network import QUANTIZED, Layer, Network, Role

HTP_OPERATORS = "htp-operators"
"""The rewrite that writes each layer as a plain QDQ group, in 8 or 16 bits, as QNN takes it."""

_FURTHER_ON_HTP = ("Clip", "Gelu", "ReduceMean", "Relu", "Resize", "Tanh")
_GELUS = (
    ("Mul", ("Mul", "x", GELU_GATE), 0.5),
    ("Mul", ("Mul", "x", 0.5), GELU_GATE),
    ("Mul", "x", ("Mul", GELU_GATE, 0.5)),
)
_FIXED_16_BIT_STEPS = {"Sigmoid": 2.0**-16, "Tanh": 2.0**-15}
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
"""A GPU may take less for zero, which would undo an epsilon."""
_IN_FLOAT32 = (
    # A GPU sums these in float16, which can overflow where no input and no result does.
    *("AveragePool", "GlobalAveragePool", "GlobalLpPool", "LpPool", "LRN"),
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMean"),
    *("ReduceProd", "ReduceSum", "ReduceSumSquare"),
    *("CumSum", "Range"),  # float16 counts no further than 2,048
    *("RandomNormalLike", "RandomUniformLike"),  # their noise must be the float model's
    *("ConstantOfShape", "DequantizeLinear", "CastLike"),
)


def fuse_gelu(model: ir.Model) -> None:
    """Make each GELU one operator, since the HTP has no Erf. The model must be of opset 20."""
    editor = ModelEditor(model)
    for node in [node for node in model.graph if is_standard(node, "Mul")]:
        if found := next(filter(None, (match(node.outputs[0], form) for form in _GELUS)), None):
            editor.hand_over(
                node.outputs[0], editor.value(node, "Gelu", [found["x"]], f"{node.name}/gelu")
            )


def for_htp(network: Network, model: ir.Model) -> Network:
    """Give 16 bits to every layer that has 8, and both to the further operators of the HTP."""
    in_float32 = {
        name_of(node)
        for node in model.graph
        if is_standard(node, *_FURTHER_ON_HTP) and node.outputs[0].dtype is ir.DataType.FLOAT
    }

    def described(layer: Layer) -> Layer:
        if layer.role is Role.OPAQUE and layer.name in in_float32 and len(layer.inputs) == 1:
            layer = replace(layer, role=Role.ARITHMETIC, obstacle="")
        if layer.role is Role.OPAQUE or Precision.INT8 not in layer.precisions:
            return layer
        precisions = layer.precisions | {Precision.INT16_ACTIVATIONS}
        fixed = _FIXED_16_BIT_STEPS.get(layer.type)
        return replace(layer, precisions=precisions, fixed_int16_output=fixed)

    return replace(network, layers=tuple(map(described, network.layers)))


def with_float16(network: Network, model: ir.Model) -> Network:
    """Give float16 to the main graph's layers that compute on the data, and have that form."""
    data, able = set(model.graph.inputs), set()
    for node in model.graph:
        if not is_standard(node, *SHAPE_READERS) and (
            subgraphs_of(node) or not data.isdisjoint(node.inputs)
        ):
            data.update(node.outputs)
            if _has_float16_form(node, model.opset_imports[""]):
                able.add(name_of(node))
    layers = (
        replace(layer, precisions=layer.precisions | {Precision.FLOAT16})
        if able.issuperset((layer.name, *layer.folded)) and layer.obstacle != QUANTIZED
        else layer
        for layer in network.layers
    )
    return replace(network, layers=tuple(layers))


def _has_float16_form(node: ir.Node, opset: int) -> bool:
    if node.domain or subgraphs_of(node) or node.op_type in _IN_FLOAT32:
        return False
    is_read_by_subgraph = any(
        use.node.graph is not node.graph for value in node.outputs for use in value.uses()
    )
    if is_read_by_subgraph or any(value.dtype is not ir.DataType.FLOAT for value in node.outputs):
        return False
    schema = onnx.defs.get_schema(node.op_type, opset)
    # A Clip's limits may be anything, since they are clipped to float16's own.
    operands = node.inputs[:1] if node.op_type == "Clip" else node.inputs
    return "tensor(float16)" in schema.outputs[0].types and _fit_float16(map(array_of, operands))


def _fit_float16(constants: Iterable[np.ndarray | None]) -> bool:
    for values in constants:
        if values is not None and values.dtype == np.float32 and values.size:
            peak = max(values.max(), -values.min())
            if LARGEST_FLOAT16 < peak < np.inf or 0 < peak < _SMALLEST_NORMAL:
                return False
    return True
