"""Joins ONNX models into a cascade, in which an If passes the unsure rows on to the next stage."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from narrowgauge.errors import ModelError
from narrowgauge.formats.batch_rows import takes_fewer_rows
from narrowgauge.formats.onnx.quantizing import opset
from narrowgauge.quantize.plan import Stage, gate_constant, stage_prefix

_SMALLEST_SHARED = 1024
"""A smaller constant stays with its readers, where the runtime's optimizer is sure to find it."""
_MOST_BYTES = 2**31 - 2**26


def join(files: Sequence[Path], stages: Sequence[Stage], path: Path) -> None:
    """Write the cascade of these models. `stages` has the gate of each but the last."""
    if sum(own.stat().st_size for file in files for own in file.parent.iterdir()) > _MOST_BYTES:
        raise ModelError("The stages of a cascade must fit into one file of 2 GB.")
    models = _at_one_opset([onnx.load(file) for file in files])
    whole = models[-1]
    for number in reversed(range(len(stages))):
        front = models[number].graph
        _put_in_front(front, whole.graph, stages[number], number)
        whole.graph.CopyFrom(front)
        known = {entry.domain for entry in whole.opset_import}
        whole.opset_import.extend(e for e in models[number].opset_import if e.domain not in known)
    _store_once(whole.graph)
    onnx.save(whole, path)


def write_with_gates(model: Path, least_gaps: Mapping[int, float], path: Path) -> int:
    """Copy a cascade with other gates for these stages. Return how many of them it has."""
    proto, wanted = onnx.load(model), {gate_constant(n): gap for n, gap in least_gaps.items()}
    gates = [
        node for graph in _graphs_in(proto.graph) for node in graph.node if node.name in wanted
    ]
    for node in gates:
        node.attribute[0].t.CopyFrom(numpy_helper.from_array(np.array(wanted[node.name], "f")))
    onnx.save(proto, path)
    return len(gates)


def write_with_ports(
    model: Path, inputs: Sequence[str], outputs: Sequence[str], path: Path
) -> None:
    """Copy a model with these names for its ports. Ports with other names go by their order."""
    proto = onnx.load(model)
    graph, names = proto.graph, dict[str, str]()
    weights = {tensor.name for tensor in graph.initializer}
    for ports, wanted in ((graph.input, inputs), (graph.output, outputs)):
        own = [port.name for port in ports if port.name not in weights]
        names |= dict(zip(own, own if set(own) == set(wanted) else wanted, strict=False))
    taken = {*inputs, *outputs}
    _rename(graph, lambda name: names.get(name, f"{name}/inner" if name in taken else name))
    onnx.save(proto, path)


def _at_one_opset(models: list[onnx.ModelProto]) -> list[onnx.ModelProto]:
    versions = [ir.from_proto(model).opset_imports[""] for model in models]
    return [
        model
        if own == max(versions)
        else ir.to_proto(opset.raised(ir.from_proto(model), max(versions)))
        for model, own in zip(models, versions, strict=True)
    ]


class _Builder:
    """Appends nodes to a graph, under names that begin with a prefix."""

    def __init__(self, graph: onnx.GraphProto, prefix: str) -> None:
        self._graph, self._prefix = graph, prefix

    def add(self, kind: str, *inputs: str, outputs: Sequence[str] = (), **attributes: Any) -> str:
        name = f"{self._prefix}{kind}_{len(self._graph.node)}"
        self._graph.node.append(
            helper.make_node(kind, inputs, outputs or [name], name, **attributes)
        )
        return self._graph.node[-1].output[0]

    def constant(self, value: object, dtype: type = np.int64) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.array(value, dtype)))


def _put_in_front(front: onnx.GraphProto, rest: onnx.GraphProto, stage: Stage, number: int) -> None:
    """Make `front` the whole cascade, with `rest` as the branch for what it is unsure of."""
    prefix = stage_prefix(number)
    inputs, outputs = _inputs_of(rest), [port.name for port in rest.output]
    ports = [_copy(port) for port in (*inputs, *rest.output)]
    names = [port.name for port in inputs]
    _rename(front, lambda name: name if name in names else prefix + name)
    for graph in _graphs_in(front):
        for node in graph.node:
            node.name = prefix + node.name
    gate = _Builder(front, f"{prefix}gate/")
    least_gap = gate.constant(stage.least_gap, np.float32)
    front.node[-1].name = gate_constant(number)
    unsure = _unsure_rows(gate, prefix + stage.output, least_gap)
    given = {name: name for name in names}
    if stage.hands_over:
        given |= _taken_over(front, rest, stage.hands_over, number)
    count = gate.add("ReduceSum", gate.add("Cast", unsure, to=onnx.TensorProto.INT64), keepdims=0)
    going_on = _going_on(rest, given, unsure, prefix)
    leaving = onnx.GraphProto(name=f"{prefix}sure")
    for port in ports[len(inputs) :]:
        same = _Builder(leaving, f"{prefix}sure/").add("Identity", prefix + port.name)
        leaving.output.append(_without_shape(same, port))
    any_unsure = gate.add("Greater", count, gate.constant(0))
    gate.add("If", any_unsure, outputs=outputs, then_branch=going_on, else_branch=leaving)
    del front.input[:], front.output[:]
    front.input.extend(ports[: len(inputs)])
    front.output.extend(ports[len(inputs) :])


def _taken_over(
    front: onnx.GraphProto, rest: onnx.GraphProto, operator: str, number: int
) -> dict[str, str]:
    """Cut the work up to this operator out of the later stages, since the front has done it.

    Return the front's name for the operator's result, under the name that the later stages read.
    """
    later_names = operator, stage_prefix(number + 1) + operator
    own = next((node for node in front.node if node.name == stage_prefix(number) + operator), None)
    later = next((node for node in rest.node if node.name in later_names), None)
    if own is None or later is None:
        raise ModelError(f"The stages of the cascade have no operator {operator!r} in common.")
    needed, given = {port.name for port in rest.output}, {later.output[0]: own.output[0]}
    for position, node in reversed(list(enumerate(rest.node))):
        if needed.intersection(node.output) - given.keys():
            branches = (entry.g for entry in node.attribute if entry.HasField("g"))
            inner = (inner for branch in branches for g in _graphs_in(branch) for inner in g.node)
            needed.update(name for reader in (node, *inner) for name in reader.input)
        else:
            del rest.node[position]
    for position, tensor in reversed(list(enumerate(rest.initializer))):
        if tensor.name not in needed:
            del rest.initializer[position]
    return given


def _unsure_rows(gate: _Builder, scores: str, least_gap: str) -> str:
    """Build a flag for each row whose two best scores are too close, or NaN."""
    rows = gate.add("Cast", gate.add("Flatten", scores), to=onnx.TensorProto.FLOAT)
    two = gate.add("TopK", rows, gate.constant([2]), outputs=[f"{rows}/best", f"{rows}/classes"])
    best, second = (gate.add("Gather", two, gate.constant(place), axis=1) for place in (0, 1))
    return gate.add("Not", gate.add("GreaterOrEqual", gate.add("Sub", best, second), least_gap))


def _going_on(
    rest: onnx.GraphProto, given: Mapping[str, str], unsure: str, prefix: str
) -> onnx.GraphProto:
    """Build the branch that runs the later stages, and puts their answers in the unsure rows.

    `given` has the front's name for each tensor that the later stages get from it.
    """
    inputs, branch = _inputs_of(rest), onnx.GraphProto(name=f"{prefix}unsure")
    own = _Builder(branch, f"{prefix}unsure/")
    shapes = (port.type.tensor_type.shape.dim for port in inputs)
    is_open = takes_fewer_rows(
        [[axis.dim_value or axis.dim_param for axis in own] for own in shapes]
    )
    names = {**given, **{port.name: f"{prefix}later/{port.name}" for port in rest.output}}
    if is_open:
        places = own.add("Transpose", own.add("NonZero", unsure))
        rows = own.add("Reshape", places, own.constant([-1]))
        names |= {name: own.add("Gather", tensor, rows) for name, tensor in given.items()}
    results = [_copy(port) for port in rest.output]
    _rename(rest, lambda name: names.get(name, name))
    branch.node.extend(rest.node)
    branch.initializer.extend(rest.initializer)
    for port in results:
        earlier, later = prefix + port.name, names[port.name]
        if is_open:
            merged = own.add("ScatterND", earlier, places, later)
        else:
            column = own.constant([-1] + [1] * (len(port.type.tensor_type.shape.dim) - 1))
            merged = own.add("Where", own.add("Reshape", unsure, column), later, earlier)
        branch.output.append(_without_shape(merged, port))
    return branch


def _inputs_of(graph: onnx.GraphProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in graph.initializer}
    return [port for port in graph.input if port.name not in weights]


def _copy(port: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return onnx.ValueInfoProto.FromString(port.SerializeToString())


def _without_shape(name: str, like: onnx.ValueInfoProto) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, like.type.tensor_type.elem_type, None)


def _graphs_in(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph, and then the subgraphs at any depth."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.HasField("g"):
                yield from _graphs_in(attribute.g)


def _rename(main: onnx.GraphProto, new_name: Callable[[str], str]) -> None:
    """Rename every tensor, wherever it is made or read."""
    for graph in _graphs_in(main):
        for value in (*graph.input, *graph.output, *graph.value_info):
            value.name = new_name(value.name)
        for tensor in graph.initializer:
            tensor.name = new_name(tensor.name)
        for node in graph.node:
            node.input[:] = [name and new_name(name) for name in node.input]
            node.output[:] = [name and new_name(name) for name in node.output]


def _store_once(main: onnx.GraphProto) -> None:
    """Move the weights that several stages have into the main graph, where all can read them."""
    alike: dict[object, list[onnx.TensorProto]] = defaultdict(list)
    for tensor in (tensor for graph in _graphs_in(main) for tensor in graph.initializer):
        if len(content := tensor.raw_data) >= _SMALLEST_SHARED:
            alike[tensor.data_type, *tensor.dims, hashlib.sha256(content).digest()].append(tensor)
    groups = [group for group in alike.values() if len(group) > 1]
    names = {tensor.name: group[0].name for group in groups for tensor in group}
    shared = [onnx.TensorProto.FromString(group[0].SerializeToString()) for group in groups]
    for graph in _graphs_in(main):
        for position in reversed(range(len(graph.initializer))):
            if graph.initializer[position].name in names:
                del graph.initializer[position]
    _rename(main, lambda name: names.get(name, name))
    main.initializer.extend(shared)
