"""Reads and writes one IR file of a generative model.

There are no fusions to make here, since the runtime fuses attention and norms by itself.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import Element

import ml_dtypes
import numpy as np

from narrowgauge.formats.generative import (
    ENCODER_STATES,
    FLOAT_TYPES,
    LEAST_WIDTH,
    Encoder,
    Matrix,
    StoredMatrix,
    computed_from_encoder_alone,
    encoded_alike,
    is_weight_matrix,
    joined,
    matrix_key,
    weights_digest,
)
from narrowgauge.formats.limits import reading
from narrowgauge.formats.openvino.document import (
    End,
    IrDocument,
    IrGraph,
    data_of,
    id_of,
    load_document,
    outputs_of,
    save_document,
    subgraphs_of,
)
from narrowgauge.formats.openvino.elements import PRECISIONS, type_name_of, values_of
from narrowgauge.formats.openvino.quantizing.canonical import IrEditor
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.graph.tensor import Array
from narrowgauge.passes.trimming import FEATURES, trim_audio
from narrowgauge.platforms.encodings import INT8_CHANNELS
from narrowgauge.quantize.folder_plan import AudioTrim, Encoded, FolderPlan

_FLOATS = ("f32", "f16", "bf16")
_PRODUCTS = ("MatMul", "Einsum")
# Weights are still weights after these, which take them as their first input.
_REARRANGING = (
    *("Convert", "ConvertLike", "FakeQuantize", "Transpose", "Reshape", "Squeeze", "Unsqueeze"),
    *("Broadcast", "Tile", "Slice", "StridedSlice", "Split", "VariadicSplit"),
)
_SCALING = ("Multiply", "Divide", "Add", "Subtract")

Origins: TypeAlias = dict[End, list[Element]]
"""Maps each output that is a rearranged or decompressed constant to its Const layers."""


class IrPart:
    """Implements `Part` for an IR file."""

    fusions = ()

    def __init__(self, path: Path) -> None:
        self._document = load_document(path)
        self.files = self._document.files
        with reading(path):
            self._network = IrGraph(self._document.root)
        ports = self._document.root.iterfind("layers/layer/output/port")
        self.port_names = {name for port in ports for name in port.get("names", "").split(",")}
        self._digests: dict[Element, str] = {}

    @cached_property
    def _matrices(self) -> dict[int, Matrix]:
        with reading(self.files[0]):
            return dict(self._find_matrices())

    @property
    def matrices(self) -> list[Matrix]:
        return list(self._matrices.values())

    def stored_matrices(self, first_step_only: bool) -> list[StoredMatrix]:
        """List the same for every step, since an IR has no branch for its KV cache."""
        with reading(self.files[0]):
            uses = [
                self._described(network, layer, slot, constant)
                for network, layer, slot, constant in _constant_operands(self._network, {})
                if is_weight_matrix(_element_type(constant), _shape(constant))
            ]
        multiplied = {matrix.digest for matrix in uses if not matrix.is_embedding}
        # A Gather that only picks an expert from a stack is listed with its MatMul.
        return [
            matrix
            for matrix in uses
            if not (matrix.is_embedding and len(matrix.shape) > 2 and matrix.digest in multiplied)
        ]

    def _described(
        self, network: IrGraph, layer: Element, slot: int, constant: Element
    ) -> StoredMatrix:
        """Describe how a layer's constant operand is stored."""
        storage, shape = _element_type(constant), _shape(constant)
        operand_rank = len(network.port(network.inputs_of(layer)[slot]).findall("dim"))
        if storage not in FLOAT_TYPES and (len(shape), operand_rank) == (3, 2):
            storage, shape = f"{storage}-blocks", (shape[0], math.prod(shape[1:]))
        elif storage == "int8" and len(shape) == 2:
            storage = INT8_CHANNELS.name
        return StoredMatrix(
            name=layer.get("name", layer.attrib["type"]),
            digest=self._digest(constant),
            shape=shape,
            storage=storage,
            is_embedding=layer.get("type") == "Gather",
            is_in_subgraph=network is not self._network,
        )

    def write(self, path: Path, plan: FolderPlan, encoder: Encoder, is_trial: bool) -> None:
        editor = LayerEditor(self._document)
        # The runtime fails to load a Split in what fills the cache of an encoder's states.
        may_join = ENCODER_STATES not in self.port_names
        for group in encoded_alike(self._matrices.items(), encoder):
            layer, first = next(iter(group.items()))
            matrix = self._matrices[layer]
            for member in group:
                _compute_in_float32(editor, member)
            if matrix.is_embedding:
                table = _decompressed(editor, matrix.name, first)
                _use_table(editor, layer, table, first.smoothing)
                continue
            source = editor.network.sources[editor.target(layer, 0)]
            source = _converted(editor, source, "FLOAT32", f"{matrix.name}/float32")
            if first.smoothing is not None:
                source = _divided(editor, source, first.smoothing, matrix.name)
            for some in (
                [group]
                if may_join
                else ({position: encoded} for position, encoded in group.items())
            ):
                _multiply(editor, source, some, self._matrices[next(iter(some))].name)
        save_document(self._trimmed(editor.finish(), plan.trim), path)

    def write_probe(
        self,
        path: Path,
        plan: FolderPlan,
        taps: Mapping[str, str],
        offsets: Mapping[str, str],
    ) -> None:
        editor, left, unused = LayerEditor(self._document), dict(taps), dict(offsets)
        for layer, matrix in self._matrices.items():
            if name := left.pop(matrix.key, None):
                read = editor.network.sources[editor.target(layer, matrix.is_embedding)]
                kind = "INT64" if matrix.is_embedding else "FLOAT32"
                editor.add_result(editor.convert(read, f"{name}/copy", kind), name)
            if name := unused.pop(matrix.key, None):
                result = editor.output(layer)
                sizes, shape = [-1, matrix.outputs], f"?,{matrix.outputs}"
                port = editor.add("Parameter", name, [], sizes, shape=shape, element_type="f32")
                editor.network.port(port).set("names", name)
                own_type = _type_of(editor, result)
                offset = _converted(editor, port, own_type, f"{name}/converted")
                total = editor.add(
                    "Add", f"{name}/sum", [result, offset], None, PRECISIONS[own_type]
                )
                editor.hand_over(result, total)
        save_document(self._trimmed(editor.finish(), plan.trim), path)

    def _trimmed(self, document: IrDocument, trim: AudioTrim | None) -> IrDocument:
        """Make a speech encoder skip its padding. The runtime infers the new shapes by itself."""
        if trim is None or FEATURES not in self.port_names:
            return document
        trim_audio(editor := IrEditor(Prepared(document)), trim)
        return editor.edited.finish()

    def _find_matrices(self) -> Iterator[tuple[int, Matrix]]:
        """Yield each matrix that can be encoded, with the id of the layer that uses it."""
        layers = self._network.in_order()
        from_encoder = _computed_from_encoder_alone(self._network, layers)
        for layer in layers:
            kind, options = layer.get("type"), data_of(layer)
            if kind not in ("MatMul", "Gather") or options.get("transpose_a") == "true":
                continue
            inputs, is_embedding = self._network.inputs_of(layer), kind == "Gather"
            constant = self._constant(inputs[not is_embedding], _FLOATS)
            if constant is None or len(shape := _shape(constant)) != 2 or min(shape) < LEAST_WIDTH:
                continue
            if is_embedding:
                axis = self._constant(inputs[2], ("i32", "i64"))
                if axis is None or self._values(axis).any():
                    continue
            stored, source = self._values(constant), inputs[is_embedding]
            rows = stored if is_embedding or options.get("transpose_b") == "true" else stored.T
            name, key = layer.get("name", kind), matrix_key(self._digest(constant), is_embedding)
            yield (
                id_of(layer),
                Matrix(name, key, rows, source, is_embedding, source in from_encoder),
            )

    def _constant(self, end: End, types: Sequence[str]) -> Element | None:
        """Find an operand's Const of one of these types, also behind a Convert from 16 bits."""
        layer = self._network.layers[end[0]]
        if layer.get("type") == "Convert":
            return self._constant(self._network.inputs_of(layer)[0], types)
        is_wanted = layer.get("type") == "Const" and data_of(layer).get("element_type") in types
        return layer if is_wanted else None

    def _values(self, constant: Element) -> Array:
        type_name = type_name_of(data_of(constant)["element_type"])
        return values_of(self._document.constants[constant], type_name, _shape(constant))

    def _digest(self, constant: Element) -> str:
        if constant not in self._digests:
            self._digests[constant] = weights_digest(self._values(constant))
        return self._digests[constant]


def _shape(constant: Element) -> tuple[int, ...]:
    return tuple(int(size) for size in data_of(constant)["shape"].split(",") if size.strip())


def _element_type(constant: Element) -> str:
    return type_name_of(data_of(constant).get("element_type")).lower()


def _computed_from_encoder_alone(network: IrGraph, layers: Sequence[Element]) -> set[End]:
    """Find the outputs that depend only on the encoder's states."""
    ports = {
        name: end
        for layer in layers
        if layer.get("type") == "Parameter"
        for end, port in outputs_of(layer).items()
        for name in port.get("names", "").split(",")
    }
    operators = (
        (network.inputs_of(layer), list(outputs_of(layer)))
        for layer in layers
        if layer.get("type") != "ShapeOf"
    )
    return computed_from_encoder_alone(ports, operators)


def _constant_operands(
    network: IrGraph, origins: Origins
) -> Iterator[tuple[IrGraph, Element, int, Element]]:
    """Yield each product or lookup that reads a constant, with the input's slot and the Const.

    Subgraphs are included. `origins` holds what a subgraph's Parameters receive, and is added to.
    """
    for layer in network.in_order():
        kind = layer.get("type")
        operands = [origins.get(end, []) for end in network.inputs_of(layer)]
        if kind in (*_PRODUCTS, "Gather"):
            for slot, constants in enumerate(operands[:1] if kind == "Gather" else operands):
                yield from ((network, layer, slot, constant) for constant in constants)
        origins.update(dict.fromkeys(outputs_of(layer), _passed_on_by(layer, operands)))
        for subgraph in subgraphs_of(layer):
            inner = IrGraph(subgraph)
            yield from _constant_operands(inner, _passed_into(inner, layer, operands))


def _passed_on_by(layer: Element, operands: Sequence[list[Element]]) -> list[Element]:
    """Give the Const layers behind a layer's outputs, from those behind each of its inputs."""
    kind = layer.get("type")
    if kind == "Const":
        return [layer]
    if kind in _REARRANGING:
        return operands[0]
    if kind == "Gather":  # a part of a stack is a matrix, but a row of a table is not
        is_stack = len(layer.findall("input/port")[0].findall("dim")) > 2
        return operands[0] if is_stack else []
    if kind not in (*_SCALING, "Concat") or not all(operands):
        return []
    constants = [constant for operand in operands for constant in operand]
    if kind == "Concat":
        return constants
    # The smaller one is a scale or an offset.
    return [max(constants, key=lambda constant: math.prod(_shape(constant)))]


def _passed_into(subgraph: IrGraph, layer: Element, operands: Sequence[list[Element]]) -> Origins:
    """Give the constants that a subgraph's Parameters receive. A loop's state is not constant."""
    by_port = dict(zip(map(id_of, layer.iterfind("input/port")), operands, strict=True))
    states = {edge.get("to-layer") for edge in layer.iterfind("back_edges/edge")}
    origins: Origins = {}
    for entry in layer.iterfind(f"{subgraph.element.tag.replace('body', 'port_map')}/input"):
        if entry.get("internal_layer_id") not in states:
            parameter = subgraph.layers[int(entry.attrib["internal_layer_id"])]
            constants = by_port.get(int(entry.attrib["external_port_id"]), [])
            origins.update(dict.fromkeys(outputs_of(parameter), constants))
    return origins


def _type_of(editor: LayerEditor, end: End) -> str:
    """Name the float type of an output. A file that does not say computes in float32."""
    type_name = type_name_of(editor.network.port(end).get("precision"))
    return "FLOAT32" if type_name == "UNKNOWN" else type_name


def _converted(editor: LayerEditor, source: End, type_name: str, name: str) -> End:
    is_already = _type_of(editor, source) == type_name
    return source if is_already else editor.convert(source, name, type_name)


def _compute_in_float32(editor: LayerEditor, layer: int) -> None:
    """Declare a 16-bit layer's result as float32, and convert it back for its readers.

    Decompressed weights are float32, and all operands of a layer must be of one type.
    """
    result = editor.output(layer)
    if (own_type := _type_of(editor, result)) != "FLOAT32":
        editor.network.port(result).set("precision", PRECISIONS["FLOAT32"])
        name = f"{editor.network.layers[layer].get('name')}/{own_type.lower()}"
        editor.hand_over(result, editor.convert(result, name, own_type))


def _decompressed(editor: LayerEditor, name: str, encoded: Encoded) -> End:
    """Add the Const, Convert and Multiply that the plug-ins fold into their kernels."""
    whole, scales = encoded.integers, encoded.scales
    if encoded.encoding.blocks:
        whole, scales = whole.reshape(*scales.shape, -1), scales[..., None]
    if encoded.encoding.bits == 4:
        whole = whole.astype(ml_dtypes.int4)
    widened = editor.convert(editor.constant(f"{name}/integers", whole), f"{name}/widened")
    inputs = [widened, editor.constant(f"{name}/scales", scales)]
    weights = editor.add("Multiply", f"{name}/scaled", inputs)
    if not encoded.encoding.blocks:
        return weights
    shape = encoded.integers.shape
    inputs = [weights, editor.constant(f"{name}/shape", np.array(shape, np.int64))]
    return editor.add("Reshape", f"{name}/joined", inputs, shape, special_zero="false")


def _multiply(editor: LayerEditor, source: End, group: Mapping[int, Encoded], name: str) -> None:
    """Replace a group of MatMuls that read one input with a single one, and split its result."""
    weights = _decompressed(editor, name, joined(list(group.values())))
    widths = {layer: len(encoded.integers) for layer, encoded in group.items()}
    first, *others = widths
    if not others:
        editor.set_input(first, 0, source)
        editor.set_input(first, 1, weights)
        editor.set_option(first, "transpose_b", "true")
        return
    sizes = [*editor.sizes(editor.output(first))[:-1], str(sum(widths.values()))]
    whole = editor.add(
        "MatMul", f"{name}/all", [source, weights], sizes, transpose_a="false", transpose_b="true"
    )
    axis = editor.constant(f"{name}/axis", np.array(-1, np.int64))
    lengths = editor.constant(f"{name}/widths", np.array(list(widths.values()), np.int64))
    parts = [editor.add("VariadicSplit", f"{name}/parts", [whole, axis, lengths])]
    for _ in others:
        parts.append(editor.second_output(parts[-1], "FP32"))
    for (layer, width), part in zip(widths.items(), parts, strict=True):
        editor.resize(part, -1, width)
        editor.hand_over(editor.output(layer), part)


def _divided(editor: LayerEditor, source: End, smoothing: Array, name: str) -> End:
    factors = editor.constant(f"{name}/smoothing", 1 / smoothing)
    return editor.add("Multiply", f"{name}/smoothed", [source, factors])


def _use_table(editor: LayerEditor, gather: int, table: End, smoothing: Array | None) -> None:
    """Point a Gather at an encoded embedding, and every ShapeOf that would keep the float one."""
    old = editor.network.sources[editor.target(gather, 0)]
    for reader, _ in editor.readers(old):
        if editor.type_of(reader) == "ShapeOf":
            is_narrow = data_of(editor.network.layers[reader]).get("output_type") == "i32"
            sizes = np.array(list(map(int, editor.sizes(old))), np.int32 if is_narrow else np.int64)
            editor.hand_over(editor.output(reader), editor.constant(f"shape{reader}", sizes))
    editor.set_input(gather, 0, table)
    if smoothing is not None:
        rows = editor.output(gather)
        editor.hand_over(rows, _divided(editor, rows, smoothing, f"embedding{gather}"))
