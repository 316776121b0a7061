"""Follows the file's layers through OpenVINO's conversions and fusions."""

import re
from collections.abc import Sequence
from typing import Any

from narrowgauge.graph import Graph, Kind

CONVOLUTIONS = ("Convolution", "GroupConvolution")

_PRODUCT = re.compile("Convolution|MatMul")
_LABEL = re.compile(r"<(\d+)>")
_PASSIVE = ("Constant", "Parameter", "Result")
_CONVERSIONS = {"QuantizeLinear", "DequantizeLinear", "QUANTIZE", "DEQUANTIZE", "FakeQuantize"}


class Labels:
    """Renames each operation to a numbered label, which survives OpenVINO's own renaming."""

    def __init__(self, operations: Sequence[Any], graph: Graph | None) -> None:
        self._names = [operation.friendly_name for operation in operations]
        self._layers = _layers(operations, graph) if graph else list(self._names)
        self._conversions = (
            {op.name for op in graph.operators if op.type in _CONVERSIONS} if graph else set()
        )
        self._products = _nearest_products(operations, self._layers)
        self.products = frozenset(self._products) - {""}
        """The layers that are convolutions or matrix products."""
        for index, operation in enumerate(operations):
            if operation.get_type_name() not in _PASSIVE:
                operation.friendly_name = f"<{index}>"

    def layers(self, text: str) -> tuple[str, ...]:
        """Return the layers whose labels appear in a kernel's name."""
        labelled = dict.fromkeys(self._layers[int(index)] for index in _LABEL.findall(text))
        return tuple(layer for layer in labelled if layer and layer not in self._conversions)

    def products_before(self, text: str) -> tuple[str, ...]:
        """Return the MatMul or convolution that leads to each label in a kernel's name.

        A fused kernel may carry only the label of an operation that follows its MatMul.
        """
        products = (self._products[int(index)] for index in _LABEL.findall(text))
        return tuple(filter(None, products))

    def readable(self, text: str) -> str:
        return _LABEL.sub(lambda label: self._names[int(label[1])], text)


def _nearest_products(operations: Sequence[Any], layers: Sequence[str]) -> list[str]:
    """Return, for each operation, the MatMul or convolution layer that it is or follows."""
    nearest: dict[str, str] = {}
    for operation, layer in zip(operations, layers):
        before = (nearest[source.get_node().name] for source in operation.input_values())
        is_product = _PRODUCT.search(operation.get_type_name())
        nearest[operation.name] = layer if is_product else next(filter(None, before), "")
    return [nearest[current.name] for current in operations]


def _layers(operations: Sequence[Any], graph: Graph) -> list[str]:
    """Name each operation's layer. One with no name from the file joins the next that has one."""
    by_name = {op.name: op.name for op in graph.operators}
    by_tensor = {
        graph.tensors[index].tensor_name: op.name for op in graph.operators for index in op.outputs
    }
    layer = _tflite_products(operations, graph) if graph.format == "tflite" else {}
    for operation in reversed(operations):
        if operation.name in layer or operation.get_type_name() in _PASSIVE:
            continue
        tensors = sorted(name for output in operation.outputs() for name in output.names)
        users = [
            target.get_node() for out in operation.outputs() for target in out.get_target_inputs()
        ]
        candidates = [
            by_name.get(operation.friendly_name),
            by_name.get(operation.friendly_name.removesuffix("/WithoutBiases")),
            *map(by_tensor.get, tensors),
            *(layer.get(user.name) for user in users if graph.format != "tflite"),
        ]
        layer[operation.name] = next(filter(None, candidates), "")
    return [layer.get(operation.name, "") for operation in operations]


def _tflite_products(operations: Sequence[Any], graph: Graph) -> dict[str, str]:
    """Match a TFLite file's weighted layers by their order, since OpenVINO drops their names."""
    layers: dict[str, str] = {}
    for types, kinds in (
        (CONVOLUTIONS, (Kind.CONVOLUTION, Kind.DEPTHWISE)),
        (("MatMul",), (Kind.MATMUL,)),
    ):
        made = [operation for operation in operations if operation.get_type_name() in types]
        made.sort(key=lambda product: int(product.name.rpartition("_")[2]))  # as in MatMul_7
        names = [op.name for op in graph.operators if op.kind in kinds]
        if len(made) == len(names):
            layers.update(zip((product.name for product in made), names))
    return layers
