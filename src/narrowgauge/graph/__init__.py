"""A read-only view of a model in any format. NumPy only."""

from narrowgauge.graph.model import Graph, Signature, Subgraph
from narrowgauge.graph.operator import Kind, Operator, Window
from narrowgauge.graph.tensor import Port, Quantization, Tensor

__all__ = [
    "Graph",
    "Kind",
    "Operator",
    "Port",
    "Quantization",
    "Signature",
    "Subgraph",
    "Tensor",
    "Window",
]
