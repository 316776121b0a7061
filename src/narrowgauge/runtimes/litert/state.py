"""What a TFLite model remembers from one run to the next."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

_TYPES = {code: name for name, code in vars(schema.BuiltinOperator).items() if name.isupper()}

_WRITES_STATE = re.compile("LSTM|RNN|SVDF|ASSIGN_VARIABLE|CUSTOM")


@dataclass(frozen=True)
class State:
    """Recurrent layers keep theirs in variable tensors; streaming models, in resource variables."""

    in_tensors: bool = False
    initializers: tuple[int, ...] = ()
    """The subgraphs that give the resource variables their first values."""

    def __bool__(self) -> bool:
        return self.in_tensors or bool(self.initializers)


def state_of(source: Path | bytes) -> State:
    """Of every subgraph, since an interpreter lists the operators of the first alone."""
    content = source if isinstance(source, bytes) else np.memmap(source, np.uint8, "r").data
    model = schema.Model.GetRootAs(content)
    codes = _each(model, "OperatorCodes")
    types = [
        _TYPES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "") for code in codes
    ]
    if not any(map(_WRITES_STATE.search, types)):
        return State()
    subgraphs = _each(model, "Subgraphs")
    initializers = (
        _initializer(operator)
        for subgraph in subgraphs
        for operator in _each(subgraph, "Operators")
        if types[operator.OpcodeIndex()] == "CALL_ONCE"
    )
    return State(
        any(each.IsVariable() for subgraph in subgraphs for each in _each(subgraph, "Tensors")),
        tuple(dict.fromkeys(initializers)) if "ASSIGN_VARIABLE" in types else (),
    )


def _each(table: Any, field: str) -> list[Any]:
    return [
        getattr(table, field)(position) for position in range(getattr(table, f"{field}Length")())
    ]


def _initializer(operator: Any) -> int:
    return int(schema.OperatorT.InitFromObj(operator).builtinOptions.initSubgraphIndex)
