"""Holds a TFLite or circle file as tables that can be edited and saved."""

from collections.abc import Iterator
from copy import copy
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.formats.beside import find_beside, mapped, part_of
from narrowgauge.formats.detection import detect
from narrowgauge.formats.limits import Tally, reading
from narrowgauge.formats.tflite.flatbuffer import (
    ALIGNMENT,
    FlatTable,
    Schema,
    pack,
    schema_of,
    unpack,
)
from narrowgauge.graph.tensor import Array

IDENTIFIERS = {"tflite": b"TFL3", "circle": b"CIR0"}
_INSIDE_LIMIT = 2**30  # bytes of weights; a flatbuffer cannot pass 2 GB
_OLD_CODE_LIMIT = 127
_NEVER_NONE = {
    "Model": ("operator_codes", "subgraphs", "buffers", "metadata", "signature_defs"),
    "SubGraph": ("tensors", "inputs", "outputs", "operators"),
    "Operator": ("inputs", "outputs"),
    "SignatureDef": ("inputs", "outputs"),
}


@dataclass
class TfliteDocument:
    """A parsed TFLite or circle file.

    `model` is the schema's Model, and each Buffer has its bytes in `data`, wherever they lay.
    `files` are those that it was read from, and still reads its weights from.
    """

    format: str
    model: FlatTable
    files: tuple[Path, ...] = ()

    @property
    def schema(self) -> Schema:
        return schema_of(self.format)

    def type_of(self, operator: FlatTable) -> str:
        """Return a builtin operator's name, or CUSTOM for any custom one."""
        code = self.model.operator_codes[operator.opcode_index]
        number = self.schema.numbers["BuiltinOperator"].get(code.builtin_code, code.builtin_code)
        old = code.deprecated_builtin_code
        # circle's own operators are negative, and its older files have only the old field.
        number = min(number, old) if min(number, old) < 0 else max(number, old)
        name: str = self.schema.names["BuiltinOperator"].get(number, f"BUILTIN_{number}")
        return name

    def opcode_index(self, type: str, version: int = 1) -> int:
        """Return the index of a builtin operator's code, and add the code if the file lacks it."""
        old = min(self.schema.numbers["BuiltinOperator"][type], _OLD_CODE_LIMIT)
        code = self.schema.new(
            "OperatorCode", deprecated_builtin_code=old, builtin_code=type, version=version
        )
        codes: list[FlatTable] = self.model.operator_codes
        if code not in codes:
            codes.append(code)
        return codes.index(code)

    def add_buffer(self, values: Array) -> int:
        data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        self.model.buffers.append(self.schema.new("Buffer", data=data))
        return len(self.model.buffers) - 1


def load_document(path: Path) -> TfliteDocument:
    """Parse the file and check its indices. The weights stay mapped, wherever they lie."""
    format = detect(path)
    with reading(path):
        data = mapped(path)
        document = TfliteDocument(
            format, unpack(data, schema_of(format), "Model", Tally(path)), (path,)
        )
        for table in _structure(document.model):
            for name in _NEVER_NONE[table.table_name]:
                setattr(table, name, getattr(table, name) or [])
        _gather_appended(document.model, data)
        _gather_external(document, path)
        _check_indices(document.model)
    return document


def save_document(document: TfliteDocument, path: Path, append_buffers: bool | None = None) -> None:
    """Write a model. Buffers go after the flatbuffer if asked, or if they would not fit inside."""
    identifier, model = IDENTIFIERS[document.format], copy(document.model)
    contents = [() if buffer.data is None else buffer.data for buffer in model.buffers]
    if append_buffers is None:
        append_buffers = sum(map(len, contents)) > _INSIDE_LIMIT
    if not append_buffers:
        path.write_bytes(pack(model, document.schema, identifier))
        return
    # The flatbuffer is as long with any other offsets, so packing it once tells where it ends.
    model.buffers = [
        document.schema.new("Buffer", offset=min(len(content), 1), size=len(content))
        for content in contents
    ]
    end = len(pack(model, document.schema, identifier))
    with path.open("wb") as file:
        for buffer, data in zip(model.buffers, contents, strict=True):
            if buffer.size:
                buffer.offset = end + -end % ALIGNMENT
                file.seek(buffer.offset)
                end = buffer.offset + file.write(np.asarray(data).data)
        file.seek(0)
        file.write(pack(model, document.schema, identifier))


def options_of(operator: FlatTable) -> FlatTable | None:
    """Return an operator's builtin options, from whichever of the schema's unions holds them."""
    options: FlatTable | None = operator.builtin_options or operator.builtin_options_2
    return options


def subgraph_fields(operator: FlatTable) -> dict[str, Any]:
    """Return the options that name subgraphs. Each is an index, or a list of them."""
    options = options_of(operator)
    return {
        name: value
        for name, value in (vars(options) if options else {}).items()
        if ("subgraph" in name or name == "called_computations") and value is not None
    }


def subgraphs_of(operator: FlatTable) -> list[int]:
    """List the indices of the subgraphs that an operator calls."""
    return [int(index) for value in subgraph_fields(operator).values() for index in np.ravel(value)]


def _structure(model: FlatTable) -> Iterator[FlatTable]:
    """Yield the tables that make up the model's structure."""
    yield model
    yield from model.signature_defs
    for subgraph in model.subgraphs:
        yield subgraph
        yield from subgraph.operators


def _gather_appended(model: FlatTable, data: Array) -> None:
    """Map the data that a large model keeps after its flatbuffer. An offset of 1 means none."""
    for buffer in model.buffers:
        if buffer.offset > 1:
            buffer.data = part_of(data, buffer.offset, buffer.size)
        buffer.offset = buffer.size = 0
    for operator in (inner for subgraph in model.subgraphs for inner in subgraph.operators):
        start, size = operator.large_custom_options_offset, operator.large_custom_options_size
        if start > 1:
            operator.custom_options = part_of(data, start, size)
        operator.large_custom_options_offset = operator.large_custom_options_size = 0


def _gather_external(document: TfliteDocument, path: Path) -> None:
    """Map the tensors whose data lies in separate files."""
    model = document.model
    if not getattr(model, "external_buffers", None):
        return

    @cache
    def group(index: int) -> Array:
        document.files += (find_beside(path, model.external_buffer_groups[index].name),)
        return mapped(document.files[-1])

    buffers = {
        buffer.id: document.add_buffer(part_of(group(buffer.group), buffer.offset, buffer.length))
        for buffer in model.external_buffers
    }
    for tensor in (inner for subgraph in model.subgraphs for inner in subgraph.tensors):
        if tensor.external_buffer:
            tensor.buffer, tensor.external_buffer = buffers[tensor.external_buffer], 0
    model.external_buffers = model.external_buffer_groups = None


def _check_indices(model: FlatTable) -> None:
    """Refuse a model that refers to a subgraph, buffer, tensor or code that it does not have."""

    def check(what: str, indices: list[int], among: list[FlatTable], lowest: int = 0) -> None:
        for index in indices:
            if not lowest <= index < len(among):
                raise ValueError(f"it refers to {what} {index}, but has {len(among)}")

    check(
        "subgraph", [0, *(entry.subgraph_index for entry in model.signature_defs)], model.subgraphs
    )
    check("buffer", [entry.buffer for entry in model.metadata], model.buffers)
    for signature in model.signature_defs:
        mapped_tensors = [port.tensor_index for port in signature.inputs + signature.outputs]
        check("tensor", mapped_tensors, model.subgraphs[signature.subgraph_index].tensors)
    for subgraph in model.subgraphs:
        check(
            "buffer", [tensor.buffer for tensor in subgraph.tensors if tensor.buffer], model.buffers
        )
        check("tensor", subgraph.inputs + subgraph.outputs, subgraph.tensors)
        for operator in subgraph.operators:
            check("operator code", [operator.opcode_index], model.operator_codes)
            check("subgraph", subgraphs_of(operator), model.subgraphs)
            used = operator.inputs + operator.outputs + (operator.intermediates or [])
            check("tensor", used, subgraph.tensors, lowest=-1)
