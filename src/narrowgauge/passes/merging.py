"""Token merging: merges the tokens that a vision transformer's class token attends to least.

Each is averaged into the kept token with the most similar key. A token's size is the number of
patches in it: it weighs the average, and its logarithm is added to later attention scores.
"""

from collections.abc import Mapping

import numpy as np

from narrowgauge.graph.editor import ELEMENTWISE, Editor, Node, Op
from narrowgauge.passes.blocks import Block, blocks_of
from narrowgauge.passes.building import Term
from narrowgauge.passes.sizes import Resizer
from narrowgauge.quantize.network import Network

MARK = "/merge_tokens/"
"""This text is in the name of each node that the pass adds."""

_TOKENS, _RANK = 1, 3
_FIRST = 1e4
"""Adding this to a score outweighs any share of attention and any similarity."""
_TINY = 1e-12


def merging_sites(editor: Editor, blocks: list[Block]) -> list[Block]:
    """List the attention blocks after which no position counts, and only token 0 is used."""
    attending = [candidate for candidate in blocks if candidate.attention]
    known = {node for block in attending if _ignores_order(editor, block) for node in block.inner}
    picks = {node for node in editor.nodes if _picks_first(editor, node)}
    # An attention with one query gives one token, however many it reads.
    joins = (candidate.attention.join for candidate in attending if candidate.attention)
    picks |= {node for node in joins if (editor.shape(node.outputs[0]) or ())[1:2] == (1,)}
    tail, sites = _Tail(editor, picks, known), []
    for block in reversed(attending):
        if block.residual and tokens_after(editor, block) and block.inner[0] in known:
            tail.start_at(block.residual)
            if tail.allows_merging():
                sites.append(block)
    return sites[::-1]


class _Tail:
    """The nodes that a residual addition's result reaches, before token 0 is picked.

    An earlier block's tail usually contains a later one's, so it is extended and not walked again.
    """

    def __init__(self, editor: Editor, picks: set[Node], known: set[Node]) -> None:
        """`known` holds the nodes of the attention blocks that ignore the tokens' order."""
        self._editor, self._picks, self._known = editor, picks, known
        self._clear()

    def _clear(self) -> None:
        self._start: Node | None = None
        self._ends, self._tensors = set(self._picks), set[str]()
        self._has_matmul = self._has_output = False
        self._unconfirmed: list[Node] = []

    def start_at(self, residual: Node) -> None:
        """Move the start back to this addition."""
        added = self._editor.downstream(residual.outputs, until=self._ends)
        if self._start is not None and self._start not in added:
            self._clear()
            added = self._editor.downstream(residual.outputs, until=self._ends)
        made = {tensor for node in (residual, *added) for tensor in node.outputs}
        self._start = residual
        self._ends.update(added)
        self._tensors |= made
        self._has_matmul |= any(node.op is Op.MATMUL for node in added)
        self._has_output |= not self._editor.outputs.isdisjoint(made)
        self._unconfirmed += [node for node in added if node not in self._known]

    def allows_merging(self) -> bool:
        """Tell whether it has work to save, and treats all tokens alike."""
        # A node that passes now also passes in any longer tail.
        waiting = self._unconfirmed
        while waiting and _treats_alike(self._editor, waiting[-1], self._tensors):
            waiting.pop()
        return self._has_matmul and not self._has_output and not waiting


def tokens_after(editor: Editor, block: Block) -> int:
    """Return the count of tokens after a block, or 0 where it is open or only one is computed."""
    shape = (block.residual and editor.shape(block.residual.outputs[0])) or ()
    count = shape[_TOKENS] if len(shape) == _RANK else None
    return count if count and count > 1 else 0


def merge_tokens(editor: Editor, network: Network, counts: Mapping[str, int]) -> None:
    """Merge down to `counts` tokens after each block. A block that was pruned away is skipped."""
    blocks, resizer = blocks_of(editor, network), Resizer(editor)
    sites = {site.name for site in merging_sites(editor, blocks)}
    sizes: Term | None = None
    bias: Term | None = None
    for block in (candidate for candidate in blocks if candidate.attention):
        if bias:
            _weigh_scores(editor, block, bias)
            resizer.tails |= block.tails(block.units)
        before = sizes.shape[-1] if sizes else tokens_after(editor, block)
        if block.name in sites and before and (count := counts.get(block.name, before)) < before:
            assert block.residual is not None
            (stream,) = block.residual.outputs
            merged, sizes = _merged(editor, block, sizes, before, count)
            bias = sizes.apply(Op.LOG).reshape(0, 1, 1, count)
            editor.redirect(stream, merged.name)
            resizer.read[stream] = {_TOKENS: count}
    resizer.run()


def _picks_first(editor: Editor, node: Node) -> bool:
    taken = list(node.slices.items())
    if node.op not in (Op.PICK, Op.SLICE) or len(editor.shape(node.inputs[0]) or ()) != _RANK:
        return False
    return (
        len(taken) == 1
        and (taken[0][0] % _RANK, taken[0][1].start) == (_TOKENS, 0)
        and (node.op is Op.PICK or taken[0][1].stop == 1)
    )


def _ignores_order(editor: Editor, block: Block) -> bool:
    """Say whether the block ignores positions, with no mask, relative bias or rotary embedding."""
    inside = {
        *(projection.outputs[0] for projection in block.projections),
        *(tensor for node in block.inner for tensor in node.outputs),
    }
    mixing = (
        node for node in block.inner if node.op in (*ELEMENTWISE, Op.SELECT, Op.ATTENTION, Op.OTHER)
    )
    return all(
        operand in inside or _is_small(editor, operand) for node in mixing for operand in node.data
    )


def _is_small(editor: Editor, tensor: str) -> bool:
    values = editor.constant(tensor)
    return editor.is_row(tensor) or (values is not None and values.ndim <= 1)


def _treats_alike(editor: Editor, node: Node, later: set[str]) -> bool:
    """Say whether the node does the same to every token."""
    if node.op in ELEMENTWISE:
        return all(operand in later or _is_small(editor, operand) for operand in node.data)
    return node.op is Op.MATMUL or (node.op is Op.ALONG_AXES and node.axes in ((-1,), (2,)))


def _weigh_scores(editor: Editor, block: Block, bias: Term) -> None:
    """Add the logarithm of each token's size to a block's attention scores."""
    assert block.attention is not None
    core, count = block.attention.core, bias.shape[-1]
    if core.op is Op.ATTENTION:
        editor.connect(core, 3, bias.name)
        return
    batch, _, queries, _ = editor.shape(core.inputs[0]) or (None,) * 4
    shape = (batch, block.units, 1 if queries == 1 else count, count)
    editor.connect(core, 0, (Term(editor, block.name + MARK, core.inputs[0], shape) + bias).name)


def _merged(
    editor: Editor, block: Block, sizes: Term | None, before: int, count: int
) -> tuple[Term, Term]:
    """Build the merge. Return the tokens, and their sizes as (batch, 1, tokens)."""
    assert block.attention is not None
    assert block.residual is not None
    assert block.last.weights is not None
    heads, width, (stream,) = block.units, block.width, block.residual.outputs
    batch, channels = (editor.shape(stream) or (None,))[0], heads * width

    def term(tensor: str, size: int) -> Term:
        return Term(editor, block.name + MARK, tensor, (batch, before, size))

    tokens = term(stream, block.last.weights.outputs)
    query, keys = (
        term(layer.outputs[0], channels) for layer in (block.attention.query, block.attention.key)
    )
    if len(block.projections) == 1:
        query = term(query.name, 3 * channels)
        query, keys = (
            query.slice(1, 0, 1).slice(2, 0, channels),
            query.slice(2, channels, 2 * channels),
        )
    else:
        query = query.slice(1, 0, 1)
    # The attention's own scores are out of reach where a runtime fuses it, so one row is redone.
    by_head = query * (np.repeat(np.eye(heads), width, axis=1) / np.sqrt(width))
    scores = (keys @ by_head.swap()).swap()
    shares = (scores + sizes.apply(Op.LOG) if sizes else scores).apply(Op.SOFTMAX).reduce(Op.SUM, 1)
    worth = shares.reshape(0, before) + _FIRST * np.eye(1, before)
    order = worth.then(Op.RANK, worth.shape, sizes=(before,))
    kept, merging = order.slice(1, 0, count), order.slice(1, count, before)

    keys = keys.reshape(0, before, heads, width).reduce(Op.SUM, 2).reshape(0, before, width)
    keys = keys / ((keys * keys).reduce(Op.SUM, 2) + np.array(_TINY)).apply(Op.SQRT)
    likeness = keys.gather(kept) @ keys.gather(merging).swap() + -_FIRST * np.eye(count, 1)
    weights = likeness.equals(likeness.reduce(Op.MAX, 1))
    if sizes:
        column = sizes.reshape(0, before, 1)
        weights = weights * column.gather(merging).reshape(0, 1, before - count)
        own = column.gather(kept)
        total = weights.reduce(Op.SUM, 2) + own
        staying = tokens.gather(kept) * (own / total)
    else:
        total = weights.reduce(Op.SUM, 2) + np.ones(1)
        staying = tokens.gather(kept) / total
    return staying + (weights / total) @ tokens.gather(merging), total.reshape(0, 1, count)
