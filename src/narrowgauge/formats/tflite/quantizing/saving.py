"""Saves edited subgraphs as a file, with only what they still use."""

import hashlib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import numpy as np

from narrowgauge.formats.tflite.document import (
    TfliteDocument,
    save_document,
    subgraph_fields,
    subgraphs_of,
)
from narrowgauge.formats.tflite.flatbuffer import FlatTable, changed
from narrowgauge.formats.tflite.quantizing.editable import (
    ABSENT,
    TfliteNode,
    TfliteSubgraph,
    TfliteValue,
)
from narrowgauge.formats.tflite.quantizing.operators import runtime_for

# These go by the source's tensor and operator indices, or promise float16 weights.
_STALE_METADATA = {
    "OfflineMemoryAllocation",
    "ONE_execution_plan_table",
    "ONE_op_table",
    "ONE_source_table",
    "model_control_dependencies",
    "reduced_precision_support",
}


def save(
    source: TfliteDocument,
    subgraphs: Sequence[TfliteSubgraph],
    path: Path,
    more_outputs: Mapping[int, Mapping[str, str]] | None = None,
) -> None:
    """Write the file. `more_outputs` gives tensors, with port names, to add to the signatures."""
    model = copy(source.model)
    model.operator_codes, model.buffers = [], [source.schema.new("Buffer")]
    model.metadata_buffer = None
    file = _FileBuilder(TfliteDocument(source.format, model), _reachable(source, subgraphs))
    places = {old: _places(subgraphs[old]) for old in file.subgraphs}
    model.subgraphs = [file.subgraph(subgraphs[old], places[old]) for old in file.subgraphs]
    model.signature_defs = []
    for signature in source.model.signature_defs:
        old = signature.subgraph_index
        names, position = subgraphs[old].source_names, places[old]
        inputs, outputs = (
            [changed(port, tensor_index=position[names[port.tensor_index]]) for port in side]
            for side in (signature.inputs, signature.outputs)
        )
        outputs += [
            source.schema.new("TensorMap", name=port, tensor_index=position[name])
            for name, port in (more_outputs or {}).get(old, {}).items()
        ]
        model.signature_defs.append(
            changed(signature, subgraph_index=file.subgraphs[old], inputs=inputs, outputs=outputs)
        )
    types = {node.type for subgraph in subgraphs for node in subgraph.nodes}
    model.metadata = [
        changed(entry, buffer=file.buffer(_metadata(source, entry, types)))
        for entry in source.model.metadata
        if entry.name not in _STALE_METADATA
    ]
    save_document(file.document, path)
    _copy_attachments(source.files[0], path)


class _FileBuilder:
    """Collects the tables, buffers and operator codes of the file that is being written."""

    def __init__(self, document: TfliteDocument, subgraphs: dict[int, int]) -> None:
        self.document = document
        self.subgraphs = subgraphs
        self._buffers: dict[int | bytes, int] = {}

    def subgraph(self, subgraph: TfliteSubgraph, places: Mapping[str, int]) -> FlatTable:
        """Build a subgraph's table, with its tensors at these indices."""
        values = (subgraph.values[name] for name in places)
        return changed(
            subgraph.table,
            tensors=[changed(value.table, buffer=self.buffer(value)) for value in values],
            inputs=[places[name] for name in subgraph.inputs],
            outputs=[places[name] for name in subgraph.outputs],
            operators=[self._operator(node, places) for node in subgraph.nodes],
        )

    def buffer(self, value: TfliteValue) -> int:
        """Return a constant's buffer. Equal constants share one, so shared weights stay shared."""
        if value.data is None:
            return 0
        key = value.buffer or hashlib.sha256(value.data.data).digest()
        if key not in self._buffers:
            self._buffers[key] = self.document.add_buffer(value.data)
        return self._buffers[key]

    def _operator(self, node: TfliteNode, places: Mapping[str, int]) -> FlatTable:
        """Build an operator's table, with its tensors and subgraphs renumbered."""

        def indices(names: Iterable[str]) -> list[int]:
            return [-1 if name == ABSENT else places[name] for name in names]

        table = changed(
            node.table,
            opcode_index=self._code(node),
            inputs=indices(node.inputs),
            outputs=indices(node.outputs),
            intermediates=indices(node.intermediates) or None,
        )
        if moved := {
            name: self.subgraphs[old] if isinstance(old, int) else [self.subgraphs[i] for i in old]
            for name, old in subgraph_fields(table).items()
        }:
            union = "builtin_options" if table.builtin_options else "builtin_options_2"
            setattr(table, union, changed(getattr(table, union), **moved))
        return table

    def _code(self, node: TfliteNode) -> int:
        """Return the index of a node's operator code, and add the code if it is new."""
        known = (
            node.type != "CUSTOM" and node.type in self.document.schema.numbers["BuiltinOperator"]
        )
        if known or node.code is None:
            return self.document.opcode_index(node.type, node.version)
        codes: list[FlatTable] = self.document.model.operator_codes
        if node.code not in codes:
            codes.append(node.code)
        return codes.index(node.code)


def _reachable(source: TfliteDocument, subgraphs: Sequence[TfliteSubgraph]) -> dict[int, int]:
    """Number the subgraphs that are kept, which are all but those that were inlined."""
    called = {
        index for body in subgraphs for node in body.nodes for index in subgraphs_of(node.table)
    }
    once_called = {
        index
        for subgraph in source.model.subgraphs
        for op in subgraph.operators
        for index in subgraphs_of(op)
    }
    entries = {0, *(signature.subgraph_index for signature in source.model.signature_defs)}
    gone = once_called - called - entries
    return {old: new for new, old in enumerate(i for i in range(len(subgraphs)) if i not in gone)}


def _places(subgraph: TfliteSubgraph) -> dict[str, int]:
    """Number the tensors that a subgraph uses."""
    used = (name for n in subgraph.nodes for name in (*n.inputs, *n.intermediates, *n.outputs))
    names = dict.fromkeys((*subgraph.inputs, *used, *subgraph.outputs))
    names.pop(ABSENT, None)
    return {name: index for index, name in enumerate(names)}


def _metadata(source: TfliteDocument, entry: FlatTable, types: set[str]) -> TfliteValue:
    """Copy a metadata entry, and raise `min_runtime_version` to what the new kernels need."""
    data = source.model.buffers[entry.buffer].data
    if entry.name == "min_runtime_version" and data is not None:
        release = runtime_for(types)
        with suppress(ValueError):
            release = max(release, tuple(map(int, data.tobytes().rstrip(b"\0").split(b"."))))
        text = ".".join(map(str, release)).encode().ljust(16, b"\0")
        return TfliteValue(entry, np.frombuffer(text, np.uint8))
    return TfliteValue(entry, data, entry.buffer)


def _copy_attachments(source: Path, target: Path) -> None:
    """Copy the zip archive at the end of the file, which holds label lists and vocabularies."""
    try:
        with zipfile.ZipFile(source) as archive:
            members = [(zip_info, archive.read(zip_info)) for zip_info in archive.infolist()]
    except zipfile.BadZipFile:
        return
    with zipfile.ZipFile(target, "a") as archive:
        for member, content in members:
            archive.writestr(member, content)
