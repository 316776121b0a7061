"""Implements the quantizer's Source for an ONNX file."""

from collections.abc import Callable, Collection, Mapping
from copy import copy
from functools import cached_property
from pathlib import Path

import onnx_ir as ir

from narrowgauge.formats.beside import release_all
from narrowgauge.formats.onnx.quantizing import (
    accelerators,
    activations,
    fusion,
    opset,
    simplify,
    subgraphs,
    unfusing,
    widening,
    writer,
)
from narrowgauge.formats.onnx.quantizing.attention import fuse_attention
from narrowgauge.formats.onnx.quantizing.canonical import OnnxEditor
from narrowgauge.formats.onnx.quantizing.editor import (
    ModelEditor,
    drop_unused,
    name_of,
    open_graphs,
)
from narrowgauge.formats.onnx.quantizing.logs import Logs
from narrowgauge.formats.onnx.quantizing.network import network_of, spread_float_type
from narrowgauge.formats.onnx.quantizing.quantized import fold_quantized_weights
from narrowgauge.formats.onnx.quantizing.weights import store_once
from narrowgauge.formats.onnx.read import infer_shapes, inline_functions, load_model, name_nodes
from narrowgauge.formats.onnx.save import save_model
from narrowgauge.formats.onnx.view import values_of
from narrowgauge.formats.onnx.weights import external_files, map_external_weights
from narrowgauge.passes.contractions import CONTRACTIONS, contractions_as_matmul
from narrowgauge.passes.focus import fold_focus
from narrowgauge.passes.tokens import select_token_early
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.float16 import NARROW_TO_FLOAT16
from narrowgauge.quantize.network import Network
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.source import FOLD_QUANTIZED_WEIGHTS, FUSE_ATTENTION
from narrowgauge.quantize.subgraphs import LOG_PORT, OPEN_SUBGRAPHS


def _contractions_as_matmul(model: ir.Model) -> bool:
    """Rewrite each Einsum or unusual MatMul as a plain MatMul, and say whether any changed."""
    editor = ModelEditor(model)
    changed = [
        contractions_as_matmul(OnnxEditor(model, editor.within(graph)))
        for graph in open_graphs(model)
        if any(node.op_type in ("Einsum", "MatMul") for node in graph)
    ]
    if any(changed):
        model.graph.sort()
        drop_unused(model)
    return any(changed)


# Stored Plans name these and rely on their results: change one only under a new name.
_REWRITES: dict[str, Callable[[ir.Model], bool]] = {
    "widen-float16": widening.widen_float16,
    "widen-other-float16": widening.widen_other_float16,
    OPEN_SUBGRAPHS: subgraphs.open_subgraphs,
    "fold-constants": simplify.fold_constants,
    "fold-weight-norm": simplify.fold_weight_norm,
    FOLD_QUANTIZED_WEIGHTS: fold_quantized_weights,
    "unfuse": unfusing.unfuse,
    "split-resize": opset.split_resize,
    "remove-no-ops": simplify.remove_no_ops,
    "unflatten-softmax": simplify.unflatten_softmax,
    "gate-hard-swish": activations.gate_hard_swish,
    "fold-padding": fusion.fold_padding,
    "plain-gemm": fusion.plain_gemm,
    "split-gemm": unfusing.split_gemm,
    CONTRACTIONS: _contractions_as_matmul,
    "fold-batch-norm": fusion.fold_batch_norm,
    "batch-norm-as-convolution": fusion.batch_norm_as_convolution,
    "select-token-early": lambda model: select_token_early(OnnxEditor(model)),
    "fold-focus": lambda model: fold_focus(OnnxEditor(model)),
}


_NEED_OPSET_21 = (Precision.INT4_WEIGHTS, Precision.INT16_ACTIVATIONS)


class OnnxSource:
    """An ONNX model that is prepared for quantization."""

    format = "onnx"

    def __init__(self, path: Path, rewrites: Collection[str], only_these: bool = False) -> None:
        """Load and prepare a model.

        `rewrites` are those that the platform offers or, with `only_these`, all that a Plan names.
        """
        model = load_model(path)
        self.files = (path, *sorted(map(Path, external_files(model))))
        map_external_weights(model)
        name_nodes(model)
        if model.functions:
            inline_functions(model)
        simplify.lift_constants(model)
        is_for_htp = accelerators.HTP_OPERATORS in rewrites
        model = opset.raised(model, opset.FOUR_BITS if is_for_htp else opset.PER_CHANNEL)
        simplify.lift_constants(model)
        name_nodes(model)
        if is_for_htp:
            accelerators.fuse_gelu(model)
            drop_unused(model)
        infer_shapes(model)
        self._in_float32 = widening.nodes_in_float32(model)
        applied = [
            name
            for name, rewrite in _REWRITES.items()
            if (name in rewrites or not only_these) and rewrite(model)
        ]
        was_float16 = "widen-float16" in applied and len(list(model.graphs())) == 1
        if was_float16 and widening.KEEP_FLOAT16 in rewrites:
            applied.append(widening.KEEP_FLOAT16)
        elif NARROW_TO_FLOAT16 in rewrites:
            applied.append(NARROW_TO_FLOAT16)
        drop_unused(model)
        spread_float_type(model)
        self.rewrites = (*applied, *(name for name in writer.OPTIONS if name in rewrites))
        self.network = self._network_of(model)
        self._model = model

    def _network_of(self, model: ir.Model) -> Network:
        network = network_of(model)
        if accelerators.HTP_OPERATORS in self.rewrites:
            return accelerators.for_htp(network, model)
        narrows = NARROW_TO_FLOAT16 in self.rewrites
        return accelerators.with_float16(network, model) if narrows else network

    def view(self) -> OnnxEditor:
        return OnnxEditor(self._model)

    def edited(self, edit: Callable[[OnnxEditor], object], *rewrites: str) -> "OnnxSource":
        edited_source, model = copy(self), self._model.clone()
        edit(editor := OnnxEditor(model))
        editor.finish()
        edited_source.rewrites = (*self.rewrites, *rewrites)
        spread_float_type(model)
        vars(edited_source).pop("_at_opset_21", None)
        edited_source._model, edited_source.network = model, self._network_of(model)
        return edited_source

    def write_part(
        self, given: Collection[str], wanted: Collection[str], path: Path
    ) -> Mapping[str, str]:
        model = self._model.clone()
        editor, values = ModelEditor(model), {value.name: value for value in values_of(model.graph)}
        model.graph.outputs.clear()
        ports = {
            tensor: f"narrowgauge_{position}" for position, tensor in enumerate((*given, *wanted))
        }
        for tensor in given:
            port = ir.Value(name=ports[tensor], type=ir.TensorType(ir.DataType.FLOAT))
            port.shape = values[tensor].shape
            values[tensor].replace_all_uses_with(port)
            model.graph.inputs.append(port)
        for tensor in wanted:
            port = editor.value(None, "Cast", [values[tensor]], ports[tensor], to=ir.DataType.FLOAT)
            port.type = ir.TensorType(ir.DataType.FLOAT)
            model.graph.outputs.append(port)
        drop_unused(model)
        _save(model, path, external=True)
        return ports

    def write_probe(self, tensors: Collection[str], path: Path) -> Mapping[str, str]:
        model = self._model.clone()
        values = {
            inner_value.name: inner_value
            for graph in open_graphs(model)
            for inner_value in values_of(graph)
        }
        editor, ports = ModelEditor(model), {}
        inner = {name: values[name] for name in tensors if values[name].graph is not model.graph}
        for tensor in [name for name in tensors if name not in inner]:
            value = values[tensor]
            if value.is_graph_input():
                value = editor.value(None, "Cast", [value], f"{tensor}/probe", to=ir.DataType.FLOAT)
            if not value.is_graph_output():
                value.type = ir.TensorType(ir.DataType.FLOAT)
                model.graph.outputs.append(value)
            ports[tensor] = name_of(value)
        for tensor, log in Logs(editor).of(inner).items() if inner else ():
            editor.rename(log, f"{LOG_PORT}{len(ports)}")
            model.graph.outputs.append(log)
            ports[tensor] = name_of(log)
        if FUSE_ATTENTION in self.rewrites and not tensors:
            fuse_attention(model)
        _save(model, path, external=True)  # straight from the source's pages, with no copy
        return ports

    def write(self, plan: Plan, path: Path) -> None:
        precisions = {layer.precision for layer in plan.layers.values()}
        is_recent = not precisions.isdisjoint(_NEED_OPSET_21)
        model = (self._at_opset_21 if is_recent else self._model).clone()
        for port in model.graph.inputs:
            if shape := plan.input_shapes.get(name_of(port)):
                port.shape = ir.Shape(shape)
        narrows, in_float32 = widening.KEEP_FLOAT16 in plan.rewrites, self._in_float32
        if NARROW_TO_FLOAT16 in plan.rewrites and plan.layers:
            narrows, owners = True, self.network.owners
            names = map(name_of, model.graph)
            in_float32 = frozenset(name for name in names if owners.get(name) not in plan.layers)
        if widening.KEEP_FLOAT16 in plan.rewrites or (narrows and Precision.INT8 in precisions):
            name_nodes(model := opset.raised(model, opset.FLOAT16_SCALES))
        writer.OnnxPlanWriter(model, self.network, plan).apply()
        drop_unused(model)
        if FUSE_ATTENTION in plan.rewrites:
            fuse_attention(model)
        if narrows:
            widening.narrow_float16(model, in_float32)
            simplify.remove_no_ops(model)
            drop_unused(model)
        if self.network.weight_sharers and writer.STORE_ONCE in plan.rewrites:
            store_once(model)
            drop_unused(model)
        if OPEN_SUBGRAPHS in plan.rewrites:
            subgraphs.sink_constants(model)
        release_all()  # saving takes several times the file's size
        _save(model, path)

    @cached_property
    def _at_opset_21(self) -> ir.Model:
        model = opset.raised(self._model, opset.FOUR_BITS)
        name_nodes(model)
        return model


def _save(model: ir.Model, path: Path, external: bool = False) -> None:
    """Save a model without its inner shapes, which only add bytes and may be stale."""
    for node in model.graph.all_nodes():
        for value in node.outputs:
            if not value.is_graph_output():
                value.type = value.shape = None
    for value in (
        initializer for graph in model.graphs() for initializer in graph.initializers.values()
    ):
        if not (value.is_graph_output() or value.is_graph_input()):
            value.type = value.shape = None
    save_model(model, path, external)
