"""Describes a TFLite subgraph to the quantizer: which operators have an integer form, and how."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from narrowgauge.formats.tflite.document import TfliteDocument, subgraphs_of
from narrowgauge.formats.tflite.operator_table import RECURRENT, layer_of
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.editable import (
    ABSENT,
    TfliteNode,
    TfliteSubgraph,
    floats_of,
)
from narrowgauge.formats.tflite.read import graph_of
from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Shape
from narrowgauge.graph.work import Work, WorkCounter
from narrowgauge.passes.layers import (
    already_quantized,
    assembled,
    embedding,
    rounded_range,
    storable,
    weighted,
    with_stored,
)
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import CONTROL_FLOW, Layer, Network, OtherWork, Role, Weights

AS_INT8, AS_INT16, AS_FLOAT = "/int8", "/int16", "/float"
"""The suffixes that name a tensor's copy in another type."""

INTEGER_EMBEDDINGS = "integer-tables"
"""The rewrite that gives an embedding one scale, so that its rows come out as integers."""
STACKED_WEIGHTS = "store-stacked-weights"
"""The rewrite that treats a BATCH_MATMUL's constant as weights, and not as an activation."""

_SMALLEST_EMBEDDING = 1024
_ROUNDERS = ("QUANTIZE", "DEQUANTIZE", "FAKE_QUANT")


class FileWork:
    """The operators of the source file that do work, counted once for all of its subgraphs."""

    def __init__(self, document: TfliteDocument) -> None:
        graph = graph_of(document)
        self.counter = WorkCounter(graph)
        self.origins = {
            id(table): (subgraph, operator)
            for subgraph, stored in zip(graph.subgraphs, document.model.subgraphs, strict=True)
            for operator, table in zip(subgraph.operators, stored.operators, strict=True)
            if self.counter.of_operator(subgraph, operator)
        }
        """Each of them and its subgraph, by the identity of its table."""


def network_of(
    document: TfliteDocument,
    subgraph: TfliteSubgraph,
    rewrites: Collection[str],
    file_work: FileWork,
) -> Network:
    """Describe one subgraph as a Network. `rewrites` may hold the two options above."""
    view = _LayerDescriber(subgraph, rewrites)
    layers = [view.with_buffer(view.layer(node)) for node in subgraph.nodes if view.is_layer(node)]
    with_weights = {layer.name for layer in layers if layer.role is Role.WEIGHTED}
    work = _other_work(file_work, subgraph, with_weights)
    if document.format == "circle":
        layers = list(map(_on_onert, layers))
    operands = dict.fromkeys(name for layer in layers for name in layer.inputs)
    network = Network(
        tuple(layers),
        tuple(name for name in view.floats(subgraph.inputs) if name not in view.constants),
        view.floats(subgraph.outputs),
        {
            name: partial(floats_of, view.constants[name])
            for name in operands
            if name in view.constants
        },
        work,
        any(node.type == "ASSIGN_VARIABLE" for node in subgraph.nodes)
        or any(value.table.is_variable for value in subgraph.values.values()),
        rounded=_rounded_ranges(subgraph),
    )
    fills = {
        node.name: float(floats_of(view.constants[node.input(2)]).item())
        for node in subgraph.nodes
        if node.type == "PADV2" and node.input(2) in view.constants
    }
    return assembled(network, {}, fills)  # its clamps are fused already


def _rounded_ranges(subgraph: TfliteSubgraph) -> dict[str, tuple[float, float]]:
    """Return the range of each activation that comes from a conversion, or goes only to one."""
    ranges, readers = {}, Counter(name for node in subgraph.nodes for name in node.inputs)
    for node in (
        candidate for candidate in subgraph.nodes if candidate.type in ("QUANTIZE", "DEQUANTIZE")
    ):
        real, stored = (node.input(0), node.name)[:: 1 if node.type == "QUANTIZE" else -1]
        table = subgraph.values[stored].table
        is_plain = subgraph.values[stored].is_quantized and table.type in ("INT8", "UINT8")
        if is_plain and len(table.quantization.scale) == 1:
            step, middle = table.quantization.scale[0], np.sum(table.quantization.zero_point)
            if real == node.name or readers[real] == 1:
                ranges[real] = rounded_range(str(table.type).lower(), float(step), int(middle))
    return ranges


def _other_work(file_work: FileWork, body: TfliteSubgraph, counted: set[str]) -> OtherWork:
    """Return a counter for the work of the nodes that are not already `counted`.

    A node counts as the file's operator that it is, wherever a rewrite took it from.
    """
    counter, origins = file_work.counter, file_work.origins
    nodes = [node for node in body.nodes if id(node.table) in origins and node.name not in counted]

    def count(shapes: Mapping[str, Shape]) -> dict[str, Work]:
        work = {}
        for node in nodes:
            subgraph, operator = origins[id(node.table)]
            *inputs, output = (
                shapes.get(name, body.values[name].shape) if name != ABSENT else (0,)
                for name in (*node.inputs, (*node.outputs, ABSENT)[0])
            )
            sized = layer_of(operator.type, operator.options, inputs, output)
            work[node.name] = counter.of_operator(subgraph, replace(operator, **sized._asdict()))
        return work

    sized_by = (
        name
        for node in nodes
        for name in (*node.inputs, *node.outputs[:1])
        if name != ABSENT and body.values[name].is_float
        if -1 in (body.values[name].table.shape_signature or ())
    )
    return OtherWork(frozenset(node.name for node in nodes), tuple(dict.fromkeys(sized_by)), count)


class _LayerDescriber:
    """Describes the operators of one subgraph as the quantizer's layers."""

    def __init__(self, subgraph: TfliteSubgraph, rewrites: Collection[str]) -> None:
        self._subgraph, self._rewrites = subgraph, rewrites
        self.constants = subgraph.stored_constants()
        self._rounded = {name for name, value in self.constants.items() if value.is_quantized}
        """Weights that the model holds, or rounds, in integers."""
        for node in subgraph.nodes:
            is_fixed = node.input(0) in self._rounded or node.input(0) in self.constants
            if node.type in _ROUNDERS and is_fixed and node.name not in self.constants:
                self._rounded.add(node.name)

    def _is_quantized(self, node: TfliteNode) -> bool:
        """Say whether the file already runs this operator in integers."""
        if node.type in operators.WITH_WEIGHTS and not self._rounded.isdisjoint(node.inputs):
            return True
        gives_integers = any(
            self._subgraph.values[name].is_quantized for name in node.outputs if name
        )
        return gives_integers and node.type not in _ROUNDERS

    def floats(self, names: list[str] | tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            name for name in names if name != ABSENT and self._subgraph.values[name].is_float
        )

    def is_layer(self, node: TfliteNode) -> bool:
        touches_floats = bool(self.floats((*node.inputs, *node.outputs)))
        is_idle = node.name in self.constants or node.type in operators.SHAPE_READERS
        return (touches_floats or self._is_quantized(node)) and not is_idle

    def layer(self, node: TfliteNode) -> Layer:
        """Describe an operator as a layer, with its role and any obstacle to quantizing it."""
        custom = node.code.custom_code if node.code and node.type == "CUSTOM" else None
        copies = tuple(node.name + suffix for suffix in (AS_INT8, AS_INT16, AS_FLOAT))
        layer = Layer(
            node.name,
            custom or node.type,
            Role.OPAQUE,
            self.floats(node.inputs),
            self.floats(node.outputs),
            # The model's output keeps its name, so the operator that converts it goes by that.
            folded=copies if node.name in self._subgraph.outputs else (),
        )
        varying = tuple(name for name in layer.inputs if name not in self.constants)
        if self._is_quantized(node):
            return already_quantized(replace(layer, inputs=varying))
        if obstacle := self._obstacle(node):
            opaque = replace(layer, inputs=varying, precisions=frozenset(), obstacle=obstacle)
            return self._stored(node, opaque)
        if STACKED_WEIGHTS in self._rewrites and node.type == "BATCH_MATMUL":
            stacked = replace(layer, inputs=varying, kind=Kind.MATMUL)
            if (stored := self._stored(node, stacked)).weights:
                return stored
        if node.type in operators.WEIGHTED:
            return self._weighted(node, layer)
        if rows := self._embedding(node, layer):
            return rows
        if self._can_be_int16(node):
            layer = replace(
                layer,
                precisions=layer.precisions | {Precision.INT16_ACTIVATIONS},
                fixed_int16_output=operators.FIXED_INT16_OUTPUTS.get(node.type),
            )
        if node.type == "BATCH_MATMUL":
            return replace(layer, role=Role.ACTIVATION_MATMUL, kind=Kind.MATMUL)
        role = Role.MOVE if node.type in operators.MOVES else Role.ARITHMETIC
        return replace(layer, role=role, fixed_output=operators.FIXED_OUTPUTS.get(node.type))

    def with_buffer(self, layer: Layer) -> Layer:
        """Note where the file keeps the layer's weights."""
        if layer.weights is None:
            return layer
        buffer = self.constants[layer.weights.name].buffer
        return replace(layer, weights=replace(layer.weights, buffer=buffer))

    def _stored(self, node: TfliteNode, layer: Layer) -> Layer:
        """Add the weights that no static kernel takes, but that can be stored in int8."""
        axes = operators.STORED.get(node.type) or dict.fromkeys(RECURRENT.get(node.type, ()), 0)
        names = {slot: node.input(slot) for slot in axes if node.input(slot) != ABSENT}
        held = {
            slot: (name, self.constants[name].shape, partial(floats_of, self.constants[name]))
            for slot, name in names.items()
            if name in self.constants and self._subgraph.values[name].is_float
        }
        stored_weights = [
            storable(name, shape, [axes[position]], read)
            for position, (name, shape, read) in held.items()
        ]
        is_hybrid = node.type in operators.HYBRID and held.keys() == names.keys() - {0}
        is_hybrid &= not any(map(node.input, operators.BESIDE_MATRICES.get(node.type, ())))
        if not (is_hybrid and any(stored_weights) and node.option("kernel_type") != "BASIC"):
            return with_stored(layer, stored_weights)
        whole = (Weights(n, (1, math.prod(shape)), 0, 1, read) for n, shape, read in held.values())
        return with_stored(layer, whole, dynamic=True)

    def _can_be_int16(self, node: TfliteNode) -> bool:
        """Say whether an operator has an int16 kernel whose sums cannot overflow."""
        if node.type not in operators.SUMMING:
            return node.type in operators.IN_INT16
        terms, sums = (
            math.prod(self._subgraph.values[n].shape) for n in (node.input(0), node.name)
        )
        return terms <= operators.MOST_INT16_TERMS * sums

    def _obstacle(self, node: TfliteNode) -> str:
        """Say why an operator cannot run in integers, or return "" if it can."""
        form = operators.WEIGHTED.get(node.type)
        if not (form or node.type in operators.MOVES or node.type in operators.ARITHMETIC):
            if subgraphs_of(node.table):
                return CONTROL_FLOW
            return "is a custom operator" if node.type == "CUSTOM" else "has no integer form"
        if (activation := node.option("fused_activation_function")) not in operators.CLAMPS:
            return f"has a fused {activation}, which has no integer form"
        if form is None:
            return ""
        if not self.floats(node.inputs[form.data : form.data + 1]) or not self.floats(node.outputs):
            return "does not compute in float32"
        if not self.constants.keys() >= {node.input(1), node.input(form.bias)} - {ABSENT}:
            return "has weights that are computed while the model runs"
        if node.input(form.data) in self.constants:
            return "has a constant input"
        return ""

    def _weighted(self, node: TfliteNode, layer: Layer) -> Layer:
        """Describe a convolution or a fully connected layer, with its weights and bias."""
        form, stored = operators.WEIGHTED[node.type], self.constants[node.input(1)]
        data, shape = node.input(form.data), stored.shape
        channels = (1, *self._subgraph.values[data].shape)[-1]
        groups = 1 if form.kind is Kind.MATMUL else max(channels // shape[form.input_axis], 1)
        weights = Weights(
            node.input(1),
            shape,
            form.output_axis,
            form.input_axis % len(shape),
            partial(floats_of, stored),
            groups,
        )
        # XNNPACK takes a convolution only with a bias, so every layer gets one.
        bias = np.zeros(weights.outputs, np.float32)
        if node.input(form.bias) != ABSENT:
            bias += floats_of(self.constants[node.input(form.bias)]).reshape(-1)
        return replace(weighted(layer, form.kind, data, weights, form.versions), bias=bias)

    def _embedding(self, node: TfliteNode, layer: Layer) -> Layer | None:
        """Describe a lookup in a constant matrix as an embedding, or return None."""
        if INTEGER_EMBEDDINGS in self._rewrites or node.type not in operators.EMBEDDINGS:
            return None
        name = node.input(operators.EMBEDDINGS[node.type][0])
        stored = self.constants.get(name)
        if stored is None or node.option("axis") or node.option("batch_dims"):
            return None
        read, only = partial(floats_of, stored), [Precision.INT8_WEIGHTS]
        return embedding(layer, name, stored.shape, read, _SMALLEST_EMBEDDING, only)


def _on_onert(layer: Layer) -> Layer:
    """Limit a layer to the precisions that onert, circle's runtime, has kernels for."""
    if layer.role is Role.STORAGE:
        return replace(layer, precisions=frozenset(), obstacle="has no integer form")
    if layer.role is Role.OPAQUE:
        return layer
    grouped = layer.type == "CONV_2D" and layer.weights is not None and layer.weights.groups > 1
    if layer.type in operators.ONERT and not grouped:
        return replace(layer, precisions=frozenset({Precision.INT8}))
    return replace(layer, precisions=frozenset(), obstacle="has no int8 kernel in onert")
