"""A whole model, with its subgraphs and signatures."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from narrowgauge.graph.operator import Operator
from narrowgauge.graph.tensor import Port, Tensor


@dataclass(frozen=True)
class Subgraph:
    """Tensors and operators. The operators are in an order in which they can run."""

    index: int
    name: str
    tensors: tuple[Tensor, ...] = field(repr=False)
    operators: tuple[Operator, ...] = field(repr=False)
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    captures: Mapping[int, tuple[int, ...]] = field(default_factory=dict, repr=False, hash=False)
    """For an operator's index, the tensors that its subgraphs read without being passed them."""

    def reads(self, operator: Operator) -> tuple[int, ...]:
        """Return every tensor that the operator needs."""
        passed = (index for index in operator.inputs if index >= 0)
        return (*passed, *self.captures.get(operator.index, ()))

    @cached_property
    def producers(self) -> Mapping[int, Operator]:
        """Return the operator that writes each tensor, by the tensor's index."""
        return {
            out: operator for operator in self.operators for out in operator.outputs if out >= 0
        }

    @cached_property
    def fixed(self) -> frozenset[int]:
        """Return the constants, and what is made from them alone, such as dequantized weights."""
        fixed = {
            tensor.index for tensor in self.tensors if tensor.is_constant and not tensor.is_variable
        }
        for operator in self.operators:
            reads = self.reads(operator)
            is_pure = not (operator.subgraphs or operator.is_stateful)
            if reads and is_pure and fixed.issuperset(reads):
                fixed.update(index for index in operator.outputs if index >= 0)
        return frozenset(fixed)


@dataclass(frozen=True)
class Signature:
    """A named entry point: its own names for a subgraph's input and output tensors."""

    name: str
    subgraph: int
    inputs: Mapping[str, int] = field(hash=False)
    outputs: Mapping[str, int] = field(hash=False)


@dataclass(frozen=True)
class Graph:
    """A model. `inputs` and `outputs` are those of `main`, with the shapes that the file gives."""

    format: str
    subgraphs: tuple[Subgraph, ...]
    inputs: tuple[Port, ...] = ()
    outputs: tuple[Port, ...] = ()
    signatures: tuple[Signature, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict, hash=False)

    @property
    def main(self) -> Subgraph:
        """Return the subgraph that runs: the first that has a signature, or else the first."""
        return self.subgraphs[min((signature.subgraph for signature in self.signatures), default=0)]

    @property
    def operators(self) -> tuple[Operator, ...]:
        return self.main.operators

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.main.tensors
