"""Gives the last attention only one query, where the model goes on to use only that token."""

from typing import NamedTuple

from narrowgauge.graph.editor import ELEMENTWISE, Editor, Node, Op
from narrowgauge.passes.blocks import Block, blocks_of
from narrowgauge.passes.sizes import Resizer
from narrowgauge.passes.tokens import has_tokens, token_of
from narrowgauge.quantize.network import Network

_KEEP_QUERIES_APART = (*ELEMENTWISE, Op.SELECT, Op.TRANSPOSE, Op.PRODUCT, Op.SOFTMAX, Op.ATTENTION)


class _Site(NamedTuple):
    block: Block
    token: int
    masks: list[tuple[Node, int]]
    """The slots of the addends to the scores, which may have a row for each query."""


def single_query_sites(editor: Editor, network: Network) -> list[_Site]:
    """List the attention blocks of whose result only one token is picked."""
    blocks = (block for block in blocks_of(editor, network) if len(block.projections) > 1)
    return [site for block in blocks if (site := _site(editor, block))]


def narrow_queries(editor: Editor, network: Network) -> None:
    """Pick the token before the query projection. The later pick then has only one to choose."""
    resizer = Resizer(editor)
    for block, token, masks in single_query_sites(editor, network):
        assert block.attention is not None
        query = editor.by_name[block.attention.query.name]
        editor.connect(query, 0, editor.add_pick(query, query.inputs[0], 1, token))
        resizer.made[query.outputs[0]] = {1: 1}
        resizer.tails |= block.tails(block.units)
        for node, slot in masks:
            rows = _rank(editor, node.inputs[slot]) - 2
            editor.connect(node, slot, editor.add_pick(node, node.inputs[slot], rows, token))
    resizer.run()


def _site(editor: Editor, block: Block) -> _Site | None:
    if (attention := block.attention) is None or not has_tokens(editor, attention.query.inputs[0]):
        return None
    (pick, *others), reshapes = editor.readers(attention.join.outputs[0]), block.tails(1)
    if others or (token := token_of(editor, pick)) is None:
        return None
    nodes = editor.downstream(attention.query.outputs, {pick})
    own = {*attention.query.outputs, *(tensor for node in nodes for tensor in node.outputs)}
    inside = {tensor for node in block.inner for tensor in node.outputs} | own
    scores = next((n for n in nodes if n.op in (Op.PRODUCT, Op.ATTENTION)), attention.join)
    outer = [
        (node, slot)
        for node in nodes
        for slot, tensor in enumerate(node.data)
        if tensor not in inside and not editor.is_row(tensor)
    ]
    of_scores = nodes[nodes.index(scores) : nodes.index(attention.core) + 1]
    is_plain = (
        all(node.op in _KEEP_QUERIES_APART or node in reshapes for node in nodes)
        and all(node in of_scores and _rank(editor, node.inputs[slot]) > 1 for node, slot in outer)
        and all(
            _reads_no_count(editor, n, reshapes) for tensor in own for n in editor.consumers[tensor]
        )
    )
    return _Site(block, token, outer) if is_plain else None


def _rank(editor: Editor, tensor: str) -> int:
    values = editor.constant(tensor)
    return len(editor.shape(tensor) or ()) if values is None else values.ndim


def _reads_no_count(editor: Editor, node: Node, reshapes: dict[Node, tuple[int, ...]]) -> bool:
    """Say whether nothing but those reshapes would notice that the count of queries has changed."""
    if node.op is not Op.SHAPE:
        return True
    # A scale is worked out from the last size, which is that of a head.
    counting = [reader for reader in editor.readers(node.outputs[0]) if not _takes_last(reader)]
    later = {*counting, *editor.downstream([t for reader in counting for t in reader.outputs])}
    made = {tensor for reader in later for tensor in reader.outputs}
    shaped = (n for tensor_name in made | set(node.outputs) for n in editor.consumers[tensor_name])
    return editor.outputs.isdisjoint(made) and all(
        reader in reshapes or reader in later or _takes_last(reader) for reader in shaped
    )


def _takes_last(node: Node) -> bool:
    return [taken.start for taken in node.slices.values()] == [-1]
