"""Folds YOLO's Focus layer into the convolution after it.

Stacking the four pixels of every 2×2 cell as channels and then convolving equals one convolution
of twice the window and stride. Runtimes take the slices with slow reference kernels.
"""

from itertools import product

import numpy as np

from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.graph.tensor import Array

_CELL = set(product((0, 1), repeat=2))
_RANK = 4
_TO_THE_END = 2**31 - 1


def fold_focus(editor: Editor) -> bool:
    """Fold every Focus layer, and say whether there was one."""
    folded = [_fold(editor, node) for node in editor.nodes if node.op is Op.CONVOLUTION]
    return any(folded)


def _fold(editor: Editor, convolution: Node) -> bool:
    """Fold the Focus layer before this convolution, if there is one."""
    # Converters put a padding and a change of layout in between. Each has its axis of channels.
    chain = {convolution: convolution.axes[0]}
    node, channels = convolution, convolution.axes[0]
    while (maker := editor.producers.get(node.inputs[0])) and maker.op in (Op.PAD, Op.TRANSPOSE):
        if editor.consumers[node.inputs[0]] != {node} or node.inputs[0] in editor.outputs:
            return False
        chain[node := maker] = channels
        if node.op is Op.TRANSPOSE:
            channels = node.axes[channels]
        elif (amounts := editor.constant(node.inputs[1])) is None or amounts[channels].any():
            return False
    if maker is None or maker.op is not Op.CONCAT or maker.axes[0] % _RANK != channels:
        return False
    parts = [part for operand in maker.inputs if (part := _pixels_of(editor, operand, channels))]
    sources, corners = {source for source, _ in parts}, [corner for _, corner in parts]
    is_focus = len(maker.inputs) == len(_CELL) and set(corners) == _CELL and len(sources) == 1
    keeps_sides = all(_keeps_sides(link, chain[link]) for link in chain if link.op is Op.TRANSPOSE)
    if not (is_focus and keeps_sides) or (old := editor.constant(convolution.inputs[1])) is None:
        return False
    editor.connect(node, 0, sources.pop())
    for link in list(chain)[1:]:
        _unstack(editor, link, chain[link])
    weights = _interleaved(old, corners, chain[convolution])
    editor.connect(convolution, 1, editor.add_constant(f"{convolution.name}/focus", weights))
    editor.spread_window(convolution, 2)
    return True


def _keeps_sides(transpose: Node, channels: int) -> bool:
    others = [axis for place, axis in enumerate(transpose.axes) if place != channels]
    return others[0] == 0 and others == sorted(others)


def _pixels_of(editor: Editor, tensor: str, channels: int) -> tuple[str, tuple[int, ...]] | None:
    """Return the image and the corner, if this tensor is that image's [row::2, column::2]."""
    sides, starts = [axis for axis in range(1, _RANK) if axis != channels], dict[int, int]()
    while len(starts) < len(sides):
        maker = editor.producers.get(tensor)
        if maker is None or maker.op is not Op.SLICE or not maker.slices:
            return None
        tensor = maker.inputs[0]
        shape = editor.shape(tensor) or (None,) * _RANK
        for axis, taken in maker.slices.items():
            is_new_side = axis % _RANK in sides and axis % _RANK not in starts
            if not is_new_side or taken.step != 2 or taken.stop < (shape[axis] or _TO_THE_END):
                return None
            starts[axis % _RANK] = taken.start
    return tensor, tuple(starts[axis] for axis in sides)


def _unstack(editor: Editor, node: Node, channels: int) -> None:
    """Make a padding or a transpose fit the image itself."""
    if node.op is Op.PAD and (amounts := editor.constant(node.inputs[1])) is not None:
        doubled = np.concatenate([amounts[:1], 2 * amounts[1:]])
        editor.connect(node, 1, editor.add_constant(f"{node.name}/focus", doubled))
    sizes = enumerate(editor.shape(node.outputs[0]) or ())
    editor.resize(
        node.outputs[0],
        {axis: n // len(_CELL) if axis == channels else 2 * n for axis, n in sizes if axis and n},
    )


def _interleaved(weights: Array, corners: list[tuple[int, ...]], channels: int) -> Array:
    """Spread the weights of the four stacked corners over a window of twice the size."""
    parts = np.split(np.moveaxis(weights, channels, 1), len(_CELL), axis=1)
    spread = np.zeros((*parts[0].shape[:2], *np.multiply(parts[0].shape[2:], 2)), np.float32)
    for (row, column), part in zip(corners, parts, strict=True):
        spread[:, :, row::2, column::2] = part
    return np.moveaxis(spread, 1, channels)
