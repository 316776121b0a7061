"""Rewrites a channel shuffle that is spelled out in reshapes as ShuffleChannels and Split.

Integer convolutions keep their channels last. Those two layers can work in that layout, while
every Reshape costs a copy out of it and another back. OpenVINO finds the usual spelling itself,
but not the one that splits the channels among several tensors.
"""

import numpy as np

from narrowgauge.formats.openvino.document import IrDocument
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.graph import Operator


def fuse_shuffles(model: Prepared) -> IrDocument | None:
    """Return the IR with its shuffles rewritten, or None if it has none."""
    shuffles = [
        shuffle
        for operator in model.graph.operators
        if (shuffle := _match_shuffle(model, operator))
    ]
    if not shuffles:
        return None
    editor = LayerEditor(model.document)
    for first, groups, gathers in shuffles:
        source = editor.network.sources[editor.target(model.ids[first.name], 0)]
        batch, channels, *rest = editor.sizes(source)
        held = int(channels) // groups
        shuffled = editor.add(
            "ShuffleChannels", f"{first.name}/shuffled", [source], axis="1", group=str(held)
        )
        axis = editor.constant(f"{first.name}/axis", np.array(1, np.int64))
        parts = editor.split(f"{first.name}/split", shuffled, axis, groups, (batch, held, *rest))
        for hand, gather in gathers.items():
            editor.hand_over(editor.output(model.ids[gather.name]), parts[hand])
    return editor.finish()


def _match_shuffle(
    model: Prepared, first: Operator
) -> tuple[Operator, int, dict[int, Operator]] | None:
    """Match a shuffle that starts at a Reshape. Return it, the group count g and the Gathers.

    Its steps are (N, C, H, W) → (N·C/g, g, H·W) → (g, N·C/g, H·W) → (g, N, C/g, H, W) → g tensors.
    """
    if first.type != "Reshape" or not model.is_float(first.inputs[0]):
        return None
    turn = model.sole_reader(first.outputs[0])
    if turn is None or turn.type != "Transpose" or model.integers(turn.inputs[1]) != [1, 0, 2]:
        return None
    last = model.sole_reader(turn.outputs[0])
    if last is None or last.type != "Reshape":
        return None
    before, rows, after = (
        model.graph.tensors[index].shape or ()
        for index in (first.inputs[0], first.outputs[0], last.outputs[0])
    )
    if len(before) != 4 or len(after) != 5 or not all((*before[1:], after[0], after[2])):
        return None
    groups, _, held, height, width = (size or 0 for size in after)
    if before[1:] != (groups * held, height, width) or rows[1:] != (groups, height * width):
        return None
    readers = model.readers(last.outputs[0])
    gathers = {
        _hand_of(model, reader) % groups: reader
        for reader in readers
        if _picks_one_group(model, reader)
    }
    return (first, groups, gathers) if gathers and len(gathers) == len(readers) else None


def _picks_one_group(model: Prepared, operator: Operator) -> bool:
    """Say whether an operator picks one group, by a constant index on the first axis."""
    if operator.type != "Gather" or model.integers(operator.inputs[2]) != [0]:
        return False
    index = model.graph.tensors[operator.inputs[1]]
    return index.is_constant and index.shape == ()


def _hand_of(model: Prepared, gather: Operator) -> int:
    return (model.integers(gather.inputs[1]) or [0])[0]
