"""Counts the work of layers and conversions, from the shapes seen in calibration."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from narrowgauge.graph import Kind
from narrowgauge.graph.work import Work
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.float16 import cast_tensors
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.placement import Placement, stored_together_with
from narrowgauge.quantize.statistics import Statistics
from narrowgauge.quantize.subgraphs import runs_of

_COSTS = {
    Precision.INT8: 0.3,
    Precision.DYNAMIC: 0.3,
    Precision.INT16_ACTIVATIONS: 0.6,
    Precision.FLOAT16: 0.5,
}
"""The cost of a multiply-accumulate beside one in float32, given the instructions for it."""
CONVERSION_COST = 4.0
"""The cost of converting one element, in float multiply-accumulates."""
_DYNAMIC_CONVERSIONS = 1.5
"""A dynamic layer goes over its input for the range, and again to convert it."""
_BYTES = {Precision.FLOAT: 4.0, Precision.FLOAT16: 2.0, Precision.INT4_WEIGHTS: 0.5625}


def other_work(network: Network, statistics: Statistics) -> Mapping[str, Work]:
    """Count the work of the layers that are not WEIGHTED, at the samples' mean shapes."""
    other = network.other_work
    seen = (name for name in other.sized_by if name in statistics and statistics[name].samples)
    per_run = other.at({name: statistics[name].shape for name in seen})
    layers = (layer for layer in network.layers if layer.name in per_run)
    return {layer.name: _as_run(per_run[layer.name], layer, statistics) for layer in layers}


def _as_run(once: Work, layer: Layer, statistics: Statistics) -> Work:
    if runs := runs_of(layer, statistics):
        return replace(once, total=round(once.total * runs))
    return Work(has_weights=once.has_weights)


def multiply_accumulates(network: Network, statistics: Statistics) -> dict[str, float]:
    """Count each layer's multiply-accumulates, for a sample of the mean size."""
    other = other_work(network, statistics)
    return {
        layer.name: other[layer.name].total
        if layer.name in other
        else with_weights(layer, statistics)
        for layer in network.layers
    }


def with_weights(layer: Layer, statistics: Statistics) -> float:
    """Count a WEIGHTED layer's multiply-accumulates: each weight is used once at each position."""
    runs, weights = runs_of(layer, statistics), layer.weights
    if layer.role is not Role.WEIGHTED or weights is None or not runs:
        return 0.0
    if layer.kind in (Kind.MATMUL, Kind.TRANSPOSED_CONVOLUTION):
        positions = statistics[layer.inputs[0]].size / (weights.inputs * weights.groups)
    else:
        positions = statistics[layer.outputs[0]].size / weights.outputs
    return runs * positions * weights.size


def total_work(network: Network, statistics: Statistics) -> float:
    """Return the multiply-accumulates of all layers, and at least one."""
    return sum(multiply_accumulates(network, statistics).values()) or 1.0


def work_shares(network: Network, statistics: Statistics) -> dict[str, float]:
    """Return each layer's share of the multiply-accumulates."""
    work = multiply_accumulates(network, statistics)
    total = sum(work.values()) or 1.0
    return {name: amount / total for name, amount in work.items()}


def weight_bytes(layer: Layer, precision: Precision) -> float:
    """Return the bytes that the layer's weights take in the file, at this precision."""
    if layer.weights is None:
        return 0.0
    longer_bias = 4 * layer.weights.outputs if precision is Precision.INT16_ACTIVATIONS else 0
    return (
        sum(weight.size for weight in layer.all_weights) * _BYTES.get(precision, 1.0) + longer_bias
    )


def stored_bytes_saved(network: Network, placement: Placement, kept: Mapping[str, float]) -> float:
    """Return the bytes saved against float32.

    `kept` has the share of each pruned layer's weights.
    """
    precisions, saved, counted = placement.precisions, 0.0, set[str]()
    with_float_copy = stored_together_with(network, placement.unreached)
    for layer in network.layers:
        first_sharer = network.weight_sharers.get(layer.name, (layer.name,))[0]
        if layer.name in placement.unreached or first_sharer in counted:
            continue
        counted.add(first_sharer)  # shared weights are stored once
        precision = precisions.get(layer.name, Precision.FLOAT)
        stored = kept.get(layer.name, 1) * weight_bytes(layer, precision)
        if layer.name not in with_float_copy:
            saved += weight_bytes(layer, Precision.FLOAT) - stored
        elif precision is not Precision.FLOAT:
            saved -= stored
    return saved


def cost_of(precision: Precision, placement: Placement) -> float:
    """Return the cost of a multiply-accumulate in this precision, beside one in float32."""
    is_narrow = placement.in_float16 and precision is not Precision.FLOAT
    return _COSTS.get(precision, _COSTS[Precision.FLOAT16] if is_narrow else 1.0)


def converted_tensors(network: Network, placement: Placement) -> Iterator[str]:
    """Yield the tensors that pass between float and integers."""
    for tensor in dict.fromkeys(placement.scaled_tensors(network)):
        integer_throughout = (
            placement.gives_integers(network.producers.get(tensor))
            and tensor not in network.outputs
            and all(map(placement.is_static, network.consumers(tensor)))
        )
        if not integer_throughout and tensor not in network.constants:
            yield tensor


def _changing_width(network: Network, placement: Placement) -> Iterator[str]:
    """Yield the tensors that pass between 8 and 16 bits."""
    for tensor, producer in network.producers.items():
        ends = filter(placement.is_static, (producer, *network.consumers(tensor)))
        if len({placement.precisions[end.name] for end in ends}) > 1:
            yield tensor


def counted_cost(network: Network, placement: Placement, statistics: Statistics) -> float:
    """Estimate the cost as a share of float's by counting, for a platform that cannot be timed."""
    work = multiply_accumulates(network, statistics)
    saved = sum(
        work[name] * (1 - cost_of(precision, placement))
        for name, precision in placement.precisions.items()
    )
    static = (*converted_tensors(network, placement), *_changing_width(network, placement))
    if placement.in_float16:
        static += tuple(cast_tensors(network, placement.precisions))
    dynamic = {
        network.by_name[name].inputs[0]
        for name, precision in placement.precisions.items()
        if precision is Precision.DYNAMIC
    }
    converted = sum(statistics[name].size for name in static)
    converted += _DYNAMIC_CONVERSIONS * sum(statistics[name].size for name in dynamic)
    return 1 + (CONVERSION_COST * converted - saved) / (sum(work.values()) or 1.0)
