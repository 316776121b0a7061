"""Makes a speech encoder with a fixed window, such as Whisper's, skip the silence that pads a clip.

Each position that is kept has its own position embedding. The window's last positions are kept
too, since without them the decoder does not notice that the speech has ended.
"""

import numpy as np

from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.graph.tensor import Array
from narrowgauge.passes.building import Term
from narrowgauge.quantize.folder_plan import AudioTrim

FEATURES = "input_features"
_PREFIX = "trim_audio/"


def trim_audio(editor: Editor, trim: AudioTrim) -> None:
    """Drop the padding from the features and from the position embedding, for the whole batch."""
    addition, table = _position_addition(editor)
    readers = list(editor.consumers[FEATURES])
    features = Term(editor, _PREFIX, FEATURES, (None, None, trim.positions * trim.stride))
    floats = features.apply(Op.TO_FLOAT)
    kept = _kept_positions(_last_sounding(floats, trim), trim)
    kept_frames = (kept.reshape(trim.positions, 1) * np.ones(trim.stride)).reshape(-1)
    trimmed = features.then(Op.KEEP, (None, None, None), kept_frames, axes=(2,))
    editor.redirect(FEATURES, trimmed.name, readers)
    embedding = Term(editor, _PREFIX, table, (trim.positions, None))
    editor.redirect(table, embedding.then(Op.KEEP, (None, None), kept, axes=(-2,)).name, [addition])
    for node in editor.downstream(addition.outputs):
        _open_length(editor, node, trim.positions)


def _position_addition(editor: Editor) -> tuple[Node, str]:
    """Find the addition of the position embedding, and that embedding.

    It is the first constant that is added once the convolutions' result has been transposed.
    """
    after_features = editor.downstream([FEATURES])
    computed = {tensor for node in after_features for tensor in node.outputs}
    transpose = next((node for node in after_features if node.op is Op.TRANSPOSE), None)
    for node in editor.readers(transpose.outputs[0]) if transpose else ():
        if node.op is Op.ADD and len(constants := set(node.inputs) - computed) == 1:
            return node, constants.pop()
    raise ModelError("The encoder adds no position embedding after its convolutions.")


def _last_sounding(features: Term, trim: AudioTrim) -> Term:
    """Count the positions up to the end of the batch's longest clip.

    Padding gives the same frame over and over, so the sound ends with the last other frame.
    """
    frames = trim.positions * trim.stride
    differs = _not(features.equals(features.slice(2, frames - 1, frames)))
    sounding = differs.reduce(Op.MAX, 1).reduce(Op.MAX, 0).reshape(frames)
    return (sounding * (np.arange(frames) // trim.stride + 1)).reduce(Op.MAX, 0)


def _kept_positions(end: Term, trim: AudioTrim) -> Term:
    """Give 1 for each position to keep, and 0 for the others."""
    is_unchecked = _reaches(end, np.array(trim.longest + 1))
    count = (end + np.array(trim.margin)).at_least(np.array(trim.floor))
    count = count.at_least(is_unchecked * np.array(trim.positions))
    numbers = np.arange(1, trim.positions + 1)
    in_tail = numbers > trim.positions - trim.tail
    return _either(_reaches(count, numbers), in_tail)


def _reaches(values: Term, bounds: Array) -> Term:
    """Give 1 where a value is at least its bound, and 0 elsewhere."""
    return values.at_least(bounds).equals(values)


def _either(flags: Term, others: Array) -> Term:
    return flags.at_least(others)


def _not(flags: Term) -> Term:
    return flags * np.array(-1) + np.array(1)


def _open_length(editor: Editor, node: Node, positions: int) -> None:
    """Let a reshape to the window's full length take any length."""
    target = editor.constant(node.inputs[1]) if node.op is Op.RESHAPE else None
    if target is not None and target.ndim == 1 and positions in target[1:2]:
        editor.retarget(node, (int(target[0]), 0, *map(int, target[2:])), ())
