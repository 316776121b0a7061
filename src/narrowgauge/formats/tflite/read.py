"""Presents a TFLite or circle model as a neutral Graph."""

import struct
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from narrowgauge.formats.sizing import InputShapes, settle
from narrowgauge.formats.tflite.document import TfliteDocument, options_of, subgraphs_of
from narrowgauge.formats.tflite.flatbuffer import FlatTable
from narrowgauge.formats.tflite.operator_table import STATEFUL, layer_of
from narrowgauge.formats.tflite.shapes import RULES
from narrowgauge.formats.tflite.values import is_compressed, values_of
from narrowgauge.graph import Graph, Kind, Operator, Port, Quantization, Signature, Subgraph, Tensor
from narrowgauge.graph.elements import byte_size, checked_shape
from narrowgauge.graph.layers import described
from narrowgauge.graph.naming import distinct_names, unique_names
from narrowgauge.graph.tensor import Array

_LONGEST_TEXT = 256
_LOOKUP_TABLES = "COMPRESSION_METADATA"  # TFLite Micro then stores indices in place of weights

_SHOWN_BYTES = 64
_MOST_VALUES = 10_000  # a flexbuffer's offsets may share a target, and so unfold without end


def graph_of(document: TfliteDocument, input_shapes: InputShapes = None) -> Graph:
    """Build the Graph, whose subgraphs, operators and tensors keep the file's indices."""
    model = document.model
    subgraphs = tuple(_subgraph(document, index) for index in range(len(model.subgraphs)))
    signatures = tuple(
        Signature(
            signature.signature_key or "",
            signature.subgraph_index,
            {entry.name or "": entry.tensor_index for entry in signature.inputs},
            {entry.name or "": entry.tensor_index for entry in signature.outputs},
        )
        for signature in model.signature_defs
    )
    graph = Graph(document.format, subgraphs, signatures=signatures, metadata=_metadata(model))
    main = graph.main
    first = min(
        signatures, key=lambda signature: signature.subgraph, default=Signature("", 0, {}, {})
    )
    graph = replace(
        graph,
        inputs=_ports(
            main, main.inputs, {position: name for name, position in first.inputs.items()}
        ),
        outputs=_ports(
            main, main.outputs, {position: name for name, position in first.outputs.items()}
        ),
    )
    return settle(graph, input_shapes, RULES, layer_of)


def _ports(main: Subgraph, indices: tuple[int, ...], signed: dict[int, str]) -> tuple[Port, ...]:
    """Describe a subgraph's inputs or outputs, under the signature's names where it has them."""
    names = distinct_names(main)
    return tuple(
        main.tensors[position].as_port(signed.get(position) or names[position])
        for position in indices
    )


def _metadata(model: FlatTable) -> dict[str, str]:
    """Collect the model's metadata. An entry that is not short text is shown by its size."""
    metadata = {"description": model.description} if model.description else {}
    for entry in model.metadata:
        data = model.buffers[entry.buffer].data
        size = 0 if data is None else data.size
        raw = data.tobytes().rstrip(b"\0") if 0 < size <= _LONGEST_TEXT else b""
        text = raw.decode(errors="surrogateescape")
        metadata[entry.name or ""] = text if text and text.isprintable() else f"{size} bytes"
    return metadata


def _subgraph(document: TfliteDocument, index: int) -> Subgraph:
    """Describe one of the file's subgraphs."""
    table = document.model.subgraphs[index]
    written = {
        *table.inputs,
        *(out for operator_table in table.operators for out in operator_table.outputs),
    }
    tensors = tuple(
        _tensor(document.model, tensor_index, tensor, tensor_index in written)
        for tensor_index, tensor in enumerate(table.tensors)
    )
    types = [document.type_of(operator_table) for operator_table in table.operators]
    firsts = [(*operator_table.outputs, -1)[0] for operator_table in table.operators]
    names = unique_names(
        [tensors[first].tensor_name if first >= 0 else "" for first in firsts], types
    )
    operators = []
    for position, (operator_table, type, name) in enumerate(
        zip(table.operators, types, names, strict=True)
    ):
        code = document.model.operator_codes[operator_table.opcode_index]
        operator = Operator(
            index=position,
            name=name,
            type=code.custom_code or type if type == "CUSTOM" else type,
            kind=Kind.OTHER,
            inputs=tuple(operator_table.inputs),
            outputs=tuple(operator_table.outputs),
            options=_plain_options(document, operator_table),
            version=code.version,
            is_custom=type == "CUSTOM",
            is_stateful=type in STATEFUL,
            subgraphs=tuple(subgraphs_of(operator_table)),
            setting_slots=(0,) if type in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE") else (),
        )
        operators.append(described(operator, tensors, layer_of))
    inputs = tuple(
        tensor_index for tensor_index in table.inputs if not tensors[tensor_index].is_constant
    )
    return Subgraph(
        index, table.name or "", tensors, tuple(operators), inputs, tuple(table.outputs)
    )


def _tensor(model: FlatTable, index: int, table: FlatTable, is_written: bool) -> Tensor:
    """Describe one tensor, and check that a constant's data fills its shape."""
    type_name = table.type if isinstance(table.type, str) else f"TYPE_{table.type}"
    stored = checked_shape(table.shape or ())
    shape = checked_shape(table.shape_signature) if table.shape_signature else stored
    size = byte_size(type_name, stored)
    data = model.buffers[table.buffer].data if table.buffer else None
    if data is None or data.size == 0:
        data = np.empty(0, np.uint8) if 0 in stored and not is_written else None
    elif size is None or table.sparsity is not None or is_compressed(table):
        size = data.size
    elif data.size < size and not any(entry.name == _LOOKUP_TABLES for entry in model.metadata):
        raise ValueError(f"tensor {index} needs {size} bytes, but has {data.size}")
    return Tensor(
        index,
        table.name or "",
        type_name,
        shape if data is None else stored,
        size if data is None or size is None else min(size, data.size),
        table.buffer,
        _quantization(table.quantization),
        None if data is None else partial(values_of, table, data),
        is_variable=table.is_variable,
        is_sparse=table.sparsity is not None,
        assumed_shape=stored if data is None and stored != shape else None,
    )


def _quantization(table: FlatTable | None) -> Quantization | None:
    """Read a tensor's scales and zero points, if it has any."""
    if table is None or table.scale is None or len(table.scale) == 0:
        return None
    scales = tuple(map(float, table.scale))
    zeros = () if table.zero_point is None else tuple(map(int, table.zero_point))
    if len(zeros) <= 1:
        zeros = (zeros or (0,)) * len(scales)
    return Quantization(scales, zeros, table.quantized_dimension if len(scales) > 1 else None)


def _plain_options(document: TfliteDocument, operator: FlatTable) -> dict[str, Any]:
    """Return an operator's builtin or custom options as plain data."""
    options = options_of(operator)
    plain: dict[str, Any] = {}
    for name, field in document.schema.tables[options.table_name].items() if options else ():
        value = getattr(options, name)
        if field.is_vector and field.type == "uint8" and value is not None:
            value = _flexible(value)
        if value is not None:
            plain[name] = value.tolist() if isinstance(value, np.ndarray) else value
    if operator.custom_options is not None and operator.custom_options.size:
        custom = _flexible(operator.custom_options)
        plain |= custom if isinstance(custom, dict) else {"custom_options": custom}
    return plain


def _flexible(data: Array) -> Any:
    """Parse a flexbuffer map. A private layout, which some operators use, is shown as bytes."""
    from flatbuffers import flexbuffers

    remaining = _MOST_VALUES

    def plain(item: Any) -> Any:
        """Convert a flexbuffer value to plain data, within the limit on their number."""
        nonlocal remaining
        remaining -= 1
        if remaining < 0:
            raise ValueError("too many values")
        if item.IsMap:
            pairs = zip(elements(item.AsMap.Keys), elements(item.AsMap.Values), strict=True)
            return dict(pairs)
        if item.IsVector:
            return elements(item.AsVector)
        if item.IsTypedVector or item.IsFixedTypedVector:
            return elements(item.AsTypedVector if item.IsTypedVector else item.AsFixedTypedVector)
        if item.IsBlob:
            return _described(item.AsBlob)
        if item.IsString and len(text := item.AsStringBytes) > 16 * _SHOWN_BYTES:
            return _described(text)
        return item.Value

    def elements(vector: Any) -> list[Any]:
        return [plain(vector[index]) for index in range(len(vector))]

    if data.size >= 3 and data[-2] >> 2 == flexbuffers.Type.MAP:
        try:
            return plain(flexbuffers.GetRoot(data.tobytes()))
        except (ArithmeticError, LookupError, RecursionError, TypeError, ValueError, struct.error):
            pass
    return _described(data.data)


def _described(data: bytes | memoryview) -> str:
    return f"0x{data.hex()}" if len(data) <= _SHOWN_BYTES else f"{len(data)} bytes"
