"""Two ways to spend no work on a text's padding, which the attention masks anyway.

Trimming cuts the inputs after the longest text, so it suits single texts of an open length.
Skipping packs a batch's real tokens into one row for the layers that treat each token alone, and
unpacks them for the attention.
"""

from functools import cache

from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.passes.blocks import Block, blocks_of
from narrowgauge.passes.building import Term
from narrowgauge.passes.tokens import has_tokens, treats_tokens_alone
from narrowgauge.quantize.network import Network

_MARK, _TRIM_MARK = "/skip_padding/", "/trim_padding/"


def inputs_to_trim(editor: Editor, network: Network) -> list[str]:
    """List the inputs that have a position for each token, if the model takes any length."""
    names = [name for name in network.inputs if _has_open_length(editor, name)]
    is_open = mask_input(editor, network) in names
    return names if is_open and _masked_blocks(editor, network) else []


def trim_padding(editor: Editor, network: Network) -> None:
    """Cut the inputs after their last real token. Outputs for each token keep their length."""
    name = mask_input(editor, network)
    assert name is not None
    mask = Term(editor, _TRIM_MARK, name, editor.shape(name) or ())

    def with_length(op: Op, tensor: str) -> str:
        shape = editor.shape(tensor) or ()
        return Term(editor, tensor + _TRIM_MARK, tensor, shape).then(op, shape, mask).name

    for tensor in inputs_to_trim(editor, network):
        editor.redirect(tensor, with_length(Op.TRIM, tensor))
    for tensor in sorted(editor.outputs):
        if _has_open_length(editor, tensor):
            editor.replace_output(tensor, with_length(Op.UNTRIM, tensor))


def packing_sites(editor: Editor, network: Network) -> list[Node]:
    """List the nodes that can work on packed tokens, in running order."""
    if not (blocks := _masked_blocks(editor, network)):
        return []
    inner = {node for block in blocks for node in block.inner}
    starts = {projection.inputs[0] for projection in blocks[0].projections}
    starts |= {block.attention.join.outputs[0] for block in blocks if block.attention}
    packed, sites = set[str](), []
    for node in (outer for outer in editor.nodes if outer not in inner):
        tokens = [operand for operand in node.data if has_tokens(editor, operand)]
        follows = not packed.isdisjoint(tokens) or (
            node.op is Op.MATMUL and tokens[:1] and tokens[0] in starts
        )
        is_sized = all(token in packed or _width(editor, network, token) for token in tokens)
        is_whole = all(_is_every_token(editor, token) for token in tokens)
        if follows and is_sized and is_whole and treats_tokens_alone(editor, node):
            packed.update(node.outputs)
            sites.append(node)
    return sites


def skip_padding(editor: Editor, network: Network) -> None:
    """Pack the tokens. An output for each token then has another token's values at padding."""
    nodes, name = packing_sites(editor, network), mask_input(editor, network)
    assert name is not None
    mask = Term(editor, _MARK, name, editor.shape(name) or ())
    packed = {node.outputs[0]: None for node in nodes}

    @cache
    def converted(tensor: str) -> str:
        shape, width = editor.shape(tensor) or (), _width(editor, network, tensor)
        term = Term(editor, tensor + _MARK, tensor, shape)
        if tensor in packed:
            return term.then(Op.UNPACK, (*shape[:2], width or None), mask).name
        return term.then(Op.PACK, (1, None, width), mask, sizes=(width,)).name

    for node in nodes:
        editor.set_sizes(node.outputs[0], {0: 1, 1: None})
    for node in editor.nodes:
        for tensor in dict.fromkeys(node.inputs):
            is_packed = node.outputs and node.outputs[0] in packed
            if tensor and has_tokens(editor, tensor) and bool(is_packed) != (tensor in packed):
                editor.redirect(tensor, converted(tensor), [node])
    for block in blocks_of(editor, network):  # their targets would need the tokens unpacked
        for node, tail in block.tails(block.units).items():
            editor.retarget(node, (0, 0, *tail), editor.shape(node.outputs[0]) or ())
    for tensor in (made for made in packed if made in editor.outputs):
        editor.replace_output(tensor, converted(tensor))


def mask_input(editor: Editor, network: Network) -> str | None:
    """Name the input that marks a text's real tokens, if the model has one."""
    named = (name for name in network.inputs if "mask" in name.lower())
    return next((name for name in named if len(editor.shape(name) or ()) == 2), None)


def _masked_blocks(editor: Editor, network: Network) -> list[Block]:
    """List the attention blocks, or none unless the model can do without its padding."""
    blocks = [block for block in blocks_of(editor, network) if block.attention]
    mask = mask_input(editor, network)
    return blocks if editor.has_open_shapes and mask and _is_one_text(editor, blocks, mask) else []


def _has_open_length(editor: Editor, tensor: str) -> bool:
    return (editor.shape(tensor) or ())[1:2] == (None,)


def _is_one_text(editor: Editor, blocks: list[Block], mask: str) -> bool:
    """Say whether this mask covers every block. A decoder or a second tower has its own tokens."""
    matmuls = {node for node in editor.nodes if node.op is Op.MATMUL}
    masked = set(editor.downstream([mask], until=matmuls))

    def before_pick(tensor: str) -> str:
        maker = editor.producers.get(tensor)
        return maker.inputs[0] if maker and maker.op is Op.PICK else tensor

    return all(
        block.attention
        and block.attention.core in masked
        and len({before_pick(projection.inputs[0]) for projection in block.projections}) == 1
        for block in blocks
    )


def _width(editor: Editor, network: Network, tensor: str) -> int:
    weights = (layer.weights.inputs for layer in network.consumers(tensor) if layer.weights)
    return (editor.shape(tensor) or (None,))[-1] or next(weights, 0)


def _is_every_token(editor: Editor, tensor: str) -> bool:
    return (editor.shape(tensor) or ())[1] != 1
