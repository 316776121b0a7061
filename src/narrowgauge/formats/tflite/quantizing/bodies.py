"""Reaching into the subgraphs that IF and WHILE run, and those of other signatures."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.formats.tflite.document import bodies_of
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.body import ABSENT, Body, Node, Value
from narrowgauge.quantize.bodies import END_OF_SHAPE, NO_ENTRY, Names


def called_by(node: Node) -> list[int]:
    """The subgraphs that do a branch's or a loop's work."""
    if node.type == "WHILE":
        return [node.option("body_subgraph_index")]
    return bodies_of(node.table) if node.type == "IF" else []


def worth_opening(bodies: Sequence[Body], main: int, others: Collection[int]) -> list[int]:
    """Those with heavy layers. One that is run from several places has no one set of scales."""
    calls = Counter(at for body in bodies for node in body.nodes for at in bodies_of(node.table))

    def below(index: int) -> list[int]:
        called = (at for node in bodies[index].nodes for at in called_by(node))
        return [each for at in called if calls[at] == 1 and at != main for each in within(at)]

    def within(index: int) -> list[int]:
        inner = below(index)
        is_heavy = any(node.type in operators.WITH_WEIGHTS for node in bodies[index].nodes)
        return [index, *inner] if is_heavy or inner else []

    entries = (each for at in sorted(others) if not calls[at] for each in within(at))
    return [*below(main), *entries]


def renamed(body: Body, taken: Names) -> Body:
    """With names that no other subgraph has."""
    names = {ABSENT: ABSENT} | {name: taken.claim(name) for name in body.values}
    nodes = [each.renamed(names) for each in body.nodes]
    values = {names[name]: value for name, value in body.values.items()}
    ends = ([names[n] for n in each] for each in (body.inputs, body.outputs, body.source_names))
    return Body(body.schema, body.table, values, nodes, *ends)


def logs_of(bodies: Sequence[Body], outer: int, wanted: Mapping[int, list[str]]) -> dict[str, str]:
    """Edit `bodies`, so that the `outer` one has a log of each tensor that is wanted below it."""
    body, found = bodies[outer], {}
    for at in range(len(body.nodes)):
        for index in (each for each in called_by(body.nodes[at]) if each in wanted):
            inner = {name: _entry(bodies[index], name) for name in wanted[index]}
            for name, log in (inner | logs_of(bodies, index, wanted)).items():
                body.nodes[at] = _giving(bodies, body, body.nodes[at], index, log)
                found[name] = body.nodes[at].outputs[-1]
    return found


def _giving(bodies: Sequence[Body], outer: Body, caller: Node, index: int, log: str) -> Node:
    inner, inputs = bodies[index], caller.inputs
    if caller.type == "IF":
        for each in (bodies[at] for at in called_by(caller)):
            each.outputs.append(log if each is inner else _joined(each, _mark(each, NO_ENTRY)))
    else:
        for each in (bodies[caller.option("cond_subgraph_index")], inner):
            each.inputs.append(_open_vector(each))
        inner.outputs.append(_joined(inner, inner.inputs[-1], log))
        inputs = (*inputs, _mark(outer, NO_ENTRY))
    return replace(caller, inputs=inputs, outputs=(*caller.outputs, _open_vector(outer)))


def _entry(body: Body, tensor: str) -> str:
    sizes, as_floats, flat = _open_vector(body, "INT32"), _open_vector(body), _open_vector(body)
    target = body.add("log/flat", body.constant(np.array([-1], np.int32)))
    options = body.schema.new("ShapeOptions", out_type="INT32")
    body.nodes += [
        body.node("SHAPE", [tensor], sizes, options=options),
        body.node("CAST", [sizes], as_floats),
        body.node("RESHAPE", [tensor, target], flat),
    ]
    return _joined(body, as_floats, _mark(body, END_OF_SHAPE), flat)


def _mark(body: Body, value: float) -> str:
    return body.add("log/mark", body.constant(np.array([value], np.float32)))


def _joined(body: Body, *parts: str) -> str:
    options = body.schema.new("ConcatenationOptions")
    body.nodes.append(body.node("CONCATENATION", parts, _open_vector(body), options=options))
    return body.nodes[-1].name


def _open_vector(body: Body, type: str = "FLOAT32") -> str:
    table = body.schema.new("Tensor", shape=[1], shape_signature=[-1], type=type, has_rank=True)
    return body.add(f"log/{len(body.values)}", Value(table))
