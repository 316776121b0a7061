"""Opens the subgraphs that IF and WHILE run, and those of other signatures, to the quantizer."""

from collections import Counter
from collections.abc import Collection, Sequence

from narrowgauge.formats.tflite.document import subgraphs_of
from narrowgauge.formats.tflite.quantizing import operators
from narrowgauge.formats.tflite.quantizing.editable import ABSENT, TfliteNode, TfliteSubgraph
from narrowgauge.quantize.subgraphs import Names


def called_by(node: TfliteNode) -> list[int]:
    """List the subgraphs that do a branch's or a loop's work."""
    if node.type == "WHILE":
        return [node.option("body_subgraph_index")]
    return subgraphs_of(node.table) if node.type == "IF" else []


def worth_opening(
    subgraphs: Sequence[TfliteSubgraph], main: int, others: Collection[int]
) -> list[int]:
    """List the subgraphs with heavy layers and one caller.

    Several callers would need more scales.
    """
    calls = Counter(
        position
        for subgraph in subgraphs
        for node in subgraph.nodes
        for position in subgraphs_of(node.table)
    )

    def below(index: int) -> list[int]:
        """List the subgraphs worth opening that this one calls, at any depth."""
        called = (position for node in subgraphs[index].nodes for position in called_by(node))
        return [
            inner
            for position in called
            if calls[position] == 1 and position != main
            for inner in within(position)
        ]

    def within(index: int) -> list[int]:
        inner = below(index)
        is_heavy = any(node.type in operators.WITH_WEIGHTS for node in subgraphs[index].nodes)
        return [index, *inner] if is_heavy or inner else []

    entries = (
        inner for position in sorted(others) if not calls[position] for inner in within(position)
    )
    return [*below(main), *entries]


def renamed(subgraph: TfliteSubgraph, taken: Names) -> TfliteSubgraph:
    """Rename a subgraph's tensors, so that no other subgraph has their names."""
    names = {ABSENT: ABSENT} | {name: taken.claim(name) for name in subgraph.values}
    nodes = [node.renamed(names) for node in subgraph.nodes]
    values = {names[name]: value for name, value in subgraph.values.items()}
    inputs, outputs, source_names = (
        [names[n] for n in side]
        for side in (subgraph.inputs, subgraph.outputs, subgraph.source_names)
    )
    return TfliteSubgraph(
        subgraph.schema, subgraph.table, values, nodes, inputs, outputs, source_names
    )
