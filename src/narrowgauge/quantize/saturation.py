"""Finds the weights that can saturate an integer kernel on an x86 CPU without VNNI.

`weights.py` explains the saturation, and bounds the pairs of weights that cause it.
"""

from collections.abc import Iterator, Mapping

from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Platform, Precision
from narrowgauge.quantize.integers import integer_weights, nearest
from narrowgauge.quantize.network import Layer, Network, Role, Weights
from narrowgauge.quantize.placement import sharing_weights_with
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.weights import PAIR_LIMIT, can_saturate, largest_pair_sums


def needs_vnni(network: Network, plan: Plan, platform: Platform) -> bool:
    """Tell whether a Plan, made for this platform, can saturate on an x86 CPU without VNNI."""
    if platform.saturates or not platform.is_inexact_without_vnni:
        return False
    precisions = {name: layer_plan.precision for name, layer_plan in plan.layers.items()}
    in_integers = _layers_in_integers(network, precisions, platform)
    return any(
        largest_pair_sums(integers, weights.window).max() > PAIR_LIMIT
        for layer in network.layers
        if can_saturate(layer) and layer.name in in_integers
        for weights, integers in _integer_operands(layer, plan)
    )


def layers_meeting_integer_kernels(
    network: Network, precisions: Mapping[str, Precision], platform: Platform
) -> set[str]:
    """Find the layers whose weights an integer kernel may read.

    The kernel may be that of another layer with the same weights: they must round alike in both,
    to be stored once. `precisions` has the layers that are not in float.
    """
    in_integers = _layers_in_integers(network, precisions, platform)
    return in_integers | sharing_weights_with(network, in_integers)


def _layers_in_integers(
    network: Network, precisions: Mapping[str, Precision], platform: Platform
) -> set[str]:
    """Name the layers that compute in integers, or that the runtime may promote to that."""
    # How far a quantized activation travels is up to the runtime, so any may reach any layer.
    has_quantized_activations = bool(network.rounded) or any(
        precision.is_static for precision in precisions.values()
    )

    def may_run_in_integers(layer: Layer) -> bool:
        precision = precisions.get(layer.name, Precision.FLOAT)
        is_matmul = layer.role is Role.WEIGHTED and layer.kind is Kind.MATMUL
        if is_matmul and precision is Precision.INT8_WEIGHTS and platform.promotes_stored_matmuls:
            return has_quantized_activations
        return precision.computes_in_integers

    return {layer.name for layer in network.layers if may_run_in_integers(layer)}


def _integer_operands(layer: Layer, plan: Plan) -> Iterator[tuple[Weights, Array]]:
    """Yield all of a layer's weights, such as an LSTM's recurrent ones, with their integers."""
    assert layer.weights is not None
    layer_plan = plan.layers[layer.name]
    yield layer.weights, integer_weights(layer, plan)
    for weights, scales in zip(layer.more_weights, layer_plan.more_scales, strict=True):
        yield weights, nearest(weights.matrix(), scales, layer_plan.precision)
