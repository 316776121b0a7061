"""Writing a channel shuffle that is spelled out in reshapes as ShuffleChannels and Split.

Integer convolutions keep their channels last. Those two layers can work in that layout, while
every Reshape costs a copy out of it and another back. OpenVINO finds the usual spelling itself,
but not the one that deals the channels out to several tensors.
"""

import numpy as np

from narrowgauge.formats.openvino.document import Document
from narrowgauge.formats.openvino.quantizing.editor import Editor
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.graph import Operator


def fuse_shuffles(model: Prepared) -> Document | None:
    """None where the model has no such shuffle."""
    found = [each for operator in model.graph.operators if (each := _dealt(model, operator))]
    if not found:
        return None
    editor = Editor(model.document)
    for first, hands, gathers in found:
        source = editor.network.sources[editor.target(model.ids[first.name], 0)]
        batch, channels, *rest = editor.sizes(source)
        held = int(channels) // hands
        shuffled = editor.add(
            "ShuffleChannels", f"{first.name}/shuffled", [source], axis="1", group=str(held)
        )
        axis = editor.constant(f"{first.name}/axis", np.array(1, np.int64))
        parts = editor.split(f"{first.name}/split", shuffled, axis, hands, (batch, held, *rest))
        for hand, gather in gathers.items():
            editor.hand_over(editor.output(model.ids[gather.name]), parts[hand])
    return editor.finish()


def _dealt(model: Prepared, first: Operator) -> tuple[Operator, int, dict[int, Operator]] | None:
    """(N, C, H, W) → (N·C/g, g, H·W) → (g, N·C/g, H·W) → (g, N, C/g, H, W) → g tensors."""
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
    hands, _, held, height, width = (size or 0 for size in after)
    if before[1:] != (hands * held, height, width) or rows[1:] != (hands, height * width):
        return None
    readers = model.readers(last.outputs[0])
    gathers = {
        _hand_of(model, reader) % hands: reader
        for reader in readers
        if _takes_a_hand(model, reader)
    }
    return (first, hands, gathers) if gathers and len(gathers) == len(readers) else None


def _takes_a_hand(model: Prepared, operator: Operator) -> bool:
    if operator.type != "Gather" or model.integers(operator.inputs[2]) != [0]:
        return False
    index = model.graph.tensors[operator.inputs[1]]
    return index.is_constant and index.shape == ()


def _hand_of(model: Prepared, gather: Operator) -> int:
    return (model.integers(gather.inputs[1]) or [0])[0]
