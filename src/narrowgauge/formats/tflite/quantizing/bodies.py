"""Reaching into the subgraphs that IF and WHILE run, and those of other signatures."""

from collections import Counter
from collections.abc import Collection, Sequence

from narrowgauge.formats.tflite.document import bodies_of
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.body import ABSENT, Body, Node
from narrowgauge.quantize.bodies import Names


def called_by(node: Node) -> list[int]:
    """The subgraphs that do a branch's or a loop's work."""
    if node.type == "WHILE":
        return [node.option("body_subgraph_index")]
    return bodies_of(node.table) if node.type == "IF" else []


def worth_opening(bodies: Sequence[Body], main: int, others: Collection[int]) -> list[int]:
    """Those with heavy layers. One that is run from several places has no one set of scales."""
    calls = Counter(
        position for body in bodies for node in body.nodes for position in bodies_of(node.table)
    )

    def below(index: int) -> list[int]:
        called = (position for node in bodies[index].nodes for position in called_by(node))
        return [
            each
            for position in called
            if calls[position] == 1 and position != main
            for each in within(position)
        ]

    def within(index: int) -> list[int]:
        inner = below(index)
        is_heavy = any(node.type in operators.WITH_WEIGHTS for node in bodies[index].nodes)
        return [index, *inner] if is_heavy or inner else []

    entries = (
        each for position in sorted(others) if not calls[position] for each in within(position)
    )
    return [*below(main), *entries]


def renamed(body: Body, taken: Names) -> Body:
    """With names that no other subgraph has."""
    names = {ABSENT: ABSENT} | {name: taken.claim(name) for name in body.values}
    nodes = [node.renamed(names) for node in body.nodes]
    values = {names[name]: value for name, value in body.values.items()}
    inputs, outputs, source_names = (
        [names[n] for n in each] for each in (body.inputs, body.outputs, body.source_names)
    )
    return Body(body.schema, body.table, values, nodes, inputs, outputs, source_names)
