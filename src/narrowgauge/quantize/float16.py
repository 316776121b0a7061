"""Decides which layers compute in float16: all that cannot overflow, with few casts between."""

from collections.abc import Collection, Iterator, Set

import numpy as np

from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.minimum_cut import source_side
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.plan import Plan
from narrowgauge.quantize.statistics import Statistics
from narrowgauge.quantize.weights import block_size

NARROW_TO_FLOAT16 = "narrow-to-float16"
"""The rewrite by which every planned layer computes in float16, and the others in float32."""
MATMUL_N_BITS = "matmul-n-bits"
"""The rewrite by which a GPU kernel reads 8-bit and 4-bit weights as they are stored."""
LARGEST_FLOAT16 = 65504.0

_HEADROOM = 4
"""Later samples may pass the largest value seen by this factor, and still not overflow."""


def objection_to_float16(layer: Layer, statistics: Statistics | None) -> str:
    """Say why the layer cannot compute in float16, or return "" if it can."""
    if Precision.FLOAT16 not in layer.precisions:
        return "has no float16 form, takes long sums, works on sizes, or has an extreme constant"
    seen = (statistics[name] for name in tensors_of(layer) if statistics and name in statistics)
    if any(max(-tensor.low, tensor.high) * _HEADROOM > LARGEST_FLOAT16 for tensor in seen):
        return "carries values that could overflow float16"
    return ""


def has_block_kernel(layer: Layer, plan: Plan) -> bool:
    """Say whether the layer is written as a MatMulNBits."""
    is_stored = plan.layers[layer.name].precision in (
        Precision.INT8_WEIGHTS,
        Precision.INT4_WEIGHTS,
    )
    is_matmul = layer.type == "MatMul" and layer.role is Role.WEIGHTED
    has_blocks = layer.weights is not None and block_size(layer.weights.inputs) is not None
    return MATMUL_N_BITS in plan.rewrites and is_stored and is_matmul and has_blocks


def tensors_of(layer: Layer) -> tuple[str, ...]:
    """Return the float tensors that the layer reads and gives."""
    return (*layer.inputs, *layer.outputs)


def cast_tensors(network: Network, in_float16: Collection[str]) -> Iterator[str]:
    """Yield the tensors that pass between float16 and float32."""
    for tensor, ends in _ends(network).items():
        if len({end in in_float16 for end in ends}) > 1:
            yield tensor


def with_fewest_casts(network: Network, able: Set[str], settled: Set[str]) -> set[str]:
    """Choose which of the `able` layers are in float16, by a minimum cut. The `settled` ones are.

    A tensor takes one cast however many read it, so each is a hyperedge (Lawler, 1973).
    """
    float32, float16, free = 0, 1, sorted(able - settled)
    numbers = dict.fromkeys(settled, float16) | {name: n for n, name in enumerate(free, 2)}
    tensors, count = _ends(network), len(free) + 2
    never_cut, edges = len(tensors) + 1, []
    for ends in tensors.values():
        edges.append((count, count + 1, 1))
        for end in {numbers.get(name, float32) for name in ends}:
            edges += [(end, count, never_cut), (count + 1, end, never_cut)]
        count += 2
    tails, heads, capacities = np.array(edges, np.int32).reshape(-1, 3).T
    in_float32 = set(source_side(tails, heads, capacities, source=float32, sink=float16))
    return {name for name in able if numbers[name] not in in_float32}


def _ends(network: Network) -> dict[str, list[str]]:
    """Return the layers at the ends of each tensor. "" stands for a port, which is in float32."""
    ends: dict[str, list[str]] = {}
    for layer in network.layers:
        for tensor in tensors_of(layer):
            if tensor not in network.constants:
                is_port = tensor in network.outputs or tensor not in network.producers
                ends.setdefault(tensor, [""] if is_port else []).append(layer.name)
    return ends
