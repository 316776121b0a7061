"""Gives each activation in the type and scale that its reader wants, converted at most once."""

from dataclasses import replace

import numpy as np

from narrowgauge.formats.tflite.flatbuffer import FlatTable, changed
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.editable import (
    TfliteNode,
    TfliteSubgraph,
    TfliteValue,
    floats_of,
)
from narrowgauge.formats.tflite.quantizing.network import AS_FLOAT, AS_INT8, AS_INT16
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.integers import integer_constant
from narrowgauge.quantize.plan import Plan, Scale

Form = tuple[str, Scale | None]
"""A tensor type, with its scale."""

FLOAT: Form = ("FLOAT32", None)

_SUFFIXES = {"FLOAT32": AS_FLOAT, "INT16": AS_INT16, "INT8": AS_INT8, "UINT8": AS_INT8}

_LOWEST = -128


def unsigned(scale: Scale) -> Form:
    """Return the uint8 form that holds the same values as this int8 scale."""
    return "UINT8", Scale(scale=scale.scale, zero_point=scale.zero_point + 128)


def quantization(
    subgraph: TfliteSubgraph, scales: Array, zero_point: int = 0, axis: int = 0
) -> FlatTable:
    """Build a tensor's parameters, with one scale or one for each channel along the axis."""
    return subgraph.schema.new(
        "QuantizationParameters",
        scale=np.asarray(scales, np.float32),
        zero_point=np.full(len(scales), zero_point, np.int64),
        quantized_dimension=axis,
    )


class Activations:
    """Keeps each activation's forms, and appends a conversion when a new one is asked for."""

    def __init__(self, subgraph: TfliteSubgraph, plan: Plan, ports: dict[str, Form]) -> None:
        self._subgraph = subgraph
        self._plan = plan
        self._ports = ports
        self._constants = subgraph.stored_constants()
        self._copies: dict[str, dict[Form, str]] = {}
        """The first of each is the one that was computed."""
        for name in subgraph.inputs:
            if name in ports:
                self._copies[name] = {ports[name]: self._declare(name, ports[name])}

    def result(self, name: str, form: Form) -> str:
        """Declare the tensor that an operator is to write in this form, and return its name."""
        self._copies[name] = {form: self._declare(name, form, is_original=True)}
        return self._copies[name][form]

    def as_computed(self, name: str) -> str:
        return next(iter(self._copies[name].values())) if name in self._copies else name

    def get(self, name: str, form: Form) -> str:
        """Return the name of a tensor's copy in this form, and make the copy if there is none."""
        copies = self._copies.setdefault(name, {FLOAT: name})
        if form not in copies:
            scale = form[1]
            if name in self._constants and scale is not None and name not in self._ports:
                floats = floats_of(self._constants[name])
                values = integer_constant(floats, scale, self._plan, in_int16=form[0] == "INT16")
                constant = self._subgraph.constant(values, self._parameters(scale))
                copies[form] = self._subgraph.add(name + _SUFFIXES[form[0]], constant)
            else:
                copies[form] = self._convert(name, form)
        return copies[form]

    def _convert(self, name: str, form: Form) -> str:
        """Append the operator that converts a tensor to this form, and return its output."""
        origin, source = next(iter(self._copies[name].items()))
        if self._plan.format == "circle" and form[0] == "INT8" and form[1] is not None:
            # onert converts to int8 correctly only from uint8.
            source = self.get(name, unsigned(form[1]))
        elif {origin[0], form[0]} == {"UINT8", "INT16"}:  # no kernel goes between these
            source = self.get(name, ("INT8", self._plan.scales[name]))
        target = self._declare(name, form)
        if form == FLOAT:
            versions = {"INT8": operators.DEQUANTIZE, "INT16": operators.DEQUANTIZE_INT16}
            type, version = "DEQUANTIZE", versions.get(origin[0], 1)
        else:
            type, version = "QUANTIZE", operators.QUANTIZE_INT16 if form[0] == "INT16" else 1
        self._subgraph.nodes.append(self._subgraph.node(type, [source], target, version))
        return target

    def _declare(self, name: str, form: Form, is_original: bool = False) -> str:
        """Declare a tensor's copy. A port keeps its name in the port's form, others as computed."""
        subgraph, (type, scale) = self._subgraph, form
        parameters = None if scale is None else self._parameters(scale)
        table = changed(subgraph.values[name].table, type=type, quantization=parameters)
        if self._ports[name] == form if name in self._ports else is_original:
            subgraph.values[name] = replace(subgraph.values[name], table=table)
            return name
        return subgraph.add(name + _SUFFIXES[type], TfliteValue(table))

    def _parameters(self, scale: Scale) -> FlatTable:
        return quantization(self._subgraph, np.array([scale.scale]), scale.zero_point)


def guarded(subgraph: TfliteSubgraph, node: TfliteNode) -> TfliteNode:
    """Adapt a node to its integer kernel's limits. Any helpers are appended to the subgraph."""
    if node.type == "DIV":
        return replace(node, inputs=(node.input(0), _not_zero(subgraph, node.input(1))))
    if node.type in operators.COMPARISONS:
        coarsest = max(_scale(subgraph, name)[0] for name in node.inputs)
        if coarsest >= 1:  # the kernels take only scales below 1
            shrunk = (_times(subgraph, name, 0.5 / coarsest) for name in node.inputs)
            return replace(node, inputs=tuple(shrunk))
    return node


def _scale(subgraph: TfliteSubgraph, name: str) -> tuple[float, int]:
    parameters = subgraph.values[name].table.quantization
    return float(parameters.scale[0]), int(parameters.zero_point[0])


def _scalar(subgraph: TfliteSubgraph, name: str, stored: int, scale: float, zero_point: int) -> str:
    parameters = quantization(subgraph, np.array([scale]), zero_point)
    return subgraph.add(name, subgraph.constant(np.array(stored, np.int8), parameters))


def _not_zero(subgraph: TfliteSubgraph, name: str) -> str:
    """Keep a positive divisor above zero. One that rounded to zero would stop the whole run."""
    scale, zero_point = _scale(subgraph, name)
    if zero_point != _LOWEST:
        return name
    one_step = _scalar(subgraph, f"{name}/step", _LOWEST + 1, scale, zero_point)
    result = subgraph.add(f"{name}/positive", TfliteValue(subgraph.values[name].table))
    subgraph.nodes.append(
        subgraph.node("MAXIMUM", (name, one_step), result, operators.MOVES["MAXIMUM"])
    )
    return result


def _times(subgraph: TfliteSubgraph, name: str, factor: float) -> str:
    """Multiply a tensor by a factor, so that it has the same integers under another scale."""
    scale, zero_point = _scale(subgraph, name)
    multiplier = _scalar(subgraph, f"{name}/factor", 64, factor / 64, 0)
    parameters = quantization(subgraph, np.array([scale * factor]), zero_point)
    table = changed(subgraph.values[name].table, quantization=parameters)
    result, options = (
        subgraph.add(f"{name}/shrunk", TfliteValue(table)),
        subgraph.schema.new("MulOptions"),
    )
    version = operators.ARITHMETIC["MUL"]
    subgraph.nodes.append(subgraph.node("MUL", (name, multiplier), result, version, options))
    return result
