"""Fuses norms, activations and rotary embeddings into the single operators of opset 23.

A step of decoding is thousands of tiny operators, which take as long as its matrices do. The rules
recognise a layout and prove nothing: calibration keeps a rewrite only if the outputs stay the same.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import ModelEditor, array_of, attribute, operand
from narrowgauge.formats.onnx.quantizing.patterns import (
    GELU_GATE,
    Bindings,
    Pattern,
    maker,
    match,
    number,
)

_ROOT = ("Sqrt", ("Add", ("ReduceMean:mean", ("Pow", "x", 2.0)), "epsilon"))
_CUBIC = ("Add", "x", ("Mul", ("Pow", "x", 3.0), 0.044715))
_TANH = ("Add", ("Tanh", ("Mul", _CUBIC, math.sqrt(2 / math.pi))), 1.0)
_HALF_TURN = ("Concat", ("Neg", ("Slice", "x")), ("Slice", "x"))


class Fuser:
    """Applies the fusion rules to a model."""

    def __init__(self, model: ir.Model) -> None:
        self._model, self._editor = model, ModelEditor(model)
        self._halves: dict[ir.Value, ir.Value] = {}

    def run(self) -> None:
        """Replace every match of every rule."""
        rules: list[tuple[Pattern, Callable[[ir.Node, Bindings], ir.Value | None]]] = [
            (("Mul", "scale", ("Mul", "x", ("Div", 1.0, _ROOT))), self._rms_norm),
            (("Mul", "scale", ("Mul", "x", ("Reciprocal", _ROOT))), self._rms_norm),
            (("Mul", "scale", ("Div", "x", _ROOT)), self._rms_norm),
            (("Mul", ("Mul", "x", 0.5), ("Add:tanh", *_TANH[1:])), self._gelu),
            (("Mul", ("Mul", "x", GELU_GATE), 0.5), self._gelu),
            (("Reshape", ("Gemm:gemm", ("Reshape", "x"), "weights", "bias")), self._unflattened),
            (
                (
                    "Add",
                    ("Mul", "x", ("Unsqueeze", "cos")),
                    ("Mul", _HALF_TURN, ("Unsqueeze", "sin")),
                ),
                self._rotary,
            ),
        ]
        for node in list(self._model.graph.all_nodes()):
            for pattern, rule in rules if node.op_type in ("Mul", "Add", "Reshape") else ():
                if (matched := match(node.outputs[0], pattern)) and (fused := rule(node, matched)):
                    self._editor.hand_over(node.outputs[0], fused)
                    break

    def _rms_norm(self, node: ir.Node, matched: Bindings) -> ir.Value | None:
        """Build an RMSNormalization, if the match normalizes the last axis by a constant scale."""
        epsilon, scale = number(matched["epsilon"]), array_of(matched["scale"])
        is_last_axis = number(operand(maker(matched["mean"]), 1)) == -1
        if epsilon is None or scale is None or scale.ndim != 1 or not is_last_axis:
            return None
        inputs, name = [matched["x"], matched["scale"]], f"{node.name}/fused"
        return self._editor.value(node, "RMSNormalization", inputs, name, epsilon=epsilon)

    def _gelu(self, node: ir.Node, matched: Bindings) -> ir.Value:
        form, name = "tanh" if "tanh" in matched else "none", f"{node.name}/fused"
        return self._editor.value(node, "Gelu", [matched["x"]], name, approximate=form)

    def _unflattened(self, node: ir.Node, matched: Bindings) -> ir.Value | None:
        """Turn GPT-2's flatten, Gemm and reshape into a MatMul on the tokens as they are."""
        gemm, editor = maker(matched["gemm"]), self._editor
        usual = {"alpha": 1, "beta": 1, "transA": 0, "transB": 0}
        if any(attribute(gemm, key, value) != value for key, value in usual.items()):
            return None
        product = editor.value(
            node, "MatMul", [matched["x"], matched["weights"]], f"{gemm.name}/rows"
        )
        maker(product).name = gemm.name
        return editor.value(node, "Add", [product, matched["bias"]], f"{gemm.name}/bias")

    def _rotary(self, node: ir.Node, matched: Bindings) -> ir.Value:
        """Build a RotaryEmbedding that reads the model's angles, so position scaling is kept."""
        tables = [self._half(node, matched[name], matched["x"]) for name in ("cos", "sin")]
        name = f"{node.name}/fused"
        return self._editor.value(node, "RotaryEmbedding", [matched["x"], *tables], name)

    def _half(self, node: ir.Node, table: ir.Value, x: ir.Value) -> ir.Value:
        """Take the first half of the angles, which the second repeats, for the whole batch."""
        if table not in self._halves:
            editor, name = self._editor, f"{table.name}/half"
            half = editor.add(node, "Split", [table], name, 2, axis=-1, num_outputs=2).outputs[0]
            rest = editor.constant(name, np.ones(2, np.int64))
            batch = editor.value(node, "Shape", [x], name, end=1)
            shape = editor.value(node, "Concat", [batch, rest], name, axis=0)
            self._halves[table] = editor.value(node, "Expand", [half, shape], name)
        return self._halves[table]
