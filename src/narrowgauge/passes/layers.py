"""Layer classification. A format says what each operator is, and this makes a Network of them."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.network import QUANTIZED, Layer, Network, OtherWork, Role, Weights

_MAX_POOLS = ("MaxPool", "MAX_POOL_2D")
_CHANGES_OF_LAYOUT = ("Transpose", "TRANSPOSE", "Reshape", "RESHAPE")
_HIGHEST_FILL = -1e3
_FEWEST_STORED = 1024


def weighted(
    opaque: Layer, kind: Kind, data: str, weights: Weights, precisions: Iterable[Precision]
) -> Layer:
    """Classify a convolution or a MatMul.

    Every format can also just store its weights in 8 bits.
    """
    if weights.size == 0:
        return replace(opaque, kind=kind, obstacle="its weights are empty")
    return replace(
        opaque,
        role=Role.WEIGHTED,
        kind=kind,
        inputs=(data,),
        weights=weights,
        precisions=frozenset({*precisions, Precision.INT8_WEIGHTS}),
        obstacle="",
    )


def convolution(opaque: Layer, data: str, weights: Weights, bias: Array | None = None) -> Layer:
    """Classify a channels-first convolution, whose weights show if it's transposed or depthwise."""
    kind = Kind.DEPTHWISE if weights.groups > 1 and weights.inputs == 1 else Kind.CONVOLUTION
    kind = Kind.TRANSPOSED_CONVOLUTION if weights.output_axis else kind
    bias = np.zeros(weights.outputs, np.float32) if bias is None else bias
    layer = weighted(opaque, kind, data, weights, [Precision.INT8])
    return replace(layer, bias=bias, channel_axis=1) if layer.weights else layer


def embedding(
    opaque: Layer,
    name: str,
    shape: tuple[int, ...],
    read: Callable[[], Array],
    smallest: int = 4096,
    precisions: Iterable[Precision] = (Precision.INT8_WEIGHTS, Precision.INT4_WEIGHTS),
) -> Layer | None:
    """Classify a lookup of rows, unless it is so small that scales would cost the saving."""
    table = Weights(name, shape, 0, 1, read)
    if len(shape) != 2 or table.size < smallest:
        return None
    able = frozenset(precisions)
    return replace(
        opaque, role=Role.EMBEDDING, inputs=(), weights=table, precisions=able, obstacle=""
    )


def storable(
    name: str, shape: tuple[int, ...], axes: Iterable[int], read: Callable[[], Array]
) -> Weights | None:
    """Describe weights with a scale for each channel of the longest of these axes.

    A vector has none.
    """
    if sum(size > 1 for size in shape) < 2:
        return None
    outputs = max((axis % len(shape) for axis in axes), key=shape.__getitem__)
    inputs = max(axis for axis in range(len(shape)) if axis != outputs)
    return Weights(name, shape, outputs, inputs, read)


def with_stored(layer: Layer, operands: Iterable[Weights | None], dynamic: bool = False) -> Layer:
    """Classify a layer with weights but no static form.

    `dynamic` says that it has a dynamic one.
    """
    stored = tuple(filter(None, operands))
    if sum(weights.size for weights in stored) < _FEWEST_STORED:
        return layer
    able = frozenset(
        {Precision.INT8_WEIGHTS, Precision.DYNAMIC} if dynamic else {Precision.INT8_WEIGHTS}
    )
    return replace(
        layer,
        role=Role.STORAGE,
        inputs=tuple(tensor for tensor in layer.inputs if tensor not in {w.name for w in stored}),
        weights=stored[0],
        more_weights=stored[1:],
        precisions=able,
        obstacle="has no integer form with fixed scales" if dynamic else layer.obstacle,
    )


def already_quantized(layer: Layer) -> Layer:
    """Mark a layer whose weights the model holds, or rounds, in integers."""
    return replace(layer, role=Role.OPAQUE, precisions=frozenset(), obstacle=QUANTIZED)


def rounded_range(dtype: str, scale: float, zero_point: int) -> tuple[float, float]:
    """Return the range of real values that a model's own integers stand for."""
    limits = np.iinfo(dtype)
    return (limits.min - zero_point) * scale, (limits.max - zero_point) * scale


def with_bias(layer: Layer, addition: str, result: str, bias: Array) -> Layer:
    """Fold the addition after a layer into it as its bias, unless that is not finite."""
    if not np.isfinite(bias).all():
        return layer
    return replace(layer, bias=bias, outputs=(result,), folded=(addition,))


def without_idle(layers: Sequence[Layer], work: OtherWork) -> tuple[Layer, ...]:
    """Drop the operators that are folded into others, or that read no float and do no work."""
    folded = {name for layer in layers for name in layer.folded}
    return tuple(
        layer
        for layer in layers
        if layer.name not in folded and (layer.inputs or layer.weights or layer.name in work.layers)
    )


def assembled(
    network: Network, clamps: Mapping[str, tuple[float, float]], fills: Mapping[str, float]
) -> Network:
    """Fold in the clamps and the max pools' paddings, whose limits and values are given by name."""
    return _with_max_padding(_with_clamps(network, clamps), fills)


def _with_clamps(network: Network, clamps: Mapping[str, tuple[float, float]]) -> Network:
    """Fold each named clamp (Relu, Clip) into the layer before it, if nothing else reads that."""
    layers: list[Layer] = []
    gone: set[str] = set()
    for layer in network.layers:
        if layer.name in gone:
            continue
        after = network.sole_consumer(layer.outputs[0]) if len(layer.outputs) == 1 else None
        if after and after.name in clamps and _takes_clamp(layer):
            low, high = clamps[after.name]
            if low <= 0 < high:  # every integer range holds zero
                gone.add(after.name)
                folded = (*layer.folded, after.name)
                layer = replace(
                    layer, outputs=after.outputs, output_limits=(low, high), folded=folded
                )
        layers.append(layer)
    return replace(network, layers=tuple(layers))


def _takes_clamp(layer: Layer) -> bool:
    # A MatMul may give float, and then its clamp is a layer of its own.
    return layer.role in (Role.WEIGHTED, Role.ARITHMETIC) and layer.kind is not Kind.MATMUL


def _with_max_padding(network: Network, fills: Mapping[str, float]) -> Network:
    """Treat a padding with the lowest float before a max pool as a layer that only moves data."""
    layers, padded = [], dict[str, str]()
    for layer in network.layers:
        is_low = fills.get(layer.name, 0) <= _HIGHEST_FILL and layer.inputs and layer.outputs
        if is_low and (tensors := _only_pooled(network, layer.outputs[0])):
            padded |= dict.fromkeys(tensors, layer.inputs[0])
            layer = replace(layer, role=Role.MOVE, inputs=layer.inputs[:1], obstacle="")
        layers.append(layer)
    return replace(network, layers=tuple(layers), padded=padded)


def _only_pooled(network: Network, tensor: str) -> list[str]:
    """List the tensor and its copies in other layouts, or none if more than max pools read them."""
    copies = [tensor]
    for copy in copies:
        readers = [layer for layer in network.consumers(copy) if layer.type not in _MAX_POOLS]
        if copy in network.outputs or any(r.type not in _CHANGES_OF_LAYOUT for r in readers):
            return []
        copies += [layer.outputs[0] for layer in readers]
    return copies
