"""Reads and writes one ONNX file of a generative model."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from narrowgauge.errors import ModelError
from narrowgauge.formats.generative import (
    LEAST_WIDTH,
    Encoder,
    Matrix,
    StoredMatrix,
    computed_from_encoder_alone,
    matrix_key,
    weights_digest,
)
from narrowgauge.formats.onnx.constants import captures_of, constant_of
from narrowgauge.formats.onnx.generative import inventory
from narrowgauge.formats.onnx.generative.attention import AttentionFuser
from narrowgauge.formats.onnx.generative.fusions import Fuser
from narrowgauge.formats.onnx.generative.operands import compute_type, weights_of
from narrowgauge.formats.onnx.generative.writer import MatrixWriter
from narrowgauge.formats.onnx.quantizing import opset
from narrowgauge.formats.onnx.quantizing.canonical import OnnxEditor
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    attribute,
    drop_unused,
    is_standard,
    name_of,
)
from narrowgauge.formats.onnx.read import inline_functions, load_model, name_nodes
from narrowgauge.formats.onnx.save import save_model
from narrowgauge.formats.onnx.weights import external_files, map_external_weights
from narrowgauge.passes.trimming import FEATURES, trim_audio
from narrowgauge.quantize.folder_plan import FUSE_ATTENTION, FUSE_NORMS, AudioTrim, FolderPlan

_AXES_AS_INPUTS, _FUSED, _FUSED_IR = 18, 23, 10
_OPEN_LENGTH = "encoded_positions"
_FUSED_OPERATORS = ("Attention", "RMSNormalization", "RotaryEmbedding")


class OnnxPart:
    """Implements `Part` for an ONNX file."""

    def __init__(self, path: Path) -> None:
        self._model = model = load_model(path)
        self.files = [path, *map(Path, sorted(external_files(model)))]
        map_external_weights(model)
        _read_copies_directly(model)
        self.port_names = set(map(name_of, (*model.graph.inputs, *model.graph.outputs)))
        self._digests: dict[int, tuple[str, ir.TensorProtocol]] = {}
        self._rewritten: dict[tuple[str, ...], ir.Model] = {}
        self._matched: set[str] = set()

    @cached_property
    def fusions(self) -> Collection[str]:
        with suppress(ModelError):  # its opset cannot be raised
            self._copy((FUSE_NORMS, FUSE_ATTENTION))
        return self._matched

    @cached_property
    def matrices(self) -> list[Matrix]:
        model = self._first_step(self._model.clone())
        from_encoder = _computed_from_encoder_alone(model)
        return [
            replace(matrix, reads_encoder_states=node.inputs[0] in from_encoder)
            for node, matrix in self._encodable(model)
        ]

    def stored_matrices(self, first_step_only: bool) -> list[StoredMatrix]:
        model = self._model.clone()
        if model.functions:
            inline_functions(model)
        if first_step_only:
            model = self._first_step(model)
        return list(inventory.stored_matrices(model, self._digest))

    def write(self, path: Path, plan: FolderPlan, encoder: Encoder, is_trial: bool) -> None:
        model = self._copy(plan.rewrites)
        MatrixWriter(model, plan.standard_operators).write(list(self._encodable(model)), encoder)
        drop_unused(model)
        model.graph.sort()
        self._trim(model, plan.trim)
        beside = (f"{path.name}_data", f"{path.name}.data")
        data = next((name for name in beside if self.files[0].with_name(name).exists()), "")
        # A file that is to be renamed cannot name another after itself.
        save_model(model, path, is_trial or (len(self.files) > 1 and not plan.platform), data)

    def write_probe(
        self,
        path: Path,
        plan: FolderPlan,
        taps: Mapping[str, str],
        offsets: Mapping[str, str],
    ) -> None:
        model = self._first_step(self._copy(plan.rewrites))
        editor, graph, left = ModelEditor(model), model.graph, dict(taps)
        ports: dict[str, ir.Value] = {}
        for node, matrix in list(self._encodable(model)):
            if node.graph is graph and (name := left.pop(matrix.key, None)):
                read = node.inputs[matrix.is_embedding]
                dtype = ir.DataType.INT64 if matrix.is_embedding else ir.DataType.FLOAT
                graph.outputs.append(editor.value(node, "Cast", [read], name, to=dtype))
                graph.outputs[-1].dtype = dtype
            if name := offsets.get(matrix.key):
                if name not in ports:
                    ports[name] = ir.val(name, ir.DataType.FLOAT, [None, matrix.outputs])
                    graph.inputs.append(ports[name])
                offset = ports[name]
                if (dtype := compute_type(node)) != ir.DataType.FLOAT:
                    offset = editor.value(node, "Cast", [offset], f"{name}/cast", to=dtype)
                add = editor.add(node, "Add", [node.outputs[0], offset], f"{name}/sum")
                editor.hand_over(node.outputs[0], add.outputs[0], spare=[add])
        drop_unused(model)
        graph.sort()
        self._trim(model, plan.trim)
        save_model(model, path, external=True)

    def _trim(self, model: ir.Model, trim: AudioTrim | None) -> None:
        """Make a speech encoder skip its padding. Its result then has an open length."""
        if trim is None or FEATURES not in self.port_names:
            return
        name_nodes(model)
        trim_audio(OnnxEditor(model), trim)
        model.graph.sort()
        drop_unused(model)
        for value in (output for node in model.graph for output in node.outputs):
            sizes = value.shape if value.is_graph_output() else None
            value.shape = sizes and ir.Shape(
                [_OPEN_LENGTH if size == trim.positions else size for size in sizes]
            )

    def _copy(self, rewrites: tuple[str, ...]) -> ir.Model:
        """Return a copy of the model with these fusions applied. Each set is applied only once."""
        if rewrites not in self._rewritten:
            is_old = self._model.opset_imports.get("", 0) < _AXES_AS_INPUTS
            has_rewrites = bool(rewrites)
            model = self._model
            model = (
                opset.raised(model, opset.FOUR_BITS) if is_old or has_rewrites else model.clone()
            )
            for name, fuser in ((FUSE_NORMS, Fuser), (FUSE_ATTENTION, AttentionFuser)):
                if name in rewrites:
                    nodes_before = set(model.graph.all_nodes())
                    fuser(model).run()
                    if not nodes_before.issuperset(model.graph.all_nodes()):
                        self._matched.add(name)
                    model.graph.sort()
                    drop_unused(model)
            # Older runtimes refuse this opset, so only a model that needs it declares it.
            if any(is_standard(node, *_FUSED_OPERATORS) for node in model.graph.all_nodes()):
                model.opset_imports[""] = max(model.opset_imports[""], _FUSED)
                model.ir_version = max(model.ir_version, _FUSED_IR)
            self._rewritten = {rewrites: model}
        return self._rewritten[rewrites].clone()

    def _first_step(self, model: ir.Model) -> ir.Model:
        """Reduce a merged decoder to the branch that has no KV cache to read."""
        for node in list(model.graph):
            if is_standard(node, "If") and name_of(node.inputs[0]) == "use_cache_branch":
                subgraph, editor = attribute(node, "else_branch"), ModelEditor(model)
                results, nodes = list(subgraph.outputs), list(subgraph)
                subgraph.outputs.clear()
                subgraph.remove(nodes)
                model.graph.insert_before(node, nodes)
                for value in list(subgraph.initializers.values()):
                    model.graph.register_initializer(subgraph.initializers.pop(value.name))
                for old, new in zip(node.outputs, results, strict=True):
                    editor.hand_over(old, new)
                model.graph.remove(node, safe=True)
        return model

    def _encodable(self, model: ir.Model) -> Iterator[tuple[ir.Node, Matrix]]:
        """Yield each operator whose weights the Writer can encode, with those weights."""
        for node in model.graph.all_nodes():
            weights = weights_of(node)
            if weights is None or min(weights.tensor.shape.numpy()) < LEAST_WIDTH:
                continue
            is_embedding = is_standard(node, "Gather")
            by_output = (
                is_embedding or bool(attribute(node, "transB", 0))
            ) != weights.is_transposed
            rows = weights.tensor.numpy() if by_output else weights.tensor.numpy().T
            key = matrix_key(self._digest(weights.tensor), is_embedding)
            source = node.graph, node.inputs[is_embedding]
            yield node, Matrix(node.name or node.op_type, key, rows, source, is_embedding)

    def _digest(self, tensor: ir.TensorProtocol) -> str:
        """Hash each tensor once, although all copies of the model share it."""
        if id(tensor) not in self._digests:
            # The tensor is kept, so that no other can get its id.
            self._digests[id(tensor)] = weights_digest(tensor.numpy()), tensor
        return self._digests[id(tensor)][0]


def _computed_from_encoder_alone(model: ir.Model) -> set[ir.Value | None]:
    """Find the values that depend only on the encoder's states."""
    ports: dict[str, ir.Value | None] = {name_of(port): port for port in model.graph.inputs}
    operators = (
        ([*node.inputs, *captures_of(node)], node.outputs)
        for node in model.graph
        if not is_standard(node, "Shape", "Size")
    )
    return computed_from_encoder_alone(ports, operators)


def _read_copies_directly(model: ir.Model) -> None:
    """Bypass the Identity that the exporter puts before each further use of equal weights."""
    for node in model.graph.all_nodes():
        if is_standard(node, "Identity") and constant_of(node.inputs[0]) is not None:
            for reader, slot in list(node.outputs[0].uses()):
                reader.replace_input_with(slot, node.inputs[0])
