"""Rewrites the float model exactly. Each rewrite edits a subgraph, and says whether it did."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.formats.tflite.document import subgraphs_of
from narrowgauge.formats.tflite.flatbuffer import changed
from narrowgauge.formats.tflite.quantizing.canonical import TfliteEditor
from narrowgauge.formats.tflite.quantizing.editable import (
    ABSENT,
    TfliteNode,
    TfliteSubgraph,
    TfliteValue,
    floats_of,
)
from narrowgauge.passes.contractions import CONTRACTIONS, contractions_as_matmul
from narrowgauge.passes.focus import fold_focus
from narrowgauge.passes.tokens import select_token_early

Rewrite = Callable[[TfliteSubgraph, Sequence[TfliteSubgraph]], bool]
"""Takes the subgraph to edit, and all the model's subgraphs."""

_DEEPEST_NESTING = 8


def _each_node(main: TfliteSubgraph, rule: Callable[[TfliteNode], list[TfliteNode] | None]) -> bool:
    """Replace each node with what the rule makes of it, and say whether any was replaced."""
    replacements = [rule(node) for node in main.nodes]
    pairs = zip(main.nodes, replacements, strict=True)
    main.nodes = [kept for node, new in pairs for kept in new or [node]]
    return any(replacements)


def _integers(subgraph: TfliteSubgraph, name: str, values: Sequence[int]) -> str:
    return subgraph.add(name, subgraph.constant(np.array(values, np.int32)))


def inline_composites(main: TfliteSubgraph, subgraphs: Sequence[TfliteSubgraph]) -> bool:
    """Replace each composite operator with its subgraph, whose operators have integer forms."""

    def rule(node: TfliteNode) -> list[TfliteNode] | None:
        if node.type != "STABLEHLO_COMPOSITE":
            return None
        inner = subgraphs[subgraphs_of(node.table)[0]]
        made = {name for inner_node in inner.nodes for name in inner_node.outputs}
        if inner is main or len(made.intersection(inner.outputs)) != len(node.outputs):
            return None
        ports = zip((*inner.inputs, *inner.outputs), (*node.inputs, *node.outputs), strict=True)
        names = {ABSENT: ABSENT, **dict(ports)}
        for name, value in inner.values.items():
            if name not in names:
                names[name] = main.add(f"{node.name}/{name}", value)
        return [inner_node.renamed(names) for inner_node in inner.nodes]

    depth = 0
    while depth < _DEEPEST_NESTING and _each_node(main, rule):
        depth += 1
    return depth > 0


def matmul_as_fully_connected(main: TfliteSubgraph, _: Sequence[TfliteSubgraph]) -> bool:
    """Turn a BATCH_MATMUL with weights into FULLY_CONNECTED, which has a scale per channel."""
    constants = main.stored_constants()

    def rule(node: TfliteNode) -> list[TfliteNode] | None:
        stored = constants.get(node.input(1))
        if node.type != "BATCH_MATMUL" or stored is None or not main.values[node.name].is_float:
            return None
        rank = len(main.values[node.input(0)].shape)
        batched = math.prod(stored.shape[:-2]) != 1 or len(stored.shape) > rank
        if batched or node.option("adj_x") or node.option("adjoint_lhs"):
            return None
        matrix = floats_of(stored).reshape(stored.shape[-2:])
        if not (node.option("adj_y") or node.option("adjoint_rhs")):
            matrix = matrix.T
        inputs = (node.input(0), main.add(f"{node.input(1)}/rows", main.constant(matrix)), ABSENT)
        options = main.schema.new("FullyConnectedOptions", keep_num_dims=rank > 2)
        return [main.node("FULLY_CONNECTED", inputs, node.name, 5 if rank > 2 else 1, options)]

    return _each_node(main, rule)


def division_as_product(main: TfliteSubgraph, _: Sequence[TfliteSubgraph]) -> bool:
    """Turn division by a constant into a MUL. Rounding a small divisor would ruin the quotient."""
    constants = main.stored_constants()

    def rule(node: TfliteNode) -> list[TfliteNode] | None:
        if node.type != "DIV" or node.input(1) not in constants:
            return None
        if not main.values[node.name].is_float:
            return None
        with np.errstate(all="ignore"):
            factors = np.asarray(1 / floats_of(constants[node.input(1)]), np.float32)
        if not np.isfinite(factors).all():
            return None
        inputs = (node.input(0), main.add(f"{node.input(1)}/inverse", main.constant(factors)))
        activation = node.option("fused_activation_function") or "NONE"
        options = main.schema.new("MulOptions", fused_activation_function=activation)
        return [main.node("MUL", inputs, node.name, options=options)]

    return _each_node(main, rule)


def explicit_flatten(main: TfliteSubgraph, _: Sequence[TfliteSubgraph]) -> bool:
    """Put a RESHAPE before a FULLY_CONNECTED that flattens, as statistics go by the last axis."""

    def rule(node: TfliteNode) -> list[TfliteNode] | None:
        if node.type != "FULLY_CONNECTED":
            return None
        data, width = main.values[node.input(0)], (1, *main.values[node.input(1)].shape)[-1]
        if not data.is_float or data.shape[-1:] in ((), (width,)):
            return None
        open_rows = [-1, width] if -1 in (data.table.shape_signature or ()) else None
        shape = [max(math.prod(data.shape) // width, 1), width]
        table = changed(data.table, shape=shape, shape_signature=open_rows)
        flat = main.add(f"{node.name}/flat", TfliteValue(table))
        target = _integers(main, f"{flat}/shape", (-1, width))
        return [
            main.node("RESHAPE", (node.input(0), target), flat),
            replace(node, inputs=(flat, *node.inputs[1:])),
        ]

    return _each_node(main, rule)


def global_pool_as_mean(main: TfliteSubgraph, _: Sequence[TfliteSubgraph]) -> bool:
    """Turn a global average pool into MEAN, which XNNPACK runs in int8 with its own scale."""

    def rule(node: TfliteNode) -> list[TfliteNode] | None:
        if node.type != "AVERAGE_POOL_2D" or node.option("fused_activation_function") != "NONE":
            return None
        data = main.values[node.input(0)]
        sides = tuple(data.table.shape_signature or data.shape)[1:3]
        window = (node.option("filter_height"), node.option("filter_width"))
        if sides != window or main.values[node.name].shape[1:3] != (1, 1):
            return None
        inputs = (node.input(0), _integers(main, f"{node.name}/axes", (1, 2)))
        options = main.schema.new("ReducerOptions", keep_dims=True)
        return [main.node("MEAN", inputs, node.name, options=options)]

    return _each_node(main, rule)


def constant_shapes(main: TfliteSubgraph, _: Sequence[TfliteSubgraph]) -> bool:
    """Make a RESHAPE's target a constant, where exporters compute it in a way that NPUs cannot."""

    def rule(node: TfliteNode) -> list[TfliteNode] | None:
        if node.type != "RESHAPE" or node.input(1) == ABSENT:
            return None
        result = main.values[node.name]
        shape = result.table.shape_signature or result.shape
        if main.values[node.input(1)].data is not None or not shape or shape.count(-1) > 1:
            return None
        target = _integers(main, f"{node.name}/shape", shape)
        return [replace(node, inputs=(node.input(0), target))]

    return _each_node(main, rule)


def contractions_as_fully_connected(
    main: TfliteSubgraph, subgraphs: Sequence[TfliteSubgraph]
) -> bool:
    """Rewrite the products that `matmul_as_fully_connected` leaves as FULLY_CONNECTED too."""
    if changed := _shared(contractions_as_matmul)(main, subgraphs):
        main.drop_unused()
        matmul_as_fully_connected(main, subgraphs)
    return changed


def _shared(rewrite: Callable[[TfliteEditor], bool]) -> Rewrite:
    """Wrap one of the passes that all formats share as a Rewrite."""

    def apply(main: TfliteSubgraph, _: Sequence[TfliteSubgraph]) -> bool:
        changed = rewrite(editor := TfliteEditor(main))
        editor.finish()
        return changed

    return apply


# Stored Plans name these and rely on their results: change one only under a new name.
ALWAYS: dict[str, Rewrite] = {
    "inline-composites": inline_composites,
    "matmul-as-fully-connected": matmul_as_fully_connected,
    "division-as-product": division_as_product,
    "explicit-flatten": explicit_flatten,
}
ON_REQUEST: dict[str, Rewrite] = {
    CONTRACTIONS: contractions_as_fully_connected,
    "global-pool-as-mean": global_pool_as_mean,
    "constant-shapes": constant_shapes,
    "select-token-early": _shared(select_token_early),
    "fold-focus": _shared(fold_focus),
}
