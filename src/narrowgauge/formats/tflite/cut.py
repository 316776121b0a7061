"""Cuts a part out of a TFLite or circle model."""

from collections.abc import Callable, Iterable, Sequence
from copy import copy
from functools import cache
from itertools import islice
from pathlib import Path

from narrowgauge.formats.limits import reading
from narrowgauge.formats.tflite.circle import as_tflite
from narrowgauge.formats.tflite.document import (
    IDENTIFIERS,
    TfliteDocument,
    load_document,
    subgraph_fields,
    subgraphs_of,
)
from narrowgauge.formats.tflite.flatbuffer import FlatTable, changed, pack
from narrowgauge.formats.tflite.read import graph_of
from narrowgauge.graph import Graph
from narrowgauge.graph.cut import Cut
from narrowgauge.graph.naming import distinct_names

# Metadata that goes by the whole model's tensors or operators, and would be wrong for a part.
_STALE_METADATA = {
    "OfflineMemoryAllocation",
    "ONE_execution_plan_table",
    "ONE_op_table",
    "ONE_source_table",
    "TFLITE_METADATA",
    "model_control_dependencies",
}


class _Renumbering(dict[int, int]):
    """Numbers things in the order in which they are first asked for."""

    def __missing__(self, old: int) -> int:
        return old if old < 0 else self.setdefault(old, len(self))

    def all(self, olds: Iterable[int]) -> list[int]:
        return [self[old] for old in olds]

    def after(self, count: int) -> list[int]:
        """List what was asked for after the first `count` things, without going over those."""
        return list(islice(reversed(self), len(self) - count))[::-1]


def cutting(document: TfliteDocument, graph: Graph) -> Callable[[Cut], TfliteDocument]:
    """Return a function that makes any cut as a new document, which shares the weights.

    The tensors are named once, since `compare` and a profile cut out every layer.
    """

    @cache
    def names(subgraph: int) -> list[str]:
        return distinct_names(graph.subgraphs[subgraph])

    return lambda cut: _cut_document(document, names(cut.subgraph), cut)


def _cut_document(document: TfliteDocument, names: Sequence[str], cut: Cut) -> TfliteDocument:
    """Build a model of the cut's operators, and of the subgraphs and buffers that they use."""
    source, model = document.model, copy(document.model)
    main, tensors = _cut_subgraph(source.subgraphs[cut.subgraph], names, cut)
    # The cut becomes subgraph 0 under a key of its own, since an operator may also call its source.
    subgraphs = _Renumbering({len(source.subgraphs): 0})
    codes, buffers = _Renumbering(), _Renumbering({0: 0})
    model.subgraphs = [main]
    for subgraph in model.subgraphs:
        subgraph.operators = [
            _relinked(operator, codes, subgraphs) for operator in subgraph.operators
        ]
        subgraph.tensors = [
            changed(tensor, buffer=buffers[tensor.buffer]) for tensor in subgraph.tensors
        ]
        model.subgraphs += [
            copy(source.subgraphs[old]) for old in subgraphs.after(len(model.subgraphs))
        ]
    model.metadata = [
        changed(entry, buffer=buffers[entry.buffer])
        for entry in source.metadata
        if entry.name not in _STALE_METADATA
    ]
    model.metadata_buffer = None
    model.operator_codes = [source.operator_codes[old] for old in codes]
    model.buffers = [
        source.buffers[old] if old else document.schema.new("Buffer") for old in buffers
    ]
    model.signature_defs = [
        changed(
            signature,
            subgraph_index=0,
            inputs=[
                changed(port, tensor_index=tensors[port.tensor_index]) for port in signature.inputs
            ],
            outputs=[
                changed(output, tensor_index=tensors[output.tensor_index])
                for output in signature.outputs
            ],
        )
        for signature in source.signature_defs
        if _still_holds(signature, cut)
    ]
    return TfliteDocument(document.format, model, document.files)


def open_pieces(path: Path) -> tuple[Graph, Callable[[Cut, Sequence[Sequence[int]]], bytes]]:
    """Return the Graph, and a function that packs a cut with given input shapes, for timing."""
    with reading(path):
        document = load_document(path)
        document = as_tflite(document) if document.format == "circle" else document
        graph = graph_of(document)
    cut_out = cutting(document, graph)

    def piece(cut: Cut, shapes: Sequence[Sequence[int]]) -> bytes:
        model = cut_out(cut).model
        main = model.subgraphs[0]
        model.subgraphs, model.metadata = [main], []  # on stand-in values, a loop might never end
        for index, shape in zip(main.inputs, shapes, strict=True):
            main.tensors[index].shape = list(shape)
        _forget_newer_fields(model)
        return bytes(pack(model, document.schema, IDENTIFIERS["tflite"]))

    return graph, piece


def _forget_newer_fields(item: object) -> None:
    """Allow tables with fields that our schema lacks to be packed, since a piece is only timed."""
    if isinstance(item, FlatTable):
        item.is_partial = False
        item = list(vars(item).values())
    for child in item if isinstance(item, list) else ():
        _forget_newer_fields(child)


def _still_holds(signature: FlatTable, cut: Cut) -> bool:
    ends = [{port.tensor_index for port in side} for side in (signature.inputs, signature.outputs)]
    return signature.subgraph_index == cut.subgraph and ends == [set(cut.inputs), set(cut.outputs)]


def _cut_subgraph(
    source: FlatTable, names: Sequence[str], cut: Cut
) -> tuple[FlatTable, _Renumbering]:
    """Build the cut's main subgraph, and return it with the new numbers of its tensors."""
    places = _Renumbering()
    inputs = places.all(cut.inputs)
    operators = [
        changed(
            operator,
            inputs=places.all(operator.inputs),
            outputs=places.all(operator.outputs),
            intermediates=operator.intermediates and places.all(operator.intermediates),
        )
        for operator in (source.operators[index] for index in cut.operators)
    ]
    outputs = places.all(cut.outputs)
    ends = {*cut.inputs, *cut.outputs}
    tensors: list[FlatTable] = []
    while pending := places.after(len(tensors)):  # block scales are tensors too
        for old in pending:
            tensor = _with_scale_tensors(source.tensors[old], places)
            tensors.append(changed(tensor, name=names[old]) if old in ends else tensor)
    main = changed(source, tensors=tensors, inputs=inputs, outputs=outputs, operators=operators)
    return main, places


def _with_scale_tensors(tensor: FlatTable, places: _Renumbering) -> FlatTable:
    """Renumber the tensors that hold a blockwise-quantized tensor's scales and zero points."""
    details = tensor.quantization and tensor.quantization.details
    if not hasattr(details, "scales"):
        return tensor
    details = changed(
        details, scales=places[details.scales], zero_points=places[details.zero_points]
    )
    return changed(tensor, quantization=changed(tensor.quantization, details=details))


def _relinked(operator: FlatTable, codes: _Renumbering, subgraphs: _Renumbering) -> FlatTable:
    """Renumber an operator's code and the subgraphs that it calls."""
    operator = changed(operator, opcode_index=codes[operator.opcode_index])
    if subgraphs_of(operator):
        moved = {
            name: subgraphs[value] if isinstance(value, int) else subgraphs.all(value)
            for name, value in subgraph_fields(operator).items()
        }
        union = "builtin_options" if operator.builtin_options else "builtin_options_2"
        setattr(operator, union, changed(getattr(operator, union), **moved))
    return operator
