"""Padding with the lowest float before a max pool, which in integers is the lowest integer."""

from collections.abc import Mapping
from dataclasses import replace

from narrowgauge.quantize.network import Network, Role
from narrowgauge.quantize.statistics import Statistics

_MAX_POOLS = ("MaxPool", "MAX_POOL_2D")
_CHANGES_OF_LAYOUT = ("Transpose", "TRANSPOSE", "Reshape", "RESHAPE")
_HIGHEST_FILL = -1e3


def with_max_padding(network: Network, fills: Mapping[str, float]) -> Network:
    """Given each padding layer's value, make those that only max pools read move their data."""
    layers, padded = [], dict[str, str]()
    for layer in network.layers:
        is_low = fills.get(layer.name, 0) <= _HIGHEST_FILL and layer.inputs and layer.outputs
        if is_low and (tensors := _only_pooled(network, layer.outputs[0])):
            padded |= dict.fromkeys(tensors, layer.inputs[0])
            layer = replace(layer, role=Role.MOVE, inputs=layer.inputs[:1], obstacle="")
        layers.append(layer)
    return replace(network, layers=tuple(layers), padded=padded)


def _only_pooled(network: Network, tensor: str) -> list[str]:
    """The tensor and its copies in other layouts; none if anything else reads one."""
    found = [tensor]
    for each in found:
        readers = [layer for layer in network.consumers(each) if layer.type not in _MAX_POOLS]
        if each in network.outputs or any(r.type not in _CHANGES_OF_LAYOUT for r in readers):
            return []
        found += [layer.outputs[0] for layer in readers]
    return found


def without_padding(network: Network, statistics: Statistics) -> Statistics:
    """The padding neither sets a range nor passes for a mask."""
    return statistics | {
        tensor: replace(statistics[data], elements=statistics[tensor].elements)
        for tensor, data in network.padded.items()
        if tensor in statistics and data in statistics
    }
