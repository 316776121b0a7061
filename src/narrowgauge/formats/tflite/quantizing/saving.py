"""Edited subgraphs as a file again, with only what they still use."""

import hashlib
import zipfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from copy import copy
from pathlib import Path

import numpy as np

from narrowgauge.formats.tflite.document import Document, bodies_of, body_fields, save_document
from narrowgauge.formats.tflite.flatbuffer import Table, changed
from narrowgauge.formats.tflite.quantizing.body import ABSENT, Body, Node, Value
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
    source: Document,
    bodies: Sequence[Body],
    path: Path,
    more_outputs: Mapping[int, Mapping[str, str]] | None = None,
) -> None:
    """`more_outputs` gives tensors, and their port names, to add to a subgraph's signatures."""
    model = copy(source.model)
    model.operator_codes, model.buffers = [], [source.schema.new("Buffer")]
    model.metadata_buffer = None
    file = _File(Document(source.format, model), _reachable(source, bodies))
    places = {old: _places(bodies[old]) for old in file.subgraphs}
    model.subgraphs = [file.subgraph(bodies[old], places[old]) for old in file.subgraphs]
    model.signature_defs = []
    for signature in source.model.signature_defs:
        old = signature.subgraph_index
        names, position = bodies[old].source_names, places[old]
        inputs, outputs = (
            [changed(each, tensor_index=position[names[each.tensor_index]]) for each in side]
            for side in (signature.inputs, signature.outputs)
        )
        outputs += [
            source.schema.new("TensorMap", name=port, tensor_index=position[name])
            for name, port in (more_outputs or {}).get(old, {}).items()
        ]
        model.signature_defs.append(
            changed(signature, subgraph_index=file.subgraphs[old], inputs=inputs, outputs=outputs)
        )
    types = {node.type for body in bodies for node in body.nodes}
    model.metadata = [
        changed(each, buffer=file.buffer(_metadata(source, each, types)))
        for each in source.model.metadata
        if each.name not in _STALE_METADATA
    ]
    save_document(file.document, path)
    _copy_attachments(source.files[0], path)


class _File:
    def __init__(self, document: Document, subgraphs: dict[int, int]) -> None:
        self.document = document
        self.subgraphs = subgraphs
        self._buffers: dict[int | bytes, int] = {}

    def subgraph(self, body: Body, places: Mapping[str, int]) -> Table:
        values = (body.values[name] for name in places)
        return changed(
            body.table,
            tensors=[changed(value.table, buffer=self.buffer(value)) for value in values],
            inputs=[places[name] for name in body.inputs],
            outputs=[places[name] for name in body.outputs],
            operators=[self._operator(node, places) for node in body.nodes],
        )

    def buffer(self, value: Value) -> int:
        """Equal constants are stored once, so shared weights stay shared."""
        if value.data is None:
            return 0
        key = value.buffer or hashlib.sha256(value.data.data).digest()
        if key not in self._buffers:
            self._buffers[key] = self.document.add_buffer(value.data)
        return self._buffers[key]

    def _operator(self, node: Node, places: Mapping[str, int]) -> Table:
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
            for name, old in body_fields(table).items()
        }:
            union = "builtin_options" if table.builtin_options else "builtin_options_2"
            setattr(table, union, changed(getattr(table, union), **moved))
        return table

    def _code(self, node: Node) -> int:
        known = (
            node.type != "CUSTOM" and node.type in self.document.schema.numbers["BuiltinOperator"]
        )
        if known or node.code is None:
            return self.document.opcode_index(node.type, node.version)
        codes: list[Table] = self.document.model.operator_codes
        if node.code not in codes:
            codes.append(node.code)
        return codes.index(node.code)


def _reachable(source: Document, bodies: Sequence[Body]) -> dict[int, int]:
    """The new index of each subgraph that is kept: all but those that were inlined."""
    called = {index for body in bodies for node in body.nodes for index in bodies_of(node.table)}
    once_called = {
        index
        for subgraph in source.model.subgraphs
        for op in subgraph.operators
        for index in bodies_of(op)
    }
    entries = {0, *(each.subgraph_index for each in source.model.signature_defs)}
    gone = once_called - called - entries
    return {old: new for new, old in enumerate(i for i in range(len(bodies)) if i not in gone)}


def _places(body: Body) -> dict[str, int]:
    used = (name for n in body.nodes for name in (*n.inputs, *n.intermediates, *n.outputs))
    names = dict.fromkeys((*body.inputs, *used, *body.outputs))
    names.pop(ABSENT, None)
    return {name: index for index, name in enumerate(names)}


def _metadata(source: Document, entry: Table, types: set[str]) -> Value:
    data = source.model.buffers[entry.buffer].data
    if entry.name == "min_runtime_version" and data is not None:
        release = runtime_for(types)
        with suppress(ValueError):
            release = max(release, tuple(map(int, data.tobytes().rstrip(b"\0").split(b"."))))
        text = ".".join(map(str, release)).encode().ljust(16, b"\0")
        return Value(entry, np.frombuffer(text, np.uint8))
    return Value(entry, data, entry.buffer)


def _copy_attachments(source: Path, target: Path) -> None:
    """Label lists and vocabularies travel as a zip archive at the end of the file."""
    try:
        with zipfile.ZipFile(source) as archive:
            members = [(zip_info, archive.read(zip_info)) for zip_info in archive.infolist()]
    except zipfile.BadZipFile:
        return
    with zipfile.ZipFile(target, "a") as archive:
        for member, content in members:
            archive.writestr(member, content)
