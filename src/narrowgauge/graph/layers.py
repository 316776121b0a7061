"""Describes layers from their types, options and shapes."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from narrowgauge.graph.cost import products
from narrowgauge.graph.elements import element_count
from narrowgauge.graph.operator import Kind, Operator, Window, padding_name
from narrowgauge.graph.tensor import Shape, Tensor

_AUTOMATIC = {"SAME_UPPER": "SAME", "SAME_LOWER": "SAME_LOWER", "VALID": "VALID"}


class LayerFacts(NamedTuple):
    """The fields of an Operator that follow from its type and shapes."""

    kind: Kind = Kind.OTHER
    window: Window | None = None
    multiply_accumulates: int | None = 0


Describer: TypeAlias = Callable[
    [str, Mapping[str, Any], Sequence[Shape | None], Shape | None], LayerFacts
]
"""A function of an operator's type, options, input shapes and first output's shape."""


def described(operator: Operator, tensors: Sequence[Tensor], describe: Describer) -> Operator:
    """Return the operator with its kind, window and work. An omitted input counts as empty."""
    *inputs, output = (
        tensors[index].working_shape if index >= 0 else (0,)
        for index in (*operator.inputs, (*operator.outputs, -1)[0])
    )
    layer = describe(operator.type, operator.options, inputs, output)
    return operator if layer == LayerFacts() else replace(operator, **layer._asdict())


def sum_of(counts: Iterable[int | None]) -> int | None:
    """Return the total, or None if any count is unknown."""
    listed = list(counts)
    return None if None in listed else sum(filter(None, listed))


def first_known(*counts: int | None) -> int | None:
    """Return the first of several counts of the same work whose shapes are known."""
    return next((count for count in counts if count is not None), None)


def window_of(
    data: Shape | None,
    filter: Shape,
    stride: Sequence[int] | None = None,
    dilation: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    automatic: str | None = None,
) -> Window:
    """Build the Window for channels-first `data`. Pads that come to SAME or VALID are named so."""
    ones = (1,) * len(filter)
    stride, dilation, pads = tuple(stride or ones), tuple(dilation or ones), tuple(pads or ())
    if padding := _AUTOMATIC.get(str(automatic).upper()):
        return Window(filter, stride, dilation, padding)
    sizes = data[2:] if data else (None,) * len(filter)
    padding = padding_name(pads, sizes, filter, stride, dilation)
    return Window(filter, stride, dilation, padding, pads)


def channels_first_convolution(
    data: Shape | None,
    weights: Shape,
    output: Shape | None,
    groups: int,
    transposed: bool,
    **geometry: Any,
) -> LayerFacts:
    """Describe a convolution whose `weights` are (outputs, inputs of a group, taps...).

    In a transposed one, the first two are swapped.
    """
    window = replace(
        window_of(output if transposed else data, weights[2:], **geometry), groups=groups
    )
    count = products(data if transposed else output, weights[1:])
    if transposed:
        return LayerFacts(Kind.TRANSPOSED_CONVOLUTION, window, count)
    if groups > 1 and weights[1] == 1:
        multiplier = (weights[0] or groups) // groups
        return LayerFacts(Kind.DEPTHWISE, replace(window, depth_multiplier=multiplier), count)
    return LayerFacts(Kind.CONVOLUTION, window, count)


def matmul_equation(ranks: tuple[int, int], swap_left: object, swap_right: object) -> str:
    """Return the Einsum that a MatMul of matrices, vectors or stacks of them stands for."""
    left = "k" if ranks[0] == 1 else "...km" if swap_left else "...mk"
    right = "k" if ranks[1] == 1 else "...nk" if swap_right else "...kn"
    rows, columns = "m" if ranks[0] > 1 else "", "n" if ranks[1] > 1 else ""
    return f"{left},{right}->...{rows}{columns}"


def matrix_products(
    left: Shape | None, right: Shape | None, swap_left: Any = False, swap_right: Any = False
) -> int | None:
    """Count a MatMul's multiply-accumulates from the shapes of its operands."""
    if not left or not right:
        return None
    equation = matmul_equation((len(left), len(right)), swap_left, swap_right)
    return einsum_products(equation, [left, right])


def summed_size(
    left: Shape | None, right: Shape | None, swap_left: Any, swap_right: Any
) -> int | None:
    """Return the length of the axis that a MatMul sums over, from whichever operand gives it."""
    return first_known(
        left[-2:][0 if swap_left else -1] if left else None,
        right[-2:][-1 if swap_right else 0] if right else None,
    )


def attention_products(query: Shape | None, keys: int | None, narrowing: float = 1) -> int | None:
    """Count attention's multiply-accumulates. `narrowing` is a value's width ÷ a query's."""
    scores = products(query, (keys,))
    return None if scores is None else round(scores * (1 + narrowing))


def einsum_products(equation: str, operands: Sequence[Shape | None]) -> int | None:
    """Count one multiply-accumulate for each combination of the equation's indices."""
    terms = equation.replace(" ", "").split("->")[0].split(",")
    if len(terms) < 2:
        return 0
    sizes: dict[str | int, int] = {}
    for term, shape in zip(terms, operands, strict=True):
        if shape is None or None in shape:
            return None
        before, _, after = term.partition("...")
        unnamed = range(len(shape) - len(before) - len(after), 0, -1)
        indices: list[str | int] = [*before, *unnamed, *after]
        for index, size in zip(indices, shape, strict=False):
            sizes[index] = max(sizes.get(index, 0), size or 0)
    return element_count(tuple(sizes.values()))
