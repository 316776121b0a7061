"""Decides which layers get which precision, and why the others stay in float."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from types import MappingProxyType

import numpy as np

from narrowgauge.graph import Kind
from narrowgauge.platforms.table import Precision, Scheme
from narrowgauge.quantize.float16 import objection_to_float16, with_fewest_casts
from narrowgauge.quantize.int16 import with_weightless_in_int16
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.ranges import is_masked
from narrowgauge.quantize.statistics import LARGEST, Statistics
from narrowgauge.quantize.subgraphs import runs_of
from narrowgauge.quantize.weights import block_size

WEIGHTLESS = (Role.ARITHMETIC, Role.MOVE)
UNREACHED = "no calibration sample, or no held-out one, reached it"
ALWAYS_EMPTY = "was empty on every calibration sample"
SHARES_WITH_UNREACHED = "shares its weights with a layer that the samples did not check"

_FALLS_BACK = "falls back to keep accuracy"
_NARROWEST_ROW = 16


@dataclass(frozen=True)
class Placement:
    """Each layer's precision, before any scale is chosen."""

    precisions: Mapping[str, Precision]
    """The precision of each layer that is not in float."""
    float_outputs: frozenset[str]
    reasons: Mapping[str, str]
    """Why a layer is in float."""
    unreached: frozenset[str] = frozenset()
    """The layers that no calibration sample ran on any values. They stay in float."""
    skips: Mapping[str, str] = field(default_factory=dict)
    """For each residual addition that stays in float, the input that is rounded all the same."""
    in_float16: bool = False
    """Whether the layers in `precisions` do their float arithmetic in float16."""

    def is_static(self, layer: Layer | None) -> bool:
        return layer is not None and self.precisions.get(layer.name, Precision.FLOAT).is_static

    def gives_integers(self, layer: Layer | None) -> bool:
        return layer is not None and self.is_static(layer) and layer.name not in self.float_outputs

    def scaled_tensors(self, network: Network) -> Iterator[str]:
        """Yield every tensor that needs a static scale."""
        for layer in filter(self.is_static, network.layers):
            yield from layer.inputs
            if self.gives_integers(layer):
                yield from layer.outputs
        yield from self.skips.values()


def place(
    network: Network,
    scheme: Scheme,
    statistics: Statistics | None,
    kept: Mapping[str, str],
    fallbacks: Mapping[str, Precision] = MappingProxyType({}),
    everything: bool = False,
    for_size: bool = False,
) -> Placement:
    """Lay `scheme` over the network.

    `kept` gives the reason for each layer that must stay in float, and `fallbacks` the rung of the
    scheme's ladder for each that takes one. With `everything`, weightless layers run in integers
    wherever they can. With `for_size`, no layer is quantized whose weights must also stay in the
    file as floats.
    """
    everything = everything or scheme.everywhere
    statistics = statistics and without_padding(network, statistics)
    fallbacks = with_weightless_in_int16(network, fallbacks)
    precisions: dict[str, Precision] = {}
    reasons: dict[str, str] = {}
    unreached = {} if statistics is None else unreached_layers(network, statistics)
    beside_unreached = stored_together_with(network, unreached)
    for layer in network.layers:
        wanted = _wanted(layer, scheme, network)
        if layer.name in unreached:
            is_able = layer.weights is not None or not layer.obstacle
            reason = unreached[layer.name] if is_able else layer.obstacle
        elif layer.name in fallbacks and wanted is not Precision.FLOAT:
            wanted = fallbacks[layer.name]
            is_float = wanted is Precision.FLOAT16 or wanted not in layer.precisions
            wanted, reason = (Precision.FLOAT, _FALLS_BACK) if is_float else (wanted, "")
        else:
            reason = _objection(layer, wanted)
        # The float weights stay for the unreached layer, so a second copy can only buy speed.
        buys_speed = wanted.computes_in_integers and not for_size
        if not reason and layer.name in beside_unreached and not buys_speed:
            reason = SHARES_WITH_UNREACHED
        if not reason and statistics is not None:
            reason = _objection_from_weights(layer, wanted)
            if not reason and wanted.computes_in_integers:
                reason = _objection_from_data(layer, statistics, network, everything)
        if reason := kept.get(layer.name, reason):
            reasons[layer.name] = reason
        else:
            precisions[layer.name] = wanted
    narrows = scheme.float16 and any(Precision.FLOAT16 in own.precisions for own in network.layers)
    if narrows:
        at_the_top = (name for name, rung in fallbacks.items() if rung is Precision.FLOAT)
        in_float32 = {**dict.fromkeys(at_the_top, _FALLS_BACK), **unreached, **kept}
        _narrow(network, statistics, in_float32, fallbacks, precisions, reasons)
    float_outputs = frozenset(
        layer.name
        for layer in network.layers
        if precisions.get(layer.name) is Precision.INT8 and layer.kind in scheme.float_outputs
    )
    placement = Placement(precisions, float_outputs, reasons, frozenset(unreached), {}, narrows)
    if not everything:
        for name in _stranded(network, placement):
            del precisions[name]
            reasons[name] = "not between integer layers"
    if not scheme.rounds_skips:
        return placement
    skips = {
        layer.name: tensor
        for layer, tensor in _skips(network, placement)
        if layer.name not in kept
        and not (statistics and _objection_from_data(layer, statistics, network, everything))
    }
    return replace(placement, skips=skips)


def _narrow(
    network: Network,
    statistics: Statistics | None,
    in_float32: Mapping[str, str],
    fallbacks: Mapping[str, Precision],
    precisions: dict[str, Precision],
    reasons: dict[str, str],
) -> None:
    """Give float16 to the float layers that can take it, and float32 to any layer that cannot."""
    able, settled = set[str](), set[str]()
    for layer in (layer for layer in network.layers if layer.subgraph is None):
        if reason := in_float32.get(layer.name) or objection_to_float16(layer, statistics):
            precisions.pop(layer.name, None)
            reasons[layer.name] = reason
            continue
        able.add(layer.name)
        does_work = layer.is_heavy or layer.name in network.other_work.layers
        if does_work or layer.name in fallbacks or statistics is None:
            settled.add(layer.name)
    in_float16 = with_fewest_casts(network, able, settled)
    for layer in (layer for layer in network.layers if layer.name in able):
        if layer.name in in_float16:
            precisions.setdefault(layer.name, Precision.FLOAT16)
            reasons.pop(layer.name, None)
        else:
            reasons[layer.name] = "saves a cast in float32"


def unreached_layers(network: Network, statistics: Statistics) -> dict[str, str]:
    """Find the layers that no sample checked, each with the reason in words for the user."""

    def was_always_empty(tensor: str) -> bool:
        seen = statistics.get(tensor)
        return seen is not None and seen.samples > 0 and seen.elements == 0

    unreached = {}
    for layer in network.layers:
        if not runs_of(layer, statistics):
            unreached[layer.name] = UNREACHED
        elif layer.weights and any(map(was_always_empty, (*layer.inputs[:1], *layer.outputs[:1]))):
            unreached[layer.name] = ALWAYS_EMPTY
    return unreached


def stored_together_with(network: Network, names: Iterable[str]) -> set[str]:
    """Find the layers whose float weights are the very bytes that any of these layers reads."""

    def place_in_file(name: str) -> tuple[str, int]:
        weights = network.by_name[name].weights
        return network.weight_sharers[name][0], weights.buffer if weights else 0

    places = {place_in_file(name) for name in names if name in network.weight_sharers}
    return {name for name in network.weight_sharers if place_in_file(name) in places}


def sharing_weights_with(network: Network, names: Iterable[str]) -> set[str]:
    """Find the layers that share their weights with any of these, themselves included."""
    groups = {
        sharers[0]: sharers for name in names if (sharers := network.weight_sharers.get(name))
    }
    return {name for sharers in groups.values() for name in sharers}


def _skips(network: Network, placement: Placement) -> Iterator[tuple[Layer, str]]:
    """Yield each residual addition after an integer convolution, with its shortcut input."""
    depths: dict[str, int] = defaultdict(int)
    for layer in network.layers:
        operands = sorted(network.activations(layer), key=depths.__getitem__)
        depths |= dict.fromkeys(
            layer.outputs, 1 + max(map(depths.__getitem__, operands), default=0)
        )
        if layer.type == "Add" and layer.role is Role.ARITHMETIC and len(set(operands)) == 2:
            last = network.producers.get(operands[1])
            if last and last.kind is Kind.CONVOLUTION and placement.is_static(last):
                yield layer, operands[0]


def without_padding(network: Network, statistics: Statistics) -> Statistics:
    """Give each padded tensor its data's statistics, so that the padding sets no range."""
    return statistics | {
        tensor: replace(statistics[data], elements=statistics[tensor].elements)
        for tensor, data in network.padded.items()
        if tensor in statistics and data in statistics
    }


def feeders(tensors: Iterable[str], network: Network, placement: Placement) -> set[str]:
    """Find the nearest heavy layers whose integer outputs reach these tensors."""
    heavy, seen, pending = set(), set(), list(tensors)
    while pending:
        producer = network.producers.get(pending.pop())
        if producer and producer.name not in seen and placement.gives_integers(producer):
            seen.add(producer.name)
            if producer.is_heavy:
                heavy.add(producer.name)
            else:
                pending += producer.inputs
    return heavy


def _wanted(layer: Layer, scheme: Scheme, network: Network) -> Precision:
    """Return the precision that the scheme asks for, before any objection."""
    if layer.weights is None:
        chosen = (
            scheme.activation_matmuls
            if layer.role is Role.ACTIVATION_MATMUL
            else layer.type in scheme.weightless
        )
        return Precision.INT8 if chosen else Precision.FLOAT
    has_no_kind = layer.role in (Role.EMBEDDING, Role.STORAGE)
    wanted = scheme.weighted.get(Kind.MATMUL if has_no_kind else layer.kind)
    if wanted is None or layer.role is Role.EMBEDDING or _lacks_kernel(layer, scheme):
        return _storage(layer, scheme, network)
    if not wanted.computes_in_integers:
        return _stored_as(layer, wanted)
    if _may_be_dynamic(layer, scheme) and wanted is Precision.DYNAMIC:
        return wanted
    if Precision.INT8 in layer.precisions:
        return Precision.INT8
    return Precision.DYNAMIC if _may_be_dynamic(layer, scheme) else _storage(layer, scheme, network)


def _lacks_kernel(layer: Layer, scheme: Scheme) -> bool:
    """Say whether the scheme has no fast integer kernel for this convolution."""
    if layer.kind is not Kind.CONVOLUTION or (weights := layer.weights) is None:
        return False
    if scheme.plain_convolutions and (weights.groups > 1 or len(weights.window) != 2):
        return True
    is_winograd = (weights.window, layer.stride) == ((3, 3), (1, 1))
    return is_winograd and min(weights.inputs, weights.outputs) < scheme.winograd_below


def _may_be_dynamic(layer: Layer, scheme: Scheme) -> bool:
    is_allowed = scheme.runtime_operators or not layer.runtime_operator
    return scheme.may_be_dynamic and is_allowed and Precision.DYNAMIC in layer.precisions


def _storage(layer: Layer, scheme: Scheme, network: Network) -> Precision:
    """Choose how to store weights that no integer kernel reads.

    Narrow rows, such as anchor boxes, are seldom weights, and stay in float.
    """
    count = sum(weight.size for weight in layer.all_weights)
    is_narrow = layer.role is Role.EMBEDDING and layer.all_weights[0].inputs < _NARROWEST_ROW
    is_few = (
        count < scheme.least_stored * network.weight_count
        and layer.name not in network.weight_sharers
    )
    if scheme.least_stored and (is_narrow or is_few):
        return Precision.FLOAT
    return _stored_as(layer, scheme.storage)


def _stored_as(layer: Layer, wanted: Precision) -> Precision:
    has_blocks = layer.weights is not None and block_size(layer.weights.inputs)
    if wanted is Precision.INT4_WEIGHTS and not (wanted in layer.precisions and has_blocks):
        return Precision.INT8_WEIGHTS
    return wanted


def _objection(layer: Layer, wanted: Precision) -> str:
    """Say why the layer cannot take this precision, or return "" if it can."""
    if layer.role is not Role.OPAQUE and wanted in layer.precisions:
        return ""
    if layer.role is Role.OPAQUE or wanted is not Precision.FLOAT:
        return layer.obstacle or "has no integer form"
    return layer.obstacle or "float is expected to be as fast"


def _objection_from_weights(layer: Layer, wanted: Precision) -> str:
    if not all(weight.peak < LARGEST for weight in layer.all_weights):
        return "has weights that are not finite, or too large for any scale"
    if wanted.is_static and layer.bias is not None and not np.isfinite(layer.bias).all():
        return "has a bias that is not finite"
    return ""


def _objection_from_data(
    layer: Layer, statistics: Statistics, network: Network, everything: bool
) -> str:
    """Say what in the statistics keeps the layer from integer arithmetic, if anything."""
    seen = [statistics[name] for name in (*layer.inputs, *layer.outputs) if name in statistics]
    if any(tensor.elements == 0 for tensor in seen):
        return ALWAYS_EMPTY
    if any(map(is_masked, seen)):
        return "carries a mask, or values that are not finite"
    if not all(tensor.is_moderate for tensor in seen):
        return "carries values that are too large for any scale"
    if layer.role is Role.ARITHMETIC and not everything:
        # A mask looks like this when no calibration sample is padded.
        operands = [statistics[name] for name in network.activations(layer) if name in statistics]
        if any(tensor.low == tensor.high for tensor in operands):
            return "an input never varied, so its range is unknown"
    return ""


def _stranded(network: Network, placement: Placement) -> list[str]:
    """List the weightless layers with no integer layer before or after, which only add error."""
    fed: set[str] = set()
    for layer in network.layers:
        if placement.gives_integers(layer) and (
            layer.role not in WEIGHTLESS
            or any(_name(network.producers.get(tensor)) in fed for tensor in layer.inputs)
        ):
            fed.add(layer.name)
    useful: set[str] = set()
    stranded = []
    for layer in filter(placement.is_static, reversed(network.layers)):
        readers = (user.name for tensor in layer.outputs for user in network.consumers(tensor))
        makers = {_name(network.producers.get(tensor)) for tensor in layer.inputs}
        # In float, a sum of two integer tensors would take two conversions in place of one.
        saves_conversion = layer.type == "Add" and len(makers) > 1 and makers <= fed
        leads_to_integers = layer.name in fed and not useful.isdisjoint(readers)
        if layer.role not in WEIGHTLESS or leads_to_integers or saves_conversion:
            useful.add(layer.name)
        else:
            stranded.append(layer.name)
    return stranded


def _name(layer: Layer | None) -> str | None:
    return layer.name if layer else None
