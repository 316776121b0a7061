"""One IR file of a generative model. The runtime fuses its attention and norms by itself."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import ml_dtypes
import numpy as np

from narrowgauge.formats.generative import (
    LEAST_WIDTH,
    Encoder,
    Matrix,
    encoded_alike,
    joined,
    matrix_key,
)
from narrowgauge.formats.limits import reading
from narrowgauge.formats.openvino.document import (
    End,
    Network,
    data_of,
    id_of,
    load_document,
    save_document,
)
from narrowgauge.formats.openvino.elements import type_name_of, values_of
from narrowgauge.formats.openvino.quantizing.editor import Editor
from narrowgauge.graph.tensor import Array
from narrowgauge.quantize.folder_plan import Encoded, FolderPlan

_FLOATS = ("f32", "f16", "bf16")


class IrPart:
    rewrites = ()

    def __init__(self, path: Path) -> None:
        self._document = load_document(path)
        self.files = self._document.files
        with reading(path):
            self._network = Network(self._document.root)
        ports = self._document.root.iterfind("layers/layer/output/port")
        self.port_names = {name for port in ports for name in port.get("names", "").split(",")}

    @cached_property
    def _found(self) -> dict[int, Matrix]:
        with reading(self.files[0]):
            return dict(self._find())

    @property
    def matrices(self) -> list[Matrix]:
        return list(self._found.values())

    def write(self, path: Path, plan: FolderPlan, encoder: Encoder, is_trial: bool) -> None:
        editor = Editor(self._document)
        # The runtime fails to load a Split in what fills the cache of an encoder's states.
        may_join = "encoder_hidden_states" not in self.port_names
        for group in encoded_alike(self._found.items(), encoder):
            layer, first = next(iter(group.items()))
            matrix = self._found[layer]
            if matrix.is_embedding:
                table = _decompressed(editor, matrix.name, first)
                _use_table(editor, layer, table, first.smoothing)
                continue
            source = editor.network.sources[editor.target(layer, 0)]
            if first.smoothing is not None:
                source = _divided(editor, source, first.smoothing, matrix.name)
            for some in [group] if may_join else ({at: each} for at, each in group.items()):
                _multiply(editor, source, some, self._found[next(iter(some))].name)
        save_document(editor.finish(), path)

    def write_probe(
        self,
        path: Path,
        rewrites: Sequence[str],
        taps: Mapping[str, str],
        offsets: Mapping[str, str],
    ) -> None:
        editor, left, unused = Editor(self._document), dict(taps), dict(offsets)
        for layer, matrix in self._found.items():
            if name := left.pop(matrix.key, None):
                read = editor.network.sources[editor.target(layer, matrix.is_embedding)]
                kind = "INT64" if matrix.is_embedding else "FLOAT32"
                editor.add_result(editor.convert(read, f"{name}/copy", kind), name)
            if name := unused.pop(matrix.key, None):
                result = editor.output(layer)
                sizes, shape = [-1, matrix.outputs], f"?,{matrix.outputs}"
                port = editor.add("Parameter", name, [], sizes, shape=shape, element_type="f32")
                editor.network.port(port).set("names", name)
                editor.hand_over(result, editor.add("Add", f"{name}/sum", [result, port]))
        save_document(editor.finish(), path)

    def _find(self) -> Iterator[tuple[int, Matrix]]:
        for layer in self._network.in_order():
            kind, options = layer.get("type"), data_of(layer)
            if kind not in ("MatMul", "Gather") or options.get("transpose_a") == "true":
                continue
            inputs, is_embedding = self._network.inputs_of(layer), kind == "Gather"
            stored = self._constant(inputs[not is_embedding], _FLOATS)
            if stored is None or stored.ndim != 2 or min(stored.shape) < LEAST_WIDTH:
                continue
            if is_embedding and np.any(self._constant(inputs[2], ("i32", "i64")) != 0):
                continue
            rows = stored if is_embedding or options.get("transpose_b") == "true" else stored.T
            name, key = layer.get("name", kind), matrix_key(stored, is_embedding)
            yield id_of(layer), Matrix(name, key, rows, inputs[is_embedding], is_embedding)

    def _constant(self, end: End, types: Sequence[str]) -> Array | None:
        """Also behind the Convert of weights that are stored in 16 bits."""
        layer = self._network.layers[end[0]]
        if layer.get("type") == "Convert":
            return self._constant(self._network.inputs_of(layer)[0], types)
        options = data_of(layer)
        if layer.get("type") != "Const" or options.get("element_type") not in types:
            return None
        shape = tuple(int(size) for size in options["shape"].split(",") if size.strip())
        kind, data = options["element_type"], self._document.constants[layer]
        return values_of(data, type_name_of(kind), shape)


def _decompressed(editor: Editor, name: str, encoded: Encoded) -> End:
    """The chain that the plug-ins fold into their kernels."""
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


def _multiply(editor: Editor, source: End, group: Mapping[int, Encoded], name: str) -> None:
    """One product takes the place of these layers."""
    weights = _decompressed(editor, name, joined(list(group.values())))
    widths = {layer: len(each.integers) for layer, each in group.items()}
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


def _divided(editor: Editor, source: End, smoothing: Array, name: str) -> End:
    factors = editor.constant(f"{name}/smoothing", 1 / smoothing)
    return editor.add("Multiply", f"{name}/smoothed", [source, factors])


def _use_table(editor: Editor, gather: int, table: End, smoothing: Array | None) -> None:
    """Whatever asks the float table for its shape would keep it in the file."""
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
