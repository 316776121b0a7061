"""Matches expressions in an ONNX graph, looking through any Cast to float and any Identity.

`onnxscript.rewriter` finds the same matches, but needs an `OrValue` on every edge that may hold a
Cast, and cannot combine those with commutative matching (0.7.2).
"""

import math
from typing import Any, TypeAlias

import onnx_ir as ir

from narrowgauge.formats.onnx.quantizing.editor import array_of, attribute, is_standard, operand

Pattern: TypeAlias = str | float | tuple[Any, ...]
"""A name to bind, a constant, or an operator with the patterns of its first operands.

An operator written as `Type:name` binds its own output too.
"""
Bindings: TypeAlias = dict[str, ir.Value]

GELU_GATE = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1.0)
"""The factor by which an exact GELU multiplies half of its input."""
_COMMUTATIVE = ("Add", "Mul")


def uncast(value: ir.Value) -> ir.Value:
    """Look through any Identity and any Cast to float, and return the value behind them."""
    while (node := value.producer()) is not None and (source := operand(node, 0)) is not None:
        is_cast = is_standard(node, "Cast") and attribute(node, "to") == ir.DataType.FLOAT
        if not (is_cast or is_standard(node, "Identity")):
            break
        value = source
    return value


def maker(value: ir.Value) -> ir.Node:
    """Return the node that computes a value, which a pattern has shown to have one."""
    node = uncast(value).producer()
    assert node is not None
    return node


def number(value: ir.Value | None) -> float | None:
    """Return the number in a constant with one element, or None for anything else."""
    array = None if value is None else array_of(uncast(value))
    return float(array.item()) if array is not None and array.size == 1 else None


def match(
    value: ir.Value | None, pattern: Pattern, bound: Bindings | None = None
) -> Bindings | None:
    """Return the values that a pattern's names stand for, or None if it does not match.

    A name that occurs twice must stand for the same value.
    """
    bound = bound or {}
    if value is None:
        return None
    if isinstance(pattern, str):
        is_same = uncast(bound.get(pattern, value)) is uncast(value)
        return {pattern: value} | bound if is_same else None
    if isinstance(pattern, float):
        constant = number(value)
        return (
            bound
            if constant is not None and math.isclose(constant, pattern, rel_tol=1e-4)
            else None
        )
    (kind, _, name), parts = pattern[0].partition(":"), pattern[1:]
    node = uncast(value).producer()
    if node is None or not is_standard(node, kind):
        return None
    for order in (parts, parts[::-1]) if kind in _COMMUTATIVE else (parts,):
        so_far: Bindings | None = bound | {name: value} if name else bound
        for slot, part in enumerate(order):
            so_far = None if so_far is None else match(operand(node, slot), part, so_far)
        if so_far is not None:
            return so_far
    return None


def depends_on(value: ir.Value, *sources: ir.Value) -> bool:
    """Say whether a value is computed from any of the others, even if only from their shapes."""
    seen, waiting = {value}, [value]
    while waiting:
        node = waiting.pop().producer()
        fresh = {source for source in (node.inputs if node else ()) if source is not None} - seen
        seen |= fresh
        waiting += fresh
    return not seen.isdisjoint(sources)
