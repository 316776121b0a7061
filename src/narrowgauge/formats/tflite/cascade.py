"""Joins TFLite models into a cascade, in which an IF runs the next stage if any row is unsure.

Running only the unsure rows would make the sizes dynamic, which XNNPACK does not take.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from narrowgauge.errors import ModelError
from narrowgauge.formats.tflite.document import load_document, save_document
from narrowgauge.formats.tflite.flatbuffer import FlatTable, changed
from narrowgauge.formats.tflite.quantizing.editable import (
    ABSENT,
    TfliteNode,
    TfliteSubgraph,
    TfliteValue,
    subgraph_of,
)
from narrowgauge.formats.tflite.quantizing.saving import save
from narrowgauge.quantize.plan import Stage, gate_constant, stage_prefix


def join(files: Sequence[Path], stages: Sequence[Stage], path: Path) -> None:
    """Write the cascade of these models. `stages` has the gate of each but the last."""
    documents = [load_document(file) for file in files]
    if any(len(document.model.subgraphs) > 1 for document in documents):
        raise ModelError("The stages of a TFLite cascade must each be a single subgraph.")
    models = [subgraph_of(document, document.model.subgraphs[0]) for document in documents]
    for model in models:  # constants without a buffer of their own are stored once
        model.values = {name: replace(value, buffer=0) for name, value in model.values.items()}
    whole, branches = models[-1], list[TfliteSubgraph]()
    for number in reversed(range(len(stages))):
        whole, *own = _in_front(models[number], whole, stages[number], number)
        branches = [*own, *branches]
    save(documents[-1], [whole, *branches], path)


def write_with_gates(model: Path, least_gaps: Mapping[int, float], path: Path) -> int:
    """Copy a cascade with other gates for these stages. Return how many of them it has."""
    document, wanted = load_document(model), {gate_constant(n): g for n, g in least_gaps.items()}
    tensors = (tensor for subgraph in document.model.subgraphs for tensor in subgraph.tensors)
    gates = [tensor for tensor in tensors if tensor.name in wanted]
    for tensor in gates:
        tensor.buffer = document.add_buffer(np.array([wanted[tensor.name]], np.float32))
    save_document(document, path)
    return len(gates)


def _in_front(
    first: TfliteSubgraph, rest: TfliteSubgraph, stage: Stage, number: int
) -> tuple[TfliteSubgraph, TfliteSubgraph, TfliteSubgraph]:
    """Return the cascade with the ports of `rest`, and its branches: for sure rows, and unsure."""
    prefix, schema = stage_prefix(number), rest.schema
    names = {name: name if name in first.inputs else prefix + name for name in first.values}
    front = replace(rest.copy(), nodes=[n.renamed(names | {ABSENT: ABSENT}) for n in first.nodes])
    front.values = {name: rest.values[name] for name in (*rest.inputs, *rest.outputs)}
    for name in first.values.keys() - first.inputs:
        front.add(names[name], first.values[name])
    earlier = [prefix + name for name in rest.outputs]
    gated = prefix + stage.output if earlier[1:] else earlier[0]
    if gated not in earlier:
        raise ModelError(f"The cascade has no tensor for the output {stage.output!r}.")
    is_sure, all_sure = _sure_rows(front, gated, stage.least_gap, number)
    given = [is_sure, *earlier, *rest.inputs]
    options = schema.new(
        "IfOptions", then_subgraph_index=2 * number + 1, else_subgraph_index=2 * number + 2
    )
    table = schema.new("Operator", builtin_options=options)
    front.nodes.append(TfliteNode("IF", 1, (all_sure, *given), tuple(rest.outputs), table))

    ports = {name: front.values[name] for name in given}
    sure = replace(rest.copy(), values=dict(ports), nodes=[], inputs=given)
    unsure = replace(rest.copy(), values=rest.values | ports, inputs=given)
    sure.outputs = [_answers(sure, is_sure, name, name) for name in earlier]
    unsure.outputs = [_answers(unsure, is_sure, prefix + name, name) for name in rest.outputs]
    for branch, name in ((sure, "sure"), (unsure, "unsure")):
        branch.table = changed(branch.table, name=prefix + name)
    return front, sure, unsure


def _sure_rows(
    front: TfliteSubgraph, scores: str, least_gap: float, number: int
) -> tuple[str, str]:
    """Build a flag for each row whose two best scores are far enough apart, and one for all."""
    name, schema = f"{stage_prefix(number)}gate/", front.schema
    batch, *sizes = front.values[scores].shape
    rows = _reshaped(front, scores, (batch, math.prod(sizes)))
    best, classes = (_tensor(front, name, (batch, 2), type) for type in ("FLOAT32", "INT32"))
    inputs = rows, _constant(front, name, np.int32(2))
    front.nodes.append(TfliteNode("TOPK_V2", 1, inputs, (best, classes), schema.new("Operator")))

    def add(
        type: str, inputs: Sequence[str], shape: tuple[int, ...], of: str, options: FlatTable | None
    ) -> str:
        front.nodes.append(front.node(type, inputs, _tensor(front, name, shape, of), 1, options))
        return front.nodes[-1].name

    signs = _constant(front, name, np.array([1, -1], np.float32))
    down, across = (_constant(front, name, np.array([axis], np.int32)) for axis in (0, 1))
    signed = add("MUL", [best, signs], (batch, 2), "FLOAT32", schema.new("MulOptions"))
    reducing = schema.new("ReducerOptions", keep_dims=False)
    gaps = add("SUM", [signed, across], (batch,), "FLOAT32", reducing)
    least = _constant(front, gate_constant(number), np.array([least_gap], np.float32))
    is_sure = add("GREATER_EQUAL", [gaps, least], (batch,), "BOOL", None)
    return is_sure, add("REDUCE_ALL", [is_sure, down], (), "BOOL", reducing)


def _answers(branch: TfliteSubgraph, is_sure: str, earlier: str, later: str) -> str:
    """Take the earlier answer in the sure rows, and the later one in the others."""
    like = branch.values[earlier]
    flags = _reshaped(branch, is_sure, (like.shape[0], *[1] * len(like.shape[1:])))
    result = branch.add(f"{earlier}/answers", like)
    branch.nodes.append(branch.node("SELECT_V2", [flags, earlier, later], result))
    return result


def _reshaped(subgraph: TfliteSubgraph, tensor: str, shape: tuple[int, ...]) -> str:
    """Reshape all axes but the batch, whose size the user may change."""
    result = _tensor(subgraph, f"{tensor}/rows", shape, subgraph.values[tensor].table.type)
    target = _constant(subgraph, f"{tensor}/shape", np.array([-1, *shape[1:]], np.int32))
    subgraph.nodes.append(subgraph.node("RESHAPE", [tensor, target], result))
    return result


def _tensor(subgraph: TfliteSubgraph, name: str, shape: tuple[int, ...], type: str) -> str:
    table = subgraph.schema.new("Tensor", shape=list(shape), type=type, has_rank=True)
    return subgraph.add(name, TfliteValue(table))


def _constant(subgraph: TfliteSubgraph, name: str, values: object) -> str:
    return subgraph.add(name, subgraph.constant(np.asarray(values)))
