"""Finds the weights of a MatMul, Gemm or Gather, and the float type that it computes in."""

from typing import NamedTuple

import onnx_ir as ir

from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.formats.onnx.quantizing.editor import attribute, is_standard, operand

# ONNX Runtime cannot multiply in bfloat16 on a CPU, but it can widen weights that are stored so.
_COMPUTE_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_STORED_TYPES = (*_COMPUTE_TYPES, ir.DataType.BFLOAT16)
_PLAIN_GEMM = {"alpha": 1, "beta": 1, "transA": 0}


class WeightOperand(NamedTuple):
    """An operator's constant float matrix, and how the operator receives it."""

    tensor: ir.TensorProtocol
    is_transposed: bool
    """Whether a Transpose lies between the tensor and the operator, as with tied weights."""
    compute_type: ir.DataType
    """The type in which the operator receives them, and so that of its result."""


def weights_of(node: ir.Node) -> WeightOperand | None:
    """Give an operator's constant float matrix, or None if it has none that can be encoded."""
    if is_standard(node, "Gather") and attribute(node, "axis", 0) == 0:
        return _traced(operand(node, 0))
    if not is_standard(node, "MatMul", "Gemm"):
        return None
    is_plain = all(attribute(node, key, usual) == usual for key, usual in _PLAIN_GEMM.items())
    has_computed_bias = operand(node, 2) is not None and constant_of(operand(node, 2)) is None
    return _traced(operand(node, 1)) if is_plain and not has_computed_bias else None


def compute_type(node: ir.Node) -> ir.DataType:
    """Give the type of the result of an operator for which `weights_of` finds weights."""
    weights = weights_of(node)
    assert weights is not None
    return weights.compute_type


def _traced(value: ir.Value | None) -> WeightOperand | None:
    """Follow an operand back to its constant, through Transposes and Casts between floats."""
    is_transposed, types = False, []
    while value is not None and (node := value.producer()) is not None:
        if is_standard(node, "Transpose"):
            is_transposed ^= list(attribute(node, "perm", [1, 0])) == [1, 0]
        elif is_standard(node, "Cast"):
            types.append(ir.DataType(attribute(node, "to")))
        else:
            break
        value = node.inputs[0]
    if (tensor := constant_of(value)) is None or len(tensor.shape) != 2:
        return None
    types.append(tensor.dtype)
    if types[0] not in _COMPUTE_TYPES or not set(types) <= set(_STORED_TYPES):
        return None
    return WeightOperand(tensor, is_transposed, types[0])
