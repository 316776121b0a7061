"""Gives every integer activation a scale, which is shared where operators only move values."""

from collections.abc import Callable

from narrowgauge.platforms.table import Platform
from narrowgauge.quantize.network import UNBOUNDED, Layer, Network, Role
from narrowgauge.quantize.placement import Placement
from narrowgauge.quantize.plan import Scale
from narrowgauge.quantize.ranges import STEPS, Range, scale_for


def activation_scales(
    network: Network, placement: Placement, platform: Platform, range_of: Callable[[str], Range]
) -> dict[str, Scale]:
    """Return each integer activation's scale. Writers requantize where a moving layer's differ."""
    first = 0 if platform.activation_type == "uint8" else -128
    scales: dict[str, Scale] = {}

    def span(scale: Scale) -> Range:
        low = (first - scale.zero_point) * scale.scale
        return low, low + STEPS * scale.scale

    static = [layer for layer in network.layers if placement.is_static(layer)]
    for layer in static:
        for tensor in layer.inputs:
            if tensor not in scales:
                scales[tensor] = scale_for(range_of(tensor), platform)
        for tensor in layer.outputs if placement.gives_integers(layer) else ():
            incoming = {scales[name] for name in layer.inputs}
            if layer.fixed_output:
                step, zero_point = layer.fixed_output
                scales[tensor] = Scale(scale=step, zero_point=zero_point + 128 + first)
            elif layer.role is not Role.MOVE:
                scales[tensor] = scale_for(range_of(tensor), platform, layer.output_limits)
            elif len(incoming) == 1:
                scales[tensor] = incoming.pop()
            else:
                lows, highs = zip(*map(span, incoming), strict=True)
                scales[tensor] = scale_for((min(lows), max(highs)), platform)

    # A tensor that only goes into a wider range is best made in that range: it is rounded once.
    for layer in reversed(static):
        if layer.role is Role.MOVE and len(layer.outputs) == 1 and placement.gives_integers(layer):
            shared = scales[layer.outputs[0]]
            scales |= {
                tensor: shared
                for tensor in layer.inputs
                if _can_adopt(tensor, span(shared), network, placement)
            }
    ports = (*network.inputs, *network.outputs) if platform.integer_ports else ()
    rest = (port for port in (*ports, *placement.skips.values()) if port not in scales)
    return scales | {name: scale_for(range_of(name), platform) for name in rest}


def _can_adopt(tensor: str, span: Range, network: Network, placement: Placement) -> bool:
    """Say whether the tensor can be produced directly in this range, saving a requantization."""
    if network.sole_consumer(tensor) is None:
        return False
    producer: Layer | None = network.producers.get(tensor)
    if producer is None or not placement.gives_integers(producer):
        return True
    if producer.role is Role.MOVE:
        return len(producer.outputs) == 1 and all(
            _can_adopt(earlier, span, network, placement) for earlier in producer.inputs
        )
    low, high = producer.output_limits
    fits = producer.output_limits == UNBOUNDED or (low <= span[0] and span[1] <= high)
    return fits and producer.fixed_output is None
