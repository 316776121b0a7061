"""Writes new operators into a model, as one would write NumPy."""

from dataclasses import dataclass

import numpy as np

from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.graph.tensor import Array, Shape


@dataclass(frozen=True)
class Term:
    """A tensor to compute with. Each operation adds a node whose name starts with `prefix`."""

    editor: Editor
    prefix: str
    name: str
    shape: Shape

    def __add__(self, other: "Term | Array") -> "Term":
        return self._with(Op.ADD, other)

    def __mul__(self, other: "Term | Array") -> "Term":
        return self._with(Op.MULTIPLY, other)

    def __truediv__(self, other: "Term | Array") -> "Term":
        return self._with(Op.DIVIDE, other)

    def __matmul__(self, other: "Term") -> "Term":
        return self.then(Op.PRODUCT, (*self.shape[:-1], other.shape[-1]), other)

    def equals(self, other: "Term") -> "Term":
        """Give 1 where the two are equal, and 0 elsewhere."""
        return self._with(Op.EQUAL, other)

    def at_least(self, other: "Term | Array") -> "Term":
        """Take the larger of the two at each position."""
        return self._with(Op.MAXIMUM, other)

    def apply(self, op: Op) -> "Term":
        """Apply an operator that keeps the shape."""
        return self.then(op, self.shape)

    def reduce(self, op: Op, axis: int) -> "Term":
        """Reduce along an axis, which stays with a size of 1."""
        return self.then(op, self.sized({axis: 1}), axes=(axis,))

    def swap(self) -> "Term":
        """Swap the last two of three axes."""
        first, rows, columns = self.shape
        return self.then(Op.TRANSPOSE, (first, columns, rows), axes=(0, 2, 1))

    def reshape(self, *sizes: int) -> "Term":
        """Reshape. A size of 0 keeps that axis as it is."""
        shape = tuple(size or self.shape[axis] for axis, size in enumerate(sizes))
        return self.then(Op.RESHAPE, shape, sizes=sizes)

    def slice(self, axis: int, start: int, stop: int) -> "Term":
        """Slice an axis, counting from its start."""
        node = Node(
            self._named(Op.SLICE), Op.SLICE, (self.name,), (), slices={axis: slice(start, stop)}
        )
        return self._result(node, self.sized({axis: stop - start}))

    def gather(self, positions: "Term") -> "Term":
        """Gather along axis 1, with its own positions for each sample of the batch."""
        return self.then(Op.GATHER_EACH, self.sized({1: positions.shape[1]}), positions)

    def sized(self, sizes: dict[int, int | None]) -> Shape:
        """Return its shape, with other sizes along these axes."""
        return tuple(sizes.get(axis, size) for axis, size in enumerate(self.shape))

    def then(
        self,
        op: Op,
        shape: Shape,
        *others: "Term",
        axes: tuple[int, ...] = (),
        sizes: tuple[int, ...] = (),
    ) -> "Term":
        """Apply any operator, with this tensor as its first input."""
        inputs = (self.name, *(other.name for other in others))
        return self._result(Node(self._named(op), op, inputs, (), axes, sizes=sizes), shape)

    def _with(self, op: Op, other: "Term | Array") -> "Term":
        if not isinstance(other, Term):
            values = np.asarray(other, np.float32)
            name = self.editor.add_constant(f"{self.prefix}constant", values)
            other = Term(self.editor, self.prefix, name, values.shape)
        rank = max(len(self.shape), len(other.shape))
        padded = ((1,) * (rank - len(term.shape)) + term.shape for term in (self, other))
        shape = tuple(b if a == 1 else a for a, b in zip(*padded, strict=True))
        return self.then(op, shape, other)

    def _named(self, op: Op) -> str:
        return self.prefix + op.name.lower()

    def _result(self, node: Node, shape: Shape) -> "Term":
        return Term(self.editor, self.prefix, self.editor.add(node, shape), shape)
