"""Ends a transformer after an inner block, with a linear head in place of all that followed."""

import numpy as np

from narrowgauge.document import Record
from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import Editor, Op
from narrowgauge.passes.building import Term
from narrowgauge.passes.tokens import has_tokens
from narrowgauge.quantize.plan import Packed

MARK = "/exit_head/"


class ExitHead(Record):
    """A head that predicts the class scores from the first token and from the mean of all."""

    after: str
    """The name of the residual addition whose result it reads."""
    mask: str | None
    """The input that tells the real tokens from the padding, if the model has one."""
    weights: Packed
    """The weights, as (2, channels, classes): for the first token, and for the mean."""
    bias: Packed
    gives_probabilities: bool


def end_at(editor: Editor, head: ExitHead) -> None:
    """Make the head give the model's only output, which leaves the later blocks unused."""
    node = editor.by_name.get(head.after)
    if node is None or not has_tokens(editor, node.outputs[0]) or len(editor.outputs) != 1:
        raise ModelError(f"There is no block that ends in {head.after!r}.")
    shape = editor.shape(node.outputs[0]) or ()
    tokens = Term(editor, MARK, node.outputs[0], (*shape[:2], head.weights.shape[1]))
    for_first, for_mean = (
        Term(editor, MARK, editor.add_constant(f"{MARK}weights", weights), weights.shape)
        for weights in head.weights
    )
    scores = tokens.slice(1, 0, 1) @ for_first + _mean(tokens, head.mask) @ for_mean
    scores = scores.reshape(0, len(head.bias)) + head.bias
    (output,) = editor.outputs
    editor.replace_output(
        output, (scores.apply(Op.SOFTMAX) if head.gives_probabilities else scores).name
    )


def _mean(tokens: Term, mask: str | None) -> Term:
    """Average each sample's real tokens, as (batch, 1, channels)."""
    if mask is None:
        first_channel = tokens.slice(2, 0, 1)
        is_real = first_channel.equals(first_channel)
    else:
        given = Term(tokens.editor, MARK, mask, tokens.shape[:2])
        is_real = given.apply(Op.TO_FLOAT).reshape(0, 0, 1)
    count = is_real.reduce(Op.SUM, 1).at_least(np.ones(()))
    return (tokens * is_real).reduce(Op.SUM, 1) / count
