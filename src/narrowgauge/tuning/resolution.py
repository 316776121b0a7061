"""Resolves a context's rules into each layer's hints, and the parts that a graph is cut into."""

import difflib
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from narrowgauge.errors import OptionError
from narrowgauge.graph import Kind, Operator, Subgraph
from narrowgauge.tuning.context import GraphContext, Rule, rules_of

_LISTED = 20


@dataclass(frozen=True)
class LayerHints:
    target: str
    method: str
    is_convolution: bool
    singled_out: frozenset[str] = frozenset()
    """Which of `target` and `method` a rule set for this layer by its exact name or index."""


def is_convolution(operator: Operator) -> bool:
    """Say whether a convolution method applies to the operator. None does to a transposed one."""
    return operator.kind in (Kind.CONVOLUTION, Kind.DEPTHWISE)


def resolve(context: GraphContext, operators: Sequence[Operator]) -> dict[str, LayerHints]:
    """Return every layer's hints. Rules take effect in the graph's order, whatever the file's."""
    matched = [(rule, _matches(rule.layer, operators)) for rule in rules_of(context)]
    current = LayerHints(context.hints.target, context.hints.convolution_method, False)
    resolved = {}
    for operator in operators:
        for rule, names in matched:
            if rule.onward and next(iter(names)) == operator.name:
                current = _with(current, rule)
        own = replace(current, is_convolution=is_convolution(operator))
        for rule, names in matched:
            if not rule.onward and operator.name in names:
                own = _with(own, rule, singled_out=len(names) == 1)
        resolved[operator.name] = own
    return resolved


def split(graph: Subgraph, key: Callable[[Operator], Hashable]) -> list[list[Operator]]:
    """Split the operators into runs with one key, leaving out those that only compute constants."""
    varying = [operator for operator in graph.operators if not _is_fixed(graph, operator)]
    return [list(run) for _, run in groupby(varying, key)]


def _is_fixed(graph: Subgraph, operator: Operator) -> bool:
    return bool(operator.outputs) and graph.fixed.issuperset(operator.outputs)


def _with(hints: LayerHints, rule: Rule, singled_out: bool = False) -> LayerHints:
    values = {"target": rule.target, "method": rule.convolution_method}
    named = {kind for kind, value in values.items() if value and singled_out}
    return LayerHints(
        rule.target or hints.target,
        rule.convolution_method or hints.method,
        hints.is_convolution,
        hints.singled_out | named,
    )


def _matches(layer: str | int, operators: Sequence[Operator]) -> dict[str, None]:
    """Return the names that an index, a name or a pattern means, in order."""
    pattern = re.compile(".*".join(map(re.escape, str(layer).split("*"))))
    by_index = [operator.name for operator in operators if str(operator.index) == str(layer)]
    by_name = [operator.name for operator in operators if pattern.fullmatch(operator.name)]
    if matched := (by_index or by_name) if isinstance(layer, int) else (by_name or by_index):
        return dict.fromkeys(matched)
    names = [operator.name for operator in operators]
    listed = names if len(names) <= _LISTED else difflib.get_close_matches(str(layer), names, 5)
    listed = (
        listed or [operator.name for operator in operators if is_convolution(operator)][:_LISTED]
    )
    listed = listed or names[:_LISTED]
    rest = f"; `narrowgauge inspect` lists all {len(names)}" if len(listed) < len(names) else ""
    raise OptionError(
        f"The hint for {layer!r} matches no layer. Available: {', '.join(listed)}{rest}."
    )
