"""Following the file's layers through OpenVINO's conversions and fusions."""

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
    def __init__(self, operations: Sequence[Any], graph: Graph | None) -> None:
        self._names = [each.friendly_name for each in operations]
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
        """The layers whose labels are in the text."""
        found = dict.fromkeys(self._layers[int(index)] for index in _LABEL.findall(text))
        return tuple(layer for layer in found if layer and layer not in self._conversions)

    def products_before(self, text: str) -> tuple[str, ...]:
        """The product that leads to each label. A fused step may bear only a later name."""
        found = (self._products[int(index)] for index in _LABEL.findall(text))
        return tuple(filter(None, found))

    def readable(self, text: str) -> str:
        return _LABEL.sub(lambda label: self._names[int(label[1])], text)


def _nearest_products(operations: Sequence[Any], layers: Sequence[str]) -> list[str]:
    """For each operation, the layer of the product that it is or follows."""
    found: dict[str, str] = {}
    for operation, layer in zip(operations, layers):
        before = (found[each.get_node().name] for each in operation.input_values())
        is_product = _PRODUCT.search(operation.get_type_name())
        found[operation.name] = layer if is_product else next(filter(None, before), "")
    return [found[each.name] for each in operations]


def _layers(operations: Sequence[Any], graph: Graph) -> list[str]:
    """An operation that bears no name from the file belongs to the next one that does."""
    by_name = {op.name: op.name for op in graph.operators}
    by_tensor = {
        graph.tensors[index].tensor_name: op.name for op in graph.operators for index in op.outputs
    }
    layer = _tflite_products(operations, graph) if graph.format == "tflite" else {}
    for operation in reversed(operations):
        if operation.name in layer or operation.get_type_name() in _PASSIVE:
            continue
        tensors = sorted(name for output in operation.outputs() for name in output.names)
        users = [each.get_node() for out in operation.outputs() for each in out.get_target_inputs()]
        candidates = [
            by_name.get(operation.friendly_name),
            by_name.get(operation.friendly_name.removesuffix("/WithoutBiases")),
            *map(by_tensor.get, tensors),
            *(layer.get(user.name) for user in users if graph.format != "tflite"),
        ]
        layer[operation.name] = next(filter(None, candidates), "")
    return [layer.get(operation.name, "") for operation in operations]


def _tflite_products(operations: Sequence[Any], graph: Graph) -> dict[str, str]:
    """The change of layout drops these names, but they are created in the file's order."""
    layers: dict[str, str] = {}
    for types, kinds in (
        (CONVOLUTIONS, (Kind.CONVOLUTION, Kind.DEPTHWISE)),
        (("MatMul",), (Kind.MATMUL,)),
    ):
        made = [operation for operation in operations if operation.get_type_name() in types]
        made.sort(key=lambda each: int(each.name.rpartition("_")[2]))  # as in MatMul_7
        names = [op.name for op in graph.operators if op.kind in kinds]
        if len(made) == len(names):
            layers.update(zip((each.name for each in made), names))
    return layers
