"""Adds the QDQ nodes (QuantizeLinear and DequantizeLinear) around a Plan's activations."""

import numpy as np
import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import ModelEditor, array_of, is_standard, name_of
from narrowgauge.formats.onnx.quantizing.network import SHAPE_READERS
from narrowgauge.formats.onnx.quantizing.norms import scale_operands, scaling_slots
from narrowgauge.quantize.integers import integer_constant
from narrowgauge.quantize.plan import Plan

_Use = tuple[str, ir.Graph | None]
"""A tensor in one graph. A subgraph needs its own QDQ nodes, or no kernel would fuse them."""


class Conversions:
    """Makes each form of a tensor once, ahead of the first node that asks for it."""

    def __init__(self, editor: ModelEditor, plan: Plan, in_int16: bool = False) -> None:
        self._editor = editor
        self._plan, self._in_int16 = plan, in_int16
        self._scales = plan.int16_scales if in_int16 else plan.scales
        self._parameters: dict[str, list[ir.Value]] = {}
        self._made: dict[str, ir.Value] = {}
        """The integers that a tensor's own layer gives."""
        self._gained: dict[_Use, ir.Value] = {}
        self._stored: dict[_Use, ir.Value] = {}
        self._restored: dict[_Use, ir.Value] = {}
        self._dynamic: dict[_Use, ir.Node] = {}

    def parameters(self, tensor: str) -> list[ir.Value]:
        """Return the constants for a tensor's scale and zero point."""
        if tensor not in self._parameters:
            chosen = self._scales[tensor]
            dtype = self._plan.int16_type if self._in_int16 else self._plan.activation_type
            zero_point = np.array(chosen.zero_point, dtype)
            self._parameters[tensor] = [
                self._editor.constant(f"{tensor}/scale", np.array(chosen.scale, np.float32)),
                self._editor.constant(f"{tensor}/zero_point", zero_point),
            ]
        return self._parameters[tensor]

    def stored(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the tensor as integers, and quantize it if that has not been done yet."""
        name, use = name_of(value), (name_of(value), reader.graph)
        if integers := self._made.get(name) or self._stored.get(use):
            return integers
        if value.const_value is not None:
            values, scale = value.const_value.numpy(), self._scales[name]
            data = integer_constant(values, scale, self._plan, self._in_int16)
            self._stored[use] = self._editor.constant(f"{name}/quantized", data)
        else:
            inputs = [self._equalized(value, reader), *self.parameters(name)]
            self._stored[use] = self._editor.value(
                reader, "QuantizeLinear", inputs, f"{name}/quantized"
            )
        return self._stored[use]

    def restored(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the tensor after a round trip through its integers."""
        if (use := (name_of(value), reader.graph)) not in self._restored:
            self._restored[use] = self.dequantize(self.stored(value, reader), use[0], reader)
        return self._restored[use]

    def dequantize(self, stored: ir.Value, tensor: str, before: ir.Node | None) -> ir.Value:
        inputs = [stored, *self.parameters(tensor)]
        return self._editor.value(before, "DequantizeLinear", inputs, f"{tensor}/dequantized")

    def dynamic(self, value: ir.Value, reader: ir.Node) -> tuple[ir.Value, ...]:
        """Return the tensor's integers, scale and zero point, from dynamic quantization."""
        if (use := (name_of(value), reader.graph)) not in self._dynamic:
            inputs = [self._equalized(value, reader)]
            self._dynamic[use] = self._editor.add(
                reader, "DynamicQuantizeLinear", inputs, f"{use[0]}/quantized", outputs=3
            )
        return tuple(self._dynamic[use].outputs)

    def quantize_output(self, value: ir.Value, before: ir.Node | None) -> None:
        """Put a QDQ pair after the tensor, and make all its readers read that."""
        name = name_of(value)
        inputs = [value, *self.parameters(name)]
        node = self._editor.add(before, "QuantizeLinear", inputs, f"{name}/quantized")
        self.adopt(value, node, before)

    def adopt(self, value: ir.Value, maker: ir.Node, before: ir.Node | None) -> None:
        """Take the maker's output as the tensor's integers."""
        name, stored = name_of(value), maker.outputs[0]
        for reader, slot in list(value.uses()):
            if is_standard(reader, *SHAPE_READERS):  # they need no float copy
                reader.replace_input_with(slot, stored)
        self._made[name] = stored
        restored = self._restored[name, maker.graph] = self.dequantize(stored, name, before)
        self._editor.hand_over(value, restored, spare=[maker])

    def fold_equalization(self) -> None:
        """Fold each equalization into the tensor's producer, where that serves all its readers."""
        for gained in self._gained.values():
            product = gained.producer()
            assert product is not None
            value, factors = product.inputs[0], array_of(product.inputs[1])
            assert value is not None
            assert factors is not None
            readers = {use.node for use in value.uses()} - {product}
            needed = value.is_graph_output() or not all(
                is_standard(reader, *SHAPE_READERS) for reader in readers
            )
            if not needed and (slots := scaling_slots(value)):
                scale_operands(self._editor, slots, factors)
                gained.replace_all_uses_with(value)
                self._editor.remove(product)

    def _equalized(self, value: ir.Value, reader: ir.Node) -> ir.Value:
        """Return the tensor multiplied by its equalization factors, unless they were folded."""
        name = name_of(value)
        equalization = self._plan.equalizations.get(name)
        if equalization is None or equalization.folded:
            return value
        if (use := (name, reader.graph)) not in self._gained:
            factors = self._editor.constant(f"{name}/gain", equalization.factors)
            self._gained[use] = self._editor.value(
                reader, "Mul", [value, factors], f"{name}/smoothed"
            )
        return self._gained[use]
