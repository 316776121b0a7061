"""Rewrites any product of an activation and constant weights as a plain MatMul.

That is the activation times a matrix along its last axis, the one form that has integer kernels.
Transposes and reshapes do the rest.
"""

import math
import re
from string import ascii_letters

import numpy as np

from narrowgauge.graph.editor import Editor, Node, Op
from narrowgauge.graph.tensor import Array, Shape
from narrowgauge.passes.building import Term
from narrowgauge.quantize.subgraphs import AS_MATMUL

CONTRACTIONS = "contractions-as-matmul"


def contractions_as_matmul(editor: Editor) -> bool:
    """Rewrite every such product, and say whether there was one. Batched weights are left."""
    moved: dict[str, str] = {}
    for node in editor.nodes:
        if not (equation := editor.equation(node)) or len(node.inputs) != 2:
            continue
        constants = [editor.constant(operand) for operand in node.inputs]
        slot = int(constants[0] is None)
        weights, data = constants[slot], node.inputs[1 - slot]
        if weights is None or weights.dtype != np.float32 or constants[1 - slot] is not None:
            continue
        shapes = [weights.shape if position == slot else editor.shape(data) for position in (0, 1)]
        if weights.size and (terms := _labels(equation, shapes)):
            shape = shapes[1 - slot] or (None,) * len(terms[1 - slot])
            term = Term(editor, f"{node.name}/", moved.get(data, data), shape)
            labels = terms[1 - slot], terms[slot], terms[2]
            if result := _contracted(node, term, weights, *labels):
                moved[node.outputs[0]] = result.name
                editor.redirect(node.outputs[0], result.name)
    for old, new in moved.items():
        if old in editor.outputs:
            editor.replace_output(old, new)
    return bool(moved)


def _labels(equation: str, shapes: list[Shape | None]) -> list[str] | None:
    """Return a letter for each axis of both operands and the result, or None without ranks."""
    given, arrow, result = equation.replace(" ", "").partition("->")
    spare = "".join(letter for letter in ascii_letters if letter not in equation)
    terms, most = [], 0
    for term, shape in zip(given.split(","), shapes, strict=True):
        if "..." in term:
            if shape is None or (count := len(shape) - len(term) + len("...")) < 0:
                return None
            term, most = term.replace("...", spare[:count][::-1]), max(most, count)
        terms.append(term)
    if not arrow:
        once = (letter for letter in re.findall(r"\w", given) if given.count(letter) == 1)
        result = "..." + "".join(sorted(once))
    terms.append(result.replace("...", spare[:most][::-1]))
    return terms if all(len(set(letters)) == len(letters) for letters in terms) else None


def _contracted(
    node: Node, data: Term, weights: Array, left: str, right: str, result: str
) -> Term | None:
    """Build the transposes, the MatMul and the reshapes, or return None if that cannot be done."""
    sizes = dict(zip(right, weights.shape, strict=True))
    kept = [letter for letter in left if letter in result]
    summed = [letter for letter in left if letter not in result]
    made = [letter for letter in result if letter not in left]
    others = [letter for letter in right if letter not in (*summed, *made)]
    given = dict(zip(left, data.shape, strict=True))
    is_summed = summed and all(
        letter in sizes and given[letter] in (None, sizes[letter]) for letter in summed
    )
    if not is_summed or not made or any(sizes[other] != 1 for other in others):
        return None
    width = math.prod(sizes[letter] for letter in summed)
    order = [right.index(letter) for letter in (*others, *summed, *made)]
    matrix = np.ascontiguousarray(weights.transpose(order)).reshape(width, -1)
    rows = _transposed(data, [left.index(letter) for letter in (*kept, *summed)])
    if len(summed) > 1:
        rows = rows.reshape(*[0] * len(kept), width)
    editor, shape = data.editor, (*rows.shape[:-1], matrix.shape[1])
    inputs = rows.name, editor.add_constant(f"{node.name}/weights", matrix)
    name = editor.add(Node(node.name + AS_MATMUL, Op.PRODUCT, inputs, ()), shape)
    product = Term(editor, data.prefix, name, shape)
    if len(made) > 1:
        product = product.reshape(*[0] * len(kept), *(sizes[letter] for letter in made))
    return _transposed(product, [[*kept, *made].index(letter) for letter in result])


def _transposed(term: Term, order: list[int]) -> Term:
    if order == sorted(order):
        return term
    return term.then(Op.TRANSPOSE, tuple(term.shape[axis] for axis in order), axes=tuple(order))
