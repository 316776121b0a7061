"""Computes only the token that the model goes on to use.

A transformer that classifies reads one token of its last block's output. Everything after that
block's attention treats each token alone, so the token can be picked before it instead of after.
"""

from collections.abc import Set

from narrowgauge.graph.editor import ELEMENTWISE, Editor, Node, Op

_RANK, _TOKENS = 3, 1
"""Tensors of tokens are (batch, tokens, channels)."""
_ENDS = (0, -1)
"""Only these positions also exist in an operand that is broadcast along the tokens."""


def select_token_early(editor: Editor) -> bool:
    """Move each pick of one token as early as it can go. Say whether that spared a MatMul."""
    changed = False
    for pick in editor.nodes:
        if (token := token_of(editor, pick)) is not None:
            region = _only_feeding(editor, pick)
            if any(node.op is Op.MATMUL for node in region):
                _narrow(editor, region, token)
                changed = True
    return changed


def token_of(editor: Editor, node: Node) -> int | None:
    """Return the token that the node picks, if that is the first or the last."""
    if node.op is not Op.PICK or not has_tokens(editor, node.inputs[0]):
        return None
    ((axis, taken),) = node.slices.items()
    return taken.start if axis % _RANK == _TOKENS and taken.start in _ENDS else None


def has_tokens(editor: Editor, tensor: str) -> bool:
    """Say whether the tensor has the axes (batch, tokens, channels)."""
    return len(editor.shape(tensor) or ()) == _RANK and not editor.is_row(tensor)


def _only_feeding(editor: Editor, pick: Node) -> list[Node]:
    """List the nodes that treat each token alone, and whose results reach nothing but the pick."""

    def admits(node: Node, region: Set[Node]) -> bool:
        if len(node.outputs) != 1 or node.outputs[0] in editor.outputs:
            return False
        return editor.consumers[node.outputs[0]] <= region and treats_tokens_alone(editor, node)

    return editor.region_before(pick, admits)


def treats_tokens_alone(editor: Editor, node: Node) -> bool:
    """Say whether each token's result depends on that token and nothing else."""
    if not has_tokens(editor, node.outputs[0]):
        return False
    if node.op in ELEMENTWISE:
        return all(has_tokens(editor, operand) or editor.is_row(operand) for operand in node.inputs)
    along_channels = node.op is Op.ALONG_AXES and node.axes in ((-1,), (_RANK - 1,))
    return (along_channels or node.op is Op.MATMUL) and has_tokens(editor, node.inputs[0])


def _narrow(editor: Editor, region: list[Node], token: int) -> None:
    narrowed: dict[str, str] = {}
    for node in region:
        for slot, tensor in enumerate(node.inputs):
            if has_tokens(editor, tensor):
                if tensor not in narrowed:
                    narrowed[tensor] = editor.add_pick(node, tensor, _TOKENS, token)
                editor.connect(node, slot, narrowed[tensor])
        narrowed[node.outputs[0]] = node.outputs[0]
        editor.resize(node.outputs[0], {_TOKENS: 1})
