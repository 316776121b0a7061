"""Writes weights for ONNX Runtime's MatMulNBits, which has a scale for each group of inputs."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import ModelEditor
from narrowgauge.formats.onnx.quantizing.operands import CONTRIB
from narrowgauge.formats.onnx.quantizing.weights import Constants
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.integers import integer_weights
from narrowgauge.quantize.network import Layer
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.weights import block_size


def packed(integers: Array, bits: int, groups: int) -> Array:
    """Pack weights as unsigned (outputs, groups, bytes), with the first 4-bit weight lowest."""
    codes: Array = integers.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if bits == 4:
        codes = codes[:, 0::2] | codes[:, 1::2] << 4
    return codes.reshape(len(codes), groups, -1)


def as_matmul_n_bits(
    editor: ModelEditor, constants: Constants, layer: Layer, node: ir.Node, plan: Plan
) -> None:
    """Turn a MatMul into a MatMulNBits, which computes in its input's float type."""
    chosen, integers = plan.layers[layer.name], integer_weights(layer, plan)[:, 0]
    (outputs, inputs), scales = integers.shape, chosen.weight_scales
    bits, block = 4 if chosen.precision is Precision.INT4_WEIGHTS else 8, block_size(inputs)
    assert block is not None
    assert scales is not None
    scales = np.broadcast_to(scales, (outputs, inputs // block))
    node.replace_input_with(
        1, constants.of(node, "weights", packed(integers, bits, inputs // block))
    )
    editor.set_input(node, 2, constants.of(node, "scales", scales))
    node.domain, node.op_type = CONTRIB, "MatMulNBits"
    for name, number in {"K": inputs, "N": outputs, "bits": bits, "block_size": block}.items():
        node.attributes.add(ir.AttrInt64(name, number))
    editor.graph.opset_imports.setdefault(CONTRIB, 1)
