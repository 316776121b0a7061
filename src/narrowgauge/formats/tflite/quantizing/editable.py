"""Holds a subgraph whose operators refer to tensors by name, so edits need no renumbering."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from narrowgauge.formats.tflite.document import TfliteDocument, subgraphs_of
from narrowgauge.formats.tflite.flatbuffer import FlatTable, Schema, changed
from narrowgauge.formats.tflite.operator_table import STATEFUL
from narrowgauge.formats.tflite.values import values_of
from narrowgauge.graph.naming import unique_names
from narrowgauge.graph.tensor import Array

ABSENT = ""
"""Stands for an optional input that is left out."""

UNPACKERS = ("DEQUANTIZE", "DENSIFY")


@dataclass(frozen=True)
class TfliteValue:
    """One tensor of an editable subgraph."""

    table: FlatTable
    data: Array | None = None
    """The bytes of a constant."""
    buffer: int = 0
    """The source file's buffer that holds them, or 0 for a new constant."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.table.shape or ())

    @property
    def is_float(self) -> bool:
        return bool(self.table.type == "FLOAT32")

    @property
    def is_quantized(self) -> bool:
        """Say whether the tensor holds integers that have scales."""
        parameters = self.table.quantization
        if parameters is None or str(self.table.type).startswith("FLOAT"):
            return False
        return bool(parameters.details or (parameters.scale is not None and parameters.scale.any()))


@dataclass(frozen=True)
class TfliteNode:
    """One operator of an editable subgraph."""

    type: str
    version: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    table: FlatTable
    """The operator's table, which holds its options. The indices in it are the source file's."""
    code: FlatTable | None = None
    intermediates: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.outputs[0] if self.outputs else f"{self.type}({', '.join(self.inputs)})"

    def input(self, slot: int) -> str:
        return self.inputs[slot] if slot < len(self.inputs) else ABSENT

    def renamed(self, names: Mapping[str, str]) -> "TfliteNode":
        """Return a copy that uses the new name in `names` for each of its tensors."""
        inputs, outputs, intermediates = (
            tuple(names[name] for name in side)
            for side in (self.inputs, self.outputs, self.intermediates)
        )
        return replace(self, inputs=inputs, outputs=outputs, intermediates=intermediates)

    def option(self, name: str) -> Any:
        return getattr(self.table.builtin_options, name, None)


@dataclass
class TfliteSubgraph:
    """A subgraph that can be edited."""

    schema: Schema
    table: FlatTable
    values: dict[str, TfliteValue]
    nodes: list[TfliteNode]
    inputs: list[str]
    outputs: list[str]
    source_names: list[str]
    """The names of the source file's tensors, by index."""
    _last_added: dict[str, str] = field(default_factory=dict)
    """The name that each wanted name got last, where the search for a free one resumes."""

    def copy(self) -> "TfliteSubgraph":
        return replace(
            self,
            values=dict(self.values),
            nodes=list(self.nodes),
            inputs=list(self.inputs),
            outputs=list(self.outputs),
            _last_added=dict(self._last_added),
        )

    def add(self, wanted: str, value: TfliteValue) -> str:
        """Add a tensor under the wanted name, or the next free one, and return that name."""
        name = self._last_added.get(wanted, wanted)
        while name in self.values:
            name += "_"
        self._last_added[wanted] = name
        self.values[name] = replace(value, table=changed(value.table, name=name))
        return name

    def constant(self, array: Array, quantization: FlatTable | None = None) -> TfliteValue:
        """Make a constant tensor, which is not yet added."""
        table = self.schema.new(
            "Tensor",
            shape=list(array.shape),
            type=array.dtype.name.upper(),
            quantization=quantization,
            has_rank=True,
        )
        return TfliteValue(table, np.ascontiguousarray(array).reshape(-1).view(np.uint8))

    def node(
        self,
        type: str,
        inputs: Iterable[str],
        output: str,
        version: int = 1,
        options: FlatTable | None = None,
    ) -> TfliteNode:
        """Make an operator with one output, which is not yet added."""
        table = self.schema.new("Operator", builtin_options=options)
        return TfliteNode(type, version, tuple(inputs), (output,), table)

    def stored_constants(self) -> dict[str, TfliteValue]:
        """Return what the file holds for each constant, also behind operators that unpack it."""
        constants = {name: value for name, value in self.values.items() if value.data is not None}
        for node in self.nodes:
            stored = constants.get(node.input(0)) if node.type in UNPACKERS else None
            if stored and not stored.is_quantized:
                constants[node.name] = stored
        return constants

    def drop_unused(self) -> None:
        """Remove the operators that have no effect and whose outputs nothing needs."""
        needed, kept = set(self.outputs), []
        for node in reversed(self.nodes):
            has_effect = node.type in (*STATEFUL, "CUSTOM") or subgraphs_of(node.table)
            if has_effect or not node.outputs or not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append(node)
        self.nodes = kept[::-1]


def floats_of(stored: TfliteValue) -> Array:
    """Read a constant as float32, however it is stored."""
    assert stored.data is not None
    return np.asarray(values_of(stored.table, stored.data), np.float32)


def subgraph_of(document: TfliteDocument, subgraph: FlatTable) -> TfliteSubgraph:
    """Open one of a file's subgraphs for editing."""
    model, ports = document.model, {*subgraph.inputs, *subgraph.outputs}
    names = _tensor_names(document, subgraph)
    values = {}
    for index, (name, table) in enumerate(zip(names, subgraph.tensors, strict=True)):
        data = model.buffers[table.buffer].data if table.buffer else None
        values[name] = TfliteValue(
            table if index in ports else changed(table, name=name),
            data if data is not None and data.size else None,
            table.buffer,
        )

    def named(indices: Iterable[int] | None) -> tuple[str, ...]:
        return tuple(ABSENT if index < 0 else names[index] for index in indices or ())

    nodes = [
        TfliteNode(
            document.type_of(operator),
            model.operator_codes[operator.opcode_index].version,
            named(operator.inputs),
            named(operator.outputs),
            operator,
            model.operator_codes[operator.opcode_index],
            named(operator.intermediates),
        )
        for operator in subgraph.operators
    ]
    inputs, outputs = list(named(subgraph.inputs)), list(named(subgraph.outputs))
    return TfliteSubgraph(document.schema, subgraph, values, nodes, inputs, outputs, names)


def _tensor_names(document: TfliteDocument, subgraph: FlatTable) -> list[str]:
    """Name the tensors uniquely, with each operator's first output named as `inspect` shows it."""
    firsts = [(*operator.outputs, -1)[0] for operator in subgraph.operators]
    given = [tensor.name for tensor in subgraph.tensors]
    of_operators = unique_names(
        [given[index] if index >= 0 else "" for index in firsts],
        [document.type_of(operator) for operator in subgraph.operators],
    )
    names = {index: name for index, name in zip(firsts, of_operators, strict=True) if index >= 0}
    names |= {index: name for index, name in enumerate(given) if index not in names}
    distinct = dict(
        zip(names, unique_names(list(names.values()), ["tensor"] * len(names)), strict=True)
    )
    return [distinct[index] for index in range(len(given))]
