"""Lists the constant matrices of an ONNX file as they are stored, quantized or not.

It goes by the graph alone and never by a Plan, so it tells what a written file really holds.
"""

from collections.abc import Callable, Iterator

import onnx_ir as ir

from narrowgauge.formats.generative import StoredMatrix, is_weight_matrix
from narrowgauge.formats.onnx.constants import constant_of
from narrowgauge.formats.onnx.quantizing.editor import attribute, is_standard, operand
from narrowgauge.formats.onnx.quantizing.patterns import maker, match
from narrowgauge.platforms.encodings import INT8_DYNAMIC, INT8_PER_TOKEN

# The inputs at which each operator may multiply by weights, in ONNX's domain or ONNX Runtime's.
_WEIGHT_INPUTS = {
    **dict.fromkeys(("MatMul", "Gemm", "FusedMatMul", "MatMulInteger"), (0, 1)),
    **dict.fromkeys(("DynamicQuantizeMatMul", "MatMulIntegerToFloat"), (1,)),
    **dict.fromkeys(("MatMulNBits", "MatMulBnb4", "Attention", "QAttention"), (1,)),
    **dict.fromkeys(("QLinearMatMul", "QGemm"), (0, 3)),
    **dict.fromkeys(("LSTM", "GRU", "RNN"), (1, 2)),
    "Einsum": (0, 1, 2),
    "MoE": (2, 4, 6),
    "QMoE": (2, 5, 8),
}
_LOOKUPS = ("Gather", "GatherND", "GatherBlockQuantized")
# Weights are still weights after these, which take them as their first input.
_REARRANGING = (
    *("Identity", "Cast", "CastLike", "QuantizeLinear", "DequantizeLinear", "Transpose"),
    *("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Slice", "Split"),
)
_SCALING = ("Mul", "Div", "Add", "Sub")

# These are the layouts of `writer.py`.
_SCALED_PER_TOKEN = ("Div", "x", ("Add", ("ReduceMax", ("Abs", "x"))))
_PACKED_EMBEDDING = (
    "Mul",
    ("Gather:decoding", "codebook", ("Cast", ("Gather:lookup",))),
    ("Unsqueeze", ("Gather:scaling",)),
)


def stored_matrices(
    model: ir.Model, digest_of: Callable[[ir.TensorProtocol], str]
) -> Iterator[StoredMatrix]:
    """Yield a matrix for each place where the model multiplies by one or looks one up."""
    origins = _Origins(model)
    packed_bits, unpacking = _packed_embeddings(model)
    uses = [
        (node, tensor)
        for node in model.graph.all_nodes()
        if node not in unpacking
        for slot in ((0,) if node.op_type in _LOOKUPS else _WEIGHT_INPUTS.get(node.op_type, ()))
        for tensor in origins.of(operand(node, slot))
        if is_weight_matrix(tensor.dtype.numpy().name, tensor.shape.numpy())
    ]
    multiplied = {id(tensor) for node, tensor in uses if node.op_type not in _LOOKUPS}
    for node, tensor in uses:
        is_lookup, shape = node.op_type in _LOOKUPS, tuple(tensor.shape.numpy())
        if bits := packed_bits.get(node):
            storage, shape = f"int{bits}-blocks", (shape[0], tensor.size // shape[0] * 8 // bits)
        elif is_lookup and len(shape) > 2 and id(tensor) in multiplied:
            continue  # it only picks an expert from a stack, which is listed with its MatMul
        else:
            storage, shape = _storage_and_shape(node, tensor)
        yield StoredMatrix(
            name=node.name or node.op_type,
            digest=digest_of(tensor),
            shape=shape,
            storage=storage,
            is_embedding=is_lookup,
            is_in_subgraph=node.graph is not model.graph,
        )


class _Origins:
    """Traces values back to the constants that they are a rearranged or dequantized form of."""

    def __init__(self, model: ir.Model) -> None:
        self._derived: dict[ir.Value, list[ir.TensorProtocol]] = {}
        for node in model.graph.all_nodes():
            if is_standard(node, "Scan"):  # its subgraph gets a slice of each of its last inputs
                count, subgraph = attribute(node, "num_scan_inputs"), attribute(node, "body")
                for outer, inner in zip(
                    node.inputs[-count:], subgraph.inputs[-count:], strict=True
                ):
                    self._derived[inner] = self.of(outer)
            elif tensors := self._passed_on_by(node):
                self._derived.update(dict.fromkeys(node.outputs, tensors))

    def of(self, value: ir.Value | None) -> list[ir.TensorProtocol]:
        """Give the constants behind a value, or none if it depends on the model's inputs."""
        if (tensor := constant_of(value)) is not None:
            return [tensor]
        return [] if value is None else self._derived.get(value, [])

    def _passed_on_by(self, node: ir.Node) -> list[ir.TensorProtocol]:
        """Return the constants that a node passes on, merely rearranged, sliced or scaled."""
        if node.op_type in _REARRANGING:
            return self.of(node.inputs[0])
        if node.op_type in _LOOKUPS:  # a part of a stack is a matrix, but a row of a table is not
            return [tensor for tensor in self.of(node.inputs[0]) if len(tensor.shape) > 2]
        if node.op_type not in (*_SCALING, "Concat") or not all(map(self.of, node.inputs)):
            return []
        tensors = [tensor for value in node.inputs for tensor in self.of(value)]
        if node.op_type == "Concat":
            return tensors
        return [max(tensors, key=lambda tensor: tensor.size)]  # the other is a scale or an offset


def _packed_embeddings(model: ir.Model) -> tuple[dict[ir.Node, int], set[ir.Node]]:
    """Give the bits of each Gather that reads packed blocks, and the Gathers that unpack them."""
    bits, unpacking = {}, set()
    for node in model.graph.all_nodes():
        parts = match(node.outputs[0], _PACKED_EMBEDDING) if is_standard(node, "Mul") else None
        if parts and (codebook := constant_of(parts["codebook"])) is not None:
            weights_per_byte = codebook.shape.numpy()[-1]
            bits[maker(parts["lookup"])] = 8 // weights_per_byte
            unpacking |= {maker(parts["decoding"]), maker(parts["scaling"])}
    return bits, unpacking


def _storage_and_shape(node: ir.Node, tensor: ir.TensorProtocol) -> tuple[str, tuple[int, ...]]:
    """Name how an operator's weights are stored, and give their shape once they are unpacked."""
    element_type, shape = tensor.dtype.numpy().name, tuple(tensor.shape.numpy())
    if node.op_type in ("MatMulNBits", "MatMulBnb4"):
        kind = f"int{attribute(node, 'bits', 4)}" if node.op_type == "MatMulNBits" else "bnb4"
        return f"{kind}-blocks", (attribute(node, "N"), attribute(node, "K"))
    if node.op_type in ("GatherBlockQuantized", "QMoE") and element_type == "uint8":
        bits = attribute(node, "expert_weight_bits" if node.op_type == "QMoE" else "bits", 4)
        return f"uint{bits}", (*shape[:-1], shape[-1] * 8 // bits)
    if node.op_type == "DynamicQuantizeMatMul":
        float_input = node.inputs[0]
    elif node.op_type == "MatMulInteger" and (
        parts := match(node.inputs[0], ("DynamicQuantizeLinear", "x"))
    ):
        float_input = parts["x"]
    else:
        return element_type, shape
    return (INT8_PER_TOKEN if match(float_input, _SCALED_PER_TOKEN) else INT8_DYNAMIC).name, shape
