"""Takes neurons, heads and whole blocks out of a model."""

from collections.abc import Mapping

import numpy as np

from narrowgauge.document import Record
from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import ELEMENTWISE, Editor, Node, Op
from narrowgauge.graph.tensor import Array
from narrowgauge.passes.blocks import Block, blocks_of, nodes_of
from narrowgauge.passes.sizes import Resizer
from narrowgauge.quantize.network import Layer, Network
from narrowgauge.quantize.plan import Packed

_BIAS = 2
"""The slot of the bias, in a MatMul that adds its own."""


class Pruning(Record):
    """The neurons or heads that one block keeps, and the refitted layer that sums them."""

    kept: tuple[int, ...]
    weights: Packed | None
    """The new weights, as (outputs, kept channels), or None where nothing is kept."""
    bias: Packed | None


def prune(editor: Editor, network: Network, prunings: Mapping[str, Pruning]) -> None:
    """Prune the blocks, whose Prunings are given by their names."""
    blocks, resizer = {block.name: block for block in blocks_of(editor, network)}, Resizer(editor)
    for name, pruning in prunings.items():
        if name not in blocks or not _fits(pruning, blocks[name]):
            raise ModelError(f"There is no block {name!r} that can be pruned so.")
        if pruning.kept:
            _narrow(editor, blocks[name], pruning, resizer)
        else:
            _remove(editor, blocks[name], pruning)
    resizer.run()


def without_a_unit(block: Block) -> Pruning:
    """Drop a block's last unit with no refit, to see whether the model then runs at all."""
    assert block.last.weights is not None
    weights = block.last.weights.matrix()[:, 0, : -block.width]
    return Pruning(kept=tuple(range(block.units - 1)), weights=weights, bias=block.last.bias)


def channels_of(units: Array, width: int) -> Array:
    """Return the channels of these neurons or heads, in their order."""
    return np.ravel(np.asarray(units, int)[:, None] * width + np.arange(width))


def _fits(pruning: Pruning, block: Block) -> bool:
    assert block.last.weights is not None
    outputs, count = block.last.weights.outputs, len(pruning.kept)
    shapes = [None if array is None else array.shape for array in (pruning.weights, pruning.bias)]
    return (
        set(pruning.kept) <= set(range(block.units))
        and shapes[0] == ((outputs, count * block.width) if count else None)
        and shapes[1] == (None if block.last.bias is None else (outputs,))
        and bool(count or block.residual)
    )


def _remove(editor: Editor, block: Block, pruning: Pruning) -> None:
    """Replace a block by its mean result, or by zero if it has no bias."""
    assert block.last.weights is not None
    mean = np.zeros(block.last.weights.outputs) if pruning.bias is None else pruning.bias
    tensor = block.last.outputs[0]
    while (reader := editor.readers(tensor)[0]) != block.residual:  # a scaling of a row is a row
        (operand,) = (np.asarray(editor.constant(name)) for name in reader.data if name != tensor)
        mean = (mean + operand if reader.op is Op.ADD else mean * operand).ravel()
        tensor = reader.outputs[0]
    editor.redirect(tensor, editor.add_constant(f"{block.name}/mean", mean.astype(np.float32)))


def _narrow(editor: Editor, block: Block, pruning: Pruning, resizer: Resizer) -> None:
    """Cut the projections and the last layer down to the kept units."""
    channels, whole = channels_of(np.array(pruning.kept), block.width), block.units * block.width
    for layer in block.projections:
        assert layer.weights is not None
        rows = np.add.outer(np.arange(0, layer.weights.outputs, whole), channels).ravel()
        bias = None if layer.bias is None else layer.bias[rows]
        _set_weights(editor, layer, layer.weights.matrix()[rows, 0], bias)
        resizer.made[nodes_of(layer, editor)[0].outputs[0]] = {_last_axis(editor, layer): len(rows)}
    _set_weights(editor, block.last, np.asarray(pruning.weights), pruning.bias)
    for node in (inner for inner in block.inner if inner.op in ELEMENTWISE):
        _narrow_constants(editor, node, whole, channels)
    resizer.tails |= block.tails(len(pruning.kept))


def _last_axis(editor: Editor, layer: Layer) -> int:
    return len(editor.shape(layer.outputs[0]) or "?") - 1


def _narrow_constants(editor: Editor, node: Node, whole: int, channels: Array) -> None:
    """Cut a node's constants for each channel, such as a separate bias, down to the kept ones."""
    for slot, values in enumerate(map(editor.constant, node.inputs)):
        if values is not None and values.size == whole > 1 and values.shape[-1] == whole:
            narrow = np.ascontiguousarray(values[..., channels])
            editor.connect(node, slot, editor.add_constant(f"{node.name}/pruned", narrow))


def _set_weights(editor: Editor, layer: Layer, matrix: Array, bias: Array | None) -> None:
    assert layer.weights is not None
    matmul, *addition = nodes_of(layer, editor)
    native = np.ascontiguousarray(matrix.T if layer.weights.output_axis else matrix, np.float32)
    editor.connect(matmul, 1, editor.add_constant(f"{layer.name}/pruned", native))
    if bias is None:
        return
    holder, slot, rank = matmul, _BIAS, 1
    if addition:
        holder, slot = addition[0], 1 - addition[0].inputs.index(matmul.outputs[0])
        rank = np.ndim(editor.constant(holder.inputs[slot]))  # type: ignore[arg-type]
    values = np.array(bias, np.float32, ndmin=rank)
    editor.connect(holder, slot, editor.add_constant(f"{layer.name}/pruned_bias", values))
