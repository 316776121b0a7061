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
    """A model's state: variable tensors for RNNs, or resource variables for streaming."""

    in_tensors: bool = False
    initializers: tuple[int, ...] = ()
    """The subgraphs that give the resource variables their first values."""

    def __bool__(self) -> bool:
        return self.in_tensors or bool(self.initializers)


def state_of(source: Path | bytes) -> State:
    """Find the state in every subgraph, since an interpreter lists only the first's operators."""
    content = source if isinstance(source, bytes) else np.memmap(source, np.uint8, "r").data
    model = schema.Model.GetRootAs(content)
    codes = _items(model, "OperatorCodes")
    types = [
        _TYPES.get(max(code.BuiltinCode(), code.DeprecatedBuiltinCode()), "") for code in codes
    ]
    if not any(map(_WRITES_STATE.search, types)):
        return State()
    subgraphs = _items(model, "Subgraphs")
    initializers = (
        _initializer(operator)
        for subgraph in subgraphs
        for operator in _items(subgraph, "Operators")
        if types[operator.OpcodeIndex()] == "CALL_ONCE"
    )
    return State(
        any(
            tensor.IsVariable() for subgraph in subgraphs for tensor in _items(subgraph, "Tensors")
        ),
        tuple(dict.fromkeys(initializers)) if "ASSIGN_VARIABLE" in types else (),
    )


def _items(table: Any, field: str) -> list[Any]:
    """List the items of a vector field of a flatbuffer table."""
    return [
        getattr(table, field)(position) for position in range(getattr(table, f"{field}Length")())
    ]


def _initializer(operator: Any) -> int:
    return int(schema.OperatorT.InitFromObj(operator).builtinOptions.initSubgraphIndex)
