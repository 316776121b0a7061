"""Counts what operators and subgraphs cost in arithmetic, weights and memory."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

from narrowgauge.graph.elements import bits_of, element_count
from narrowgauge.graph.model import Subgraph
from narrowgauge.graph.operator import Kind, Operator
from narrowgauge.graph.tensor import Shape, Tensor

_INDEX_TYPES = {"BOOL", "INT32", "INT64", "UINT32", "UINT64", "STRING"}


def products(positions: Shape | None, per_position: Shape | None) -> int | None:
    """Count the multiply-accumulates of a layer that does `per_position` at all of `positions`."""
    return (
        None
        if positions is None or per_position is None
        else element_count(positions + per_position)
    )


def weights_of(subgraph: Subgraph, operator: Operator) -> list[Tensor]:
    """List the stored weights that a layer uses, seen through dequantizing, casting and reshaping.

    Shapes, indices, scales and lone scalars are not weights.
    """
    return [stored for stored, _ in _weights(subgraph, operator)]


def stored_weights(subgraphs: Iterable[Subgraph]) -> list[tuple[int, bool]]:
    """List each weight's parameter count and whether it is quantized. A shared one counts once."""
    by_buffer = {
        stored.buffer_index: (stored.element_count or 0, is_quantized(stored) or is_quantized(used))
        for subgraph in subgraphs
        for operator in subgraph.operators
        for stored, used in _weights(subgraph, operator)
    }
    return list(by_buffer.values())


def _weights(subgraph: Subgraph, operator: Operator) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each weight as it is stored, and as it reaches the operator."""
    if subgraph.fixed.issuperset(operator.outputs):
        return
    for index in _operands(operator):
        if index in subgraph.fixed and not _is_index(subgraph.tensors[index], operator):
            stored = _origin(subgraph, index)
            if operator.kind is not Kind.OTHER or (stored.element_count or 0) > 1:
                yield stored, subgraph.tensors[index]


def is_quantized(tensor: Tensor) -> bool:
    """Say whether it holds values of at most 8 bits, has scales, or stands for integers."""
    narrow = (bits_of(tensor.type_name) or 32) <= 8 and tensor.type_name != "BOOL"
    return narrow or tensor.is_fake_quantized or tensor.quantization is not None


def is_marked_integer(subgraph: Subgraph, operator: Operator) -> bool:
    """Say whether the file gives the operator quantized data.

    A runtime may still run it in float.
    """
    data = [subgraph.tensors[index] for index in _operands(operator)]
    data = [tensor for tensor in data if tensor.type_name not in _INDEX_TYPES]
    if operator.kind is not Kind.OTHER:
        data = data[:2]  # a bias may stay in float
    elif operator.multiply_accumulates != 0:
        data = data[:1]
    return bool(data) and all(map(is_quantized, data))


def peak_activation_bytes(subgraph: Subgraph) -> int | None:
    """Return the most bytes alive at once when operators run in order, none of them in place.

    Tensors of unknown size are left out. If an input's size is unknown, return None.
    """
    shapes = (subgraph.tensors[index].working_shape for index in subgraph.inputs)
    if None in map(element_count, shapes):
        return None
    end = max(len(subgraph.operators) - 1, 0)
    variables = [tensor.index for tensor in subgraph.tensors if tensor.is_variable]
    born = dict.fromkeys([*subgraph.inputs, *variables], 0)
    last_used = dict(born)
    for step, operator in enumerate(subgraph.operators):
        for index in operator.outputs:
            born.setdefault(index, step)
        last_used.update(dict.fromkeys([*subgraph.reads(operator), *operator.outputs], step))
    last_used.update(dict.fromkeys([*subgraph.outputs, *variables], end))
    changes = [0] * (end + 2)
    for index in born.keys() - subgraph.fixed - {-1}:
        size = subgraph.tensors[index].working_size or 0
        changes[born[index]] += size
        changes[last_used[index] + 1] -= size
    return max(accumulate(changes))


def _operands(operator: Operator) -> list[int]:
    slots = enumerate(operator.inputs)
    return [index for slot, index in slots if index >= 0 and slot not in operator.setting_slots]


def _is_index(tensor: Tensor, operator: Operator) -> bool:
    is_bias = operator.kind is not Kind.OTHER and tensor.type_name != "BOOL"
    return tensor.type_name in _INDEX_TYPES and tensor.quantization is None and not is_bias


def _origin(subgraph: Subgraph, index: int) -> Tensor:
    """Return the largest constant that a fixed tensor is computed from."""
    tensors, seen, pending = subgraph.tensors, {index: None}, [index]
    while pending:
        current = pending.pop()
        if not tensors[current].is_constant:
            sources = [
                operand for operand in _operands(subgraph.producers[current]) if operand not in seen
            ]
            seen.update(dict.fromkeys(source for source in sources if source in subgraph.fixed))
            pending += [source for source in sources if source in subgraph.fixed]
    constants = (tensors[ancestor] for ancestor in seen if tensors[ancestor].is_constant)
    return max(constants, key=lambda constant: constant.element_count or 0, default=tensors[index])
