"""Applies a Plan to a TFLite subgraph."""

from dataclasses import replace

import numpy as np

from narrowgauge.errors import OptionError
from narrowgauge.formats.tflite.flatbuffer import changed
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.activations import (
    FLOAT,
    Activations,
    Form,
    guarded,
    quantization,
    unsigned,
)
from narrowgauge.formats.tflite.quantizing.editable import (
    ABSENT,
    TfliteNode,
    TfliteSubgraph,
    TfliteValue,
)
from narrowgauge.formats.tflite.quantizing.network import AS_FLOAT, AS_INT8
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize import integers
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.plan import Plan

PORT_TYPES = {"int8-io": "INT8", "uint8-io": "UINT8"}
"""The integer types of a model's ports, by the name of the rewrite that asks for each."""
_FILL = 2
"""The input of PADV2 that holds its value, which is stored in its data's scale."""


class TflitePlanWriter:
    """Edits one subgraph in place, as a Plan says."""

    def __init__(
        self, subgraph: TfliteSubgraph, network: Network, plan: Plan, is_main: bool
    ) -> None:
        """Prepare to edit a subgraph. `network` describes that subgraph alone."""
        self._subgraph = subgraph
        self._network = network
        self._plan = plan
        self._constants = subgraph.stored_constants()
        ports = (*network.inputs, *network.outputs)
        self._ports = {name: self._port(name) if is_main else FLOAT for name in ports}
        self._activations = Activations(subgraph, plan, self._ports)
        self.stand_ins: dict[tuple[int, tuple[int, ...]], TfliteValue] = {}
        """Integer weights that dequantize to the source's, by its buffer and shape."""

    def apply(self) -> None:
        """Write every operator in its planned precision, with conversions between them."""
        subgraph, originals = self._subgraph, self._subgraph.nodes
        subgraph.nodes = []
        for node in originals:
            layer = self._network.by_name.get(node.name)
            if layer is None:
                inputs = tuple(map(self._activations.as_computed, node.inputs))
                written = replace(node, inputs=inputs)
            elif layer.name not in self._plan.layers:
                written = self._in_forms(node, layer)
            elif layer.role is Role.EMBEDDING:
                written = self._embedding(node, layer)
            elif layer.role is Role.STORAGE:
                written = self._stored(node, layer)
            elif layer.role is Role.WEIGHTED:
                written = self._weighted(node, layer)
            else:
                written = self._weightless(node, layer)
            subgraph.nodes.append(written)
        for name in self._network.outputs:
            self._activations.get(name, self._ports[name])
        subgraph.drop_unused()

    def _port(self, name: str) -> Form:
        """Return the type and scale that one of the model's inputs or outputs is to have."""
        type = next(
            (PORT_TYPES[rewrite] for rewrite in self._plan.rewrites if rewrite in PORT_TYPES), None
        )
        scale = self._plan.scales.get(name)
        if type is None or scale is None or name in self._constants:
            return FLOAT
        return unsigned(scale) if type == "UINT8" else (type, scale)

    def _form(self, name: str, layer: Layer) -> Form:
        """Return the type and scale in which a layer reads or writes a tensor."""
        chosen = self._plan.layers.get(layer.name)
        if chosen is None or not chosen.precision.is_static:
            return FLOAT
        type = "INT16" if chosen.precision is Precision.INT16_ACTIVATIONS else "INT8"
        return type, self._plan.scales_in(chosen.precision)[name]

    def _in_forms(self, node: TfliteNode, layer: Layer) -> TfliteNode:
        """Connect a node to the copies of its tensors that have the types that its layer needs."""
        activations, moves = self._activations, layer.role is Role.MOVE
        inputs = tuple(
            activations.get(name, self._form(layer.outputs[0] if moves else name, layer))
            if name in layer.inputs or (node.name in self._network.padded and slot == _FILL)
            else name
            for slot, name in enumerate(node.inputs)
        )
        outputs = tuple(
            activations.result(name, self._form(name, layer)) if name in layer.outputs else name
            for name in node.outputs
        )
        return replace(node, inputs=inputs, outputs=outputs)

    def _weightless(self, node: TfliteNode, layer: Layer) -> TfliteNode:
        """Write an operator without weights in integers, at the version that this needs."""
        written = self._in_forms(node, layer)
        if self._plan.layers[layer.name].precision is Precision.INT16_ACTIVATIONS:
            return _widened(self._subgraph, written)
        version = (operators.MOVES if layer.role is Role.MOVE else operators.ARITHMETIC)[node.type]
        if node.type == "MUL":
            first, second, product = (self._plan.scales[n].scale for n in (*node.inputs, node.name))
            version = operators.RESCALING_MUL if first * second >= product else version
        return guarded(self._subgraph, replace(written, version=max(node.version, version)))

    def _weighted(self, node: TfliteNode, layer: Layer) -> TfliteNode:
        """Write a convolution or a fully connected layer with integer weights."""
        subgraph, form = self._subgraph, operators.WEIGHTED[node.type]
        chosen, node = self._plan.layers[layer.name], self._in_forms(node, layer)
        name, weights = node.input(1), self._weights(layer)
        inputs = [*node.inputs, ABSENT][: form.bias + 1]
        inputs[1] = subgraph.add(name + AS_INT8, weights)
        if chosen.precision.is_static:
            values, scales = integers.integer_bias(layer, self._plan)
            bias = subgraph.constant(values, quantization(subgraph, scales))
        else:
            bias = subgraph.constant(np.asarray(chosen.bias, np.float32))
        inputs[form.bias] = subgraph.add(f"{name}/bias", bias)
        if chosen.precision is Precision.INT8_WEIGHTS:
            inputs[1] = dequantized(subgraph, inputs[1], name + AS_FLOAT)
            # TRANSPOSE_CONV has taken a bias only since the version of its int8 form.
            version = form.versions[Precision.INT8] if node.type == "TRANSPOSE_CONV" else 1
        else:
            version = form.versions[chosen.precision]
        table = node.table
        if chosen.precision is Precision.DYNAMIC and node.type == "FULLY_CONNECTED":
            options = table.builtin_options or subgraph.schema.new("FullyConnectedOptions")
            table = changed(
                table, builtin_options=changed(options, asymmetric_quantize_inputs=True)
            )
        version = max(version, operators.KEEPING_DIMENSIONS if node.option("keep_num_dims") else 1)
        return replace(node, inputs=tuple(inputs), version=max(node.version, version), table=table)

    def _stored(self, node: TfliteNode, layer: Layer) -> TfliteNode:
        """Store an operator's weights in int8, for a hybrid kernel or behind a DEQUANTIZE."""
        subgraph, node, new = self._subgraph, self._in_forms(node, layer), {}
        is_hybrid = self._plan.layers[layer.name].precision is Precision.DYNAMIC
        for weights, values, scales in integers.stored_weights(layer, self._plan):
            name, parameters = (
                weights.name,
                quantization(subgraph, scales, axis=weights.output_axis),
            )
            value = subgraph.constant(values.reshape(subgraph.values[name].shape), parameters)
            stored = subgraph.add(name + AS_INT8, value)
            new[name] = stored if is_hybrid else dequantized(subgraph, stored, name + AS_FLOAT)
        version = max(node.version, operators.HYBRID[node.type] if is_hybrid else 1)
        return replace(
            node, inputs=tuple(new.get(name, name) for name in node.inputs), version=version
        )

    def _weights(self, layer: Layer) -> TfliteValue:
        """Make the tensor of a layer's integer weights."""
        weights, chosen = layer.weights, self._plan.layers[layer.name]
        assert weights is not None
        assert chosen.weight_scales is not None
        value = self._subgraph.constant(
            weights.native(integers.integer_weights(layer, self._plan)),
            quantization(self._subgraph, chosen.weight_scales[:, 0], axis=weights.output_axis),
        )
        if all(
            equalization is None
            for equalization in integers.equalization_of(
                layer, chosen.precision, self._plan.equalizations
            )
        ):
            self.stand_ins.setdefault((self._constants[weights.name].buffer, weights.shape), value)
        return value

    def _embedding(self, node: TfliteNode, layer: Layer) -> TfliteNode:
        """Look up the integer rows and their scales, and multiply, so the embedding stays in 8
        bits.
        """
        subgraph, (table, indices) = (
            self._subgraph,
            (node.input(position) for position in operators.EMBEDDINGS[node.type]),
        )
        weights, result = self._weights(layer), subgraph.values[node.name].table
        unit = quantization(subgraph, np.ones(1))
        unscaled = replace(weights, table=changed(weights.table, quantization=unit))
        rows = subgraph.add(
            node.name + "/rows", TfliteValue(changed(result, type="INT8", quantization=unit))
        )
        column = {
            key: [*sizes[:-1], 1]
            for key in ("shape", "shape_signature")
            if (sizes := getattr(result, key))
        }
        scales = subgraph.add(node.name + "/scales", TfliteValue(changed(result, **column)))
        all_scales = subgraph.constant(weights.table.quantization.scale[:, None])
        options = subgraph.schema.new("GatherOptions")
        for stored, part, version in ((unscaled, rows, 2), (all_scales, scales, 1)):
            inputs = (subgraph.add(table + AS_INT8, stored), indices)
            subgraph.nodes.append(subgraph.node("GATHER", inputs, part, version, options))
        factors = (dequantized(subgraph, rows, rows + AS_FLOAT), scales)
        output = self._activations.result(node.name, FLOAT)
        return subgraph.node("MUL", factors, output, options=subgraph.schema.new("MulOptions"))


def _widened(subgraph: TfliteSubgraph, node: TfliteNode) -> TfliteNode:
    """Give an operator the version and options of its int16 kernel."""
    table = node.table
    if node.type in ("ADD", "SUB"):  # by default their int16 scales must be powers of two
        options = table.builtin_options or subgraph.schema.new(f"{node.type.title()}Options")
        table = changed(table, builtin_options=changed(options, pot_scale_int16=False))
    return replace(node, version=max(node.version, operators.IN_INT16[node.type]), table=table)


def dequantized(subgraph: TfliteSubgraph, name: str, wanted: str) -> str:
    """Append a DEQUANTIZE of the tensor, and give its result's name."""
    table = subgraph.values[name].table
    result = subgraph.add(wanted, TfliteValue(changed(table, type="FLOAT32", quantization=None)))
    by_channel = len(table.quantization.scale) > 1
    version = operators.DEQUANTIZE_BY_CHANNEL if by_channel else operators.DEQUANTIZE
    subgraph.nodes.append(subgraph.node("DEQUANTIZE", [name], result, version))
    return result


def refuse_foreign(plan: Plan) -> None:
    """Refuse a Plan that asks for what only other formats have."""
    if (
        plan.activation_type != "int8"
        or any(layer.float_output for layer in plan.layers.values())
        or not all(equalization.folded for equalization in plan.equalizations.values())
    ):
        raise OptionError(
            "The plan asks for layers that TFLite lacks. Use the plan as calibrate wrote it."
        )
