"""Carries a change of size, such as fewer tokens, through the nodes that it reaches."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from narrowgauge.errors import ModelError
from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.graph.tensor import Shape

Sizes = dict[int, int | None]
"""The new size along each axis that has changed. None where only a run would tell."""


@dataclass
class Resizer:
    """Propagates shapes. A pass says what it changes, and `run` tells the editor what follows."""

    editor: Editor
    made: dict[str, Sizes] = field(default_factory=lambda: defaultdict(dict))
    """The changed sizes of each tensor that a node now makes differently."""
    read: dict[str, Sizes] = field(default_factory=dict)
    """The sizes of the tensor that each of these tensors' readers now get in its place."""
    tails: dict[Node, tuple[int, ...]] = field(default_factory=dict)
    """Reshapes that are to keep their first two axes, each with the sizes that follow those."""

    def run(self) -> None:
        """Update every shape, or raise where the format needs a size that cannot be known."""
        for node in self.editor.nodes:
            for tensor in node.outputs:
                sizes = self._of(node, tensor) | self.made[tensor]
                old = self.editor.shape(tensor) or ()
                sizes = {
                    position: size
                    for position, size in sizes.items()
                    if old[position:] and size != old[position]
                }
                if None in sizes.values() and not self.editor.has_open_shapes:
                    raise ModelError(f"The layer {node.name} takes no other size.")
                if tensor in self.editor.outputs:  # a port keeps what it declares
                    sizes = {axis: size for axis, size in sizes.items() if size}
                self.made[tensor] = sizes
                if sizes:
                    self.editor.set_sizes(tensor, sizes)
            if (tail := self.tails.get(node)) is not None:
                self.editor.retarget(node, (0, 0, *tail), self.shape(node.outputs[0]))

    def shape(self, tensor: str) -> Shape:
        """Return the tensor's shape as its node now makes it."""
        sizes = enumerate(self.editor.shape(tensor) or ())
        return tuple(self.made[tensor].get(axis, size) for axis, size in sizes)

    def _of(self, node: Node, tensor: str) -> Sizes:
        """Work out how one output's sizes follow from the changes in the node's inputs."""
        changed, result = Sizes(), self.editor.shape(tensor)
        for slot, name in enumerate(node.inputs):
            sizes: Mapping[int, int | None] = self.read.get(name, self.made[name])
            given = self.editor.shape(name) if sizes and name in node.data else None
            for axis, size in sizes.items() if given and result else ():
                assert given is not None
                assert result is not None
                if node not in self.tails:
                    changed |= _carried(node, slot, axis, size, given, result)
                elif (0, 0, *self.tails[node])[axis : axis + 1] == (0,):
                    changed[axis] = size
        return changed | {
            position: size for position, size in enumerate(self.tails.get(node, ()), 2) if size
        }


def _carried(
    node: Node, slot: int, axis: int, size: int | None, given: Shape, result: Shape
) -> Sizes:
    """Return how a new size on one axis of one input changes the node's result."""
    from_end, old = axis - len(given), given[axis]
    along = {named % len(given) for named in (*node.axes, *node.slices)}
    match node.op:
        case Op.TRANSPOSE:
            return {node.axes.index(axis): size}
        case Op.PRODUCT if from_end >= -2:
            return {} if from_end == node.axes[slot] else {len(result) - 2 + slot: size}
        case Op.ATTENTION:
            return {} if slot else {axis: size}
        case Op.MATMUL if from_end == -1:
            return {}
        case Op.ALONG_AXES | Op.PICK if axis in along and given != result:
            return {}
        case Op.ALONG_AXES | Op.PICK if len(result) < len(given):
            return {axis - sum(reduced < axis for reduced in along): size}
        case Op.CONVOLUTION | Op.WINDOW | Op.PAD:
            # Whatever the window and the padding, a whole stride less is one position less.
            stride, made = node.sizes[axis] if node.sizes else 1, result[axis]
            if size is None or old is None or made is None or (old - size) % stride:
                return {axis: None}
            return {axis: left if (left := made - (old - size) // stride) > 0 else None}
    for place in (len(result) + from_end, axis):
        if node.op is not Op.RESHAPE and 0 <= place < len(result) and result[place] == old:
            return {place: size}
    return dict.fromkeys(range(len(result)))
