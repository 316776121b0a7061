"""16-bit activations, for the layers that 8 bits would cost too much accuracy.

An int16 layer reads and writes 16 bits, so a tensor is only finer between two such layers.
"""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import UNBOUNDED, Layer, Network, Role
from narrowgauge.quantize.plan import Scale
from narrowgauge.quantize.ranges import Range

_LARGEST, _UNSIGNED_STEPS = 32767, 65535
_HEADROOM = 2.0
"""One bit of the sixteen is spent on never clipping what later samples bring."""
_FINER = 128
"""With steps this much finer, every 8-bit value has an exact 16-bit one, whatever the zero."""


def with_weightless_in_int16(
    network: Network, fallbacks: Mapping[str, Precision]
) -> dict[str, Precision]:
    """Return the fallbacks, with 16 bits for the layers that have them and for those between."""
    others = {
        name: rung for name, rung in fallbacks.items() if rung is not Precision.INT16_ACTIVATIONS
    }
    able = {
        name
        for name in fallbacks.keys() - others
        if Precision.INT16_ACTIVATIONS in network.by_name[name].precisions
    }
    return dict.fromkeys(_with_weightless(network, able), Precision.INT16_ACTIVATIONS) | others


def _with_weightless(network: Network, fallbacks: Collection[str]) -> set[str]:
    """Return these layers, and the weightless ones between two of them or before an output."""
    if not fallbacks:
        return set()
    fed, made = [], set(network.inputs)
    for layer in network.layers:
        if layer.name in fallbacks or (_can_follow(layer) and not made.isdisjoint(layer.inputs)):
            fed.append(layer)
            made.update(layer.outputs)
    in_int16, read = set(), set(network.outputs)
    for layer in reversed(fed):
        if layer.name in fallbacks or not read.isdisjoint(layer.outputs):
            in_int16.add(layer.name)
            read.update(layer.inputs)
    return in_int16


def _can_follow(layer: Layer) -> bool:
    return not layer.is_heavy and Precision.INT16_ACTIVATIONS in layer.precisions


def without_isolated(
    network: Network, fallbacks: Collection[str], float_ports: bool
) -> frozenset[str]:
    """Drop each int16 layer that has only 8-bit neighbours, since they round both of its ends."""
    in_int16 = _with_weightless(network, fallbacks)
    layers = [layer for layer in network.layers if layer.name in in_int16]
    made = {name for layer in layers for name in layer.outputs}
    read = {name for layer in layers for name in layer.inputs}
    if float_ports:
        made.update(network.inputs)
        read.update(network.outputs)
    fine = made & read
    return frozenset(
        layer.name
        for layer in layers
        if layer.name in fallbacks and not fine.isdisjoint((*layer.inputs, *layer.outputs))
    )


def int16_scales(
    network: Network,
    precisions: Mapping[str, Precision],
    narrow: Mapping[str, Scale],
    extremes: Callable[[str], Range],
) -> dict[str, Scale]:
    """Return a symmetric scale for each tensor of an int16 layer. `narrow` has the 8-bit scales."""
    layers = [
        layer
        for layer in network.layers
        if precisions.get(layer.name) is Precision.INT16_ACTIVATIONS
    ]
    steps: dict[str, float] = {}
    adjustable: set[str] = set()
    for layer in layers:
        for name in layer.inputs:
            if name not in steps:
                in_8_bits = name in network.producers
                steps[name] = narrow[name].scale / _FINER if in_8_bits else _step(extremes(name))
        for name in layer.outputs:
            if layer.role is Role.MOVE:
                steps[name] = max(steps[operand] for operand in layer.inputs)
            elif layer.fixed_int16_output:
                steps[name] = layer.fixed_int16_output
            else:
                steps[name] = _step(extremes(name))
                adjustable.add(name)
    # What only goes into a moving layer is made in that layer's scale, which saves a conversion.
    for layer in layers:
        for name in adjustable.intersection(layer.inputs) if layer.role is Role.MOVE else ():
            if network.sole_consumer(name):
                steps[name] = steps[layer.outputs[0]]
    return {name: Scale(scale=float(np.float32(s)), zero_point=0) for name, s in steps.items()}


def uint16_scales(
    network: Network, precisions: Mapping[str, Precision], extremes: Callable[[str], Range]
) -> dict[str, Scale]:
    """Return a scale and zero point for each tensor of an int16 layer, where those are unsigned."""
    scales: dict[str, Scale] = {}
    for layer in (
        layer
        for layer in network.layers
        if precisions.get(layer.name) is Precision.INT16_ACTIVATIONS
    ):
        for name in layer.inputs:
            if name not in scales:
                scales[name] = _unsigned(extremes(name), UNBOUNDED)
        incoming = {scales[name] for name in layer.inputs}
        for name in layer.outputs:
            if step := layer.fixed_int16_output:
                is_signed = step * _UNSIGNED_STEPS > 1
                scales[name] = Scale(scale=step, zero_point=_LARGEST + 1 if is_signed else 0)
            elif layer.role is Role.MOVE and len(incoming) == 1:
                scales[name] = next(iter(incoming))
            else:
                scales[name] = _unsigned(extremes(name), layer.output_limits)
    return scales


def _unsigned(span: Range, limits: Range) -> Scale:
    """Cover the span with headroom, within the limits of any clamp that the scale stands for."""
    low, high = max(_HEADROOM * span[0], limits[0]), min(_HEADROOM * span[1], limits[1])
    step = max(high - low, 1e-4) / _UNSIGNED_STEPS
    stored = np.nextafter(np.float32(step), np.float32(0))  # so that its range passes no limit
    return Scale(scale=float(stored), zero_point=round(-low / step))


def _step(ends: Iterable[float]) -> float:
    peak = max(map(abs, ends))
    return _HEADROOM * (max(peak, 1e-6) if peak else 1.0) / _LARGEST
