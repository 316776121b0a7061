"""Applies a Plan to an IR as FakeQuantize layers, from which the runtime picks its kernels.

An integer kernel takes the arithmetic after it and the next FakeQuantize along, and gives float
where there is none. So a tensor is rounded only where something goes on to read integers.
The Arm plug-in's convolution takes nothing along but its bias and a FakeQuantize, which it needs.
"""

from collections.abc import Mapping

import ml_dtypes
import numpy as np

from narrowgauge.formats.openvino.document import End
from narrowgauge.formats.openvino.quantizing.editor import LayerEditor
from narrowgauge.formats.openvino.quantizing.network import POOLS, bias_shape
from narrowgauge.formats.openvino.quantizing.prepared import Prepared
from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize.integers import along_outputs, integer_weights, stored_weights
from narrowgauge.quantize.network import Layer, Network, Role
from narrowgauge.quantize.plan import Plan

_WIDEST_FUSED = 256


def round_activations(
    editor: LayerEditor,
    ids: Mapping[str, int],
    ends: Mapping[str, End],
    network: Network,
    plan: Plan,
) -> None:
    """Put a FakeQuantize on each tensor that the runtime's integer kernels must read."""
    precisions = {
        ids[name]: plan.layers[owner].precision
        for name, owner in network.owners.items()
        if owner in plan.layers
    }
    for tensor in _rounded_tensors(network, plan):
        source, producer = ends[tensor], network.producers.get(tensor)
        equalization = plan.equalizations.get(tensor)
        # A kernel can round its own result only if nothing reads that unrounded.
        in_kernel = _gives_integers(producer, plan)
        others = {} if _is_for_arm(plan) else precisions
        targets = [
            target
            for target in editor.readers(source)
            if precisions.get(target[0]) is Precision.INT8
            or (in_kernel and target[0] not in others and editor.type_of(target[0]) != "Result")
        ]
        if not targets and _is_for_arm(plan):
            continue
        if equalization is not None and not equalization.folded:
            shape = [1] * len(editor.sizes(source))
            shape[_channel_axis(tensor, network)] = -1
            factors = editor.constant(f"{tensor}/gains", equalization.factors.reshape(shape))
            source = editor.add("Multiply", f"{tensor}/evened", [source, factors])
        elif in_kernel and producer and producer.folded and _is_clamp(editor, source):
            clamped = editor.target(source[0], 0)
            sums = editor.network.sources[clamped]
            if _is_for_arm(plan):
                editor.connect(_fake_quantize(editor, sums, tensor, plan), clamped)
            else:
                source = sums  # the range implies the clamp
        rounded = _fake_quantize(editor, source, tensor, plan)
        for target in targets:
            editor.connect(rounded, target)


def _is_for_arm(plan: Plan) -> bool:
    return plan.activation_type == "int8"


def _channel_axis(tensor: str, network: Network) -> int:
    return next(layer.channel_axis for layer in network.consumers(tensor) if layer.weights)


def _is_clamp(editor: LayerEditor, end: End) -> bool:
    return editor.type_of(end[0]) in ("ReLU", "Clamp")


def _is_static(layer: Layer, plan: Plan) -> bool:
    return layer.name in plan.layers and plan.layers[layer.name].precision is Precision.INT8


def _gives_integers(layer: Layer | None, plan: Plan) -> bool:
    return bool(layer and _is_static(layer, plan) and not plan.layers[layer.name].float_output)


def _rounded_tensors(network: Network, plan: Plan) -> list[str]:
    """Name the tensors that integer kernels read, which therefore need a FakeQuantize."""
    static = [layer for layer in network.layers if _is_static(layer, plan)]
    read: set[str] = set()
    for layer in reversed(static):
        if _is_for_arm(plan) and layer.kind is Kind.CONVOLUTION:
            read.update(layer.outputs)
        passes_on = layer.role is Role.MOVE or layer.type in POOLS
        if layer.is_heavy or (passes_on and not read.isdisjoint(layer.outputs)):
            read.update(layer.inputs)
    for layer in static:
        if layer.type == "Add" and layer.outputs[0] in read and read.isdisjoint(layer.inputs):
            read.update(_shortcut(layer, network, plan))
    for layer in static:
        # The runtime pads in float where the value is out of range, so the result is rounded anew.
        pads = layer.type == "Pad" and layer.outputs[0] in network.padded
        widens = layer.type == "Interpolate" and _is_for_arm(plan)
        if layer.role is Role.MOVE and not (pads or widens or _is_mistaken(layer, network)):
            read -= {name for name in layer.outputs if _keeps_scale(layer, name, plan)}
    return sorted(read)


def _shortcut(add: Layer, network: Network, plan: Plan) -> list[str]:
    """Name the input of a residual Add that must be in integers.

    Of two convolutions, one adds its sums onto the other's result, which must be rounded already.
    """
    sizes = {
        tensor: maker.weights.size
        for tensor in add.inputs
        if (maker := network.producers.get(tensor)) and maker.weights
        if _gives_integers(maker, plan)
    }
    return [min(sizes, key=sizes.__getitem__)] if len(sizes) == 2 else []


def _is_mistaken(mover: Layer, network: Network) -> bool:
    """Say whether this is a Transpose before a 1×1 convolution.

    OpenVINO 2026.5 takes any such Transpose for a change of layout.
    """
    readers = network.consumers(mover.outputs[0])
    return mover.type == "Transpose" and any(reader.type == "Convolution" for reader in readers)


def _keeps_scale(mover: Layer, output: str, plan: Plan) -> bool:
    return all(plan.scales[name] == plan.scales.get(output) for name in mover.inputs)


def _fake_quantize(editor: LayerEditor, source: End, tensor: str, plan: Plan) -> End:
    """Add a FakeQuantize with the tensor's planned range, and return its output."""
    scale, stored = plan.scales[tensor], np.iinfo(plan.activation_type)
    low, high = (
        editor.constant(
            f"{tensor}/{word}", np.array((level - scale.zero_point) * scale.scale, np.float32)
        )
        for word, level in (("low", stored.min), ("high", stored.max))
    )
    inputs = [source, low, high, low, high]
    return editor.add("FakeQuantize", f"{tensor}/rounded", inputs, levels="256")


def write(model: Prepared, editor: LayerEditor, network: Network, plan: Plan) -> None:
    """Quantize one level of the IR as the Plan says. `network` is that level's own."""
    ends = dict(model.ends)
    for name, id in model.ids.items():
        # The file may repeat a name, so use our unique one.
        editor.network.layers[id].set("name", name)
    kept_apart = set(_wrongly_fused(editor, model, network, plan))
    for layer in (
        candidate
        for candidate in network.layers
        if candidate.weights and candidate.name in plan.layers
    ):
        if layer.role is Role.STORAGE:
            _store_weights(editor, model, layer, plan)
        else:
            _write_weights(editor, model.ids[layer.name], layer, plan, layer.name in kept_apart)
            _write_bias(editor, model, ends, layer, plan)
    round_activations(editor, model.ids, ends, network, plan)
    for name in sorted(kept_apart):
        _drop_third_axis(editor, model.ids[name], name)
    _keep_padded_averages_in_float(editor, model, plan)
    _fold_shapes_of_constants(editor, model)


def _wrongly_fused(editor: LayerEditor, model: Prepared, network: Network, plan: Plan) -> list[str]:
    """List the small integer MatMuls of two fixed axes, but for the first.

    On x86, 2026.5 fuses a run of them into one kernel that gives garbage. It does so only with at
    least as many rows as threads, so a check on another thread count would not show it. Weights
    with a third axis keep them apart.
    """

    def is_fused(layer: Layer) -> bool:
        if not (layer.kind is Kind.MATMUL and layer.weights and _is_static(layer, plan)):
            return False
        sizes = editor.sizes(editor.output(model.ids[layer.name]))
        is_small = max(layer.weights.inputs, layer.weights.outputs) <= _WIDEST_FUSED
        return is_small and len(sizes) == 2 and all(map(str.isdecimal, sizes))

    return (
        [] if _is_for_arm(plan) else [layer.name for layer in filter(is_fused, network.layers)][1:]
    )


def _drop_third_axis(editor: LayerEditor, matmul: int, name: str) -> None:
    """Reshape a MatMul's result back to two axes, after its weights got a third."""
    sums = editor.output(matmul)
    shape = [int(size) for size in editor.sizes(sums)]
    inputs = [sums, editor.constant(f"{name}/shape", np.array(shape, np.int64))]
    editor.hand_over(sums, editor.add("Reshape", f"{name}/rows", inputs, special_zero="false"))


def _keep_padded_averages_in_float(editor: LayerEditor, model: Prepared, plan: Plan) -> None:
    """Put a Maximum, which integers do not pass, before each padded average pool.

    OpenVINO 2026.5 pads their integers with 0 in place of the zero point, and on Arm fails to load.
    """
    for operator in model.graph.operators:
        is_padded = (
            operator.type == "AvgPool" and operator.window and operator.window.padding != "VALID"
        )
        if not is_padded or operator.options.get("exclude-pad"):
            continue
        scale = plan.scales.get(model.names[operator.inputs[0]])
        if scale and (scale.zero_point or _is_for_arm(plan)):
            target = editor.target(model.ids[operator.name], 0)
            lowest = editor.constant(f"{operator.name}/lowest", np.array(np.finfo(np.float32).min))
            inputs = [editor.network.sources[target], lowest]
            editor.connect(editor.add("Maximum", f"{operator.name}/in_float", inputs), target)


def _fold_shapes_of_constants(editor: LayerEditor, model: Prepared) -> None:
    """Fold each ShapeOf of a constant, which would keep an LSTM's float weights in the file."""
    for operator in model.graph.operators:
        if operator.type == "ShapeOf" and model.constant(operator.inputs[0]):
            dtype = model.graph.tensors[operator.outputs[0]].type_name.lower()
            sizes = editor.constant(
                operator.name, np.array(model.fixed_shape(operator.inputs[0]), dtype)
            )
            editor.hand_over(editor.output(model.ids[operator.name]), sizes)


def _store_weights(editor: LayerEditor, model: Prepared, layer: Layer, plan: Plan) -> None:
    """Store a layer's weights in 8 bits, while it goes on computing in float."""
    for weights, integers, scales in stored_weights(layer, plan):
        restored = _restored(editor, layer.name, integers, along_outputs(weights, scales), True)
        id = model.ids[layer.name]
        for slot, source in enumerate(editor.network.inputs_of(editor.network.layers[id])):
            if source == model.ends[weights.name]:
                editor.set_input(id, slot, restored)


def _restored(editor: LayerEditor, name: str, stored: Array, steps: Array, in_float: bool) -> End:
    """Dequantize weights.

    With `in_float` it is a Divide, which is folded on loading. A Multiply is left to integer
    kernels.
    """
    widened = editor.convert(editor.constant(f"{name}/weights", stored), f"{name}/widened")
    factors = editor.constant(f"{name}/scales", 1 / steps if in_float else steps)
    return editor.add("Divide" if in_float else "Multiply", f"{name}/restored", [widened, factors])


def _write_weights(
    editor: LayerEditor, id: int, layer: Layer, plan: Plan, third_axis: bool
) -> None:
    """Write weights as integers, a Convert and a Multiply, which the plug-ins take as quantized."""
    chosen, weights, name = plan.layers[layer.name], layer.weights, layer.name
    assert weights is not None
    assert chosen.weight_scales is not None
    target = editor.target(id, 0 if layer.role is Role.EMBEDDING else 1)
    integers, scales = integer_weights(layer, plan), chosen.weight_scales
    if chosen.precision is Precision.INT4_WEIGHTS:
        stored, steps = (
            integers.reshape(*scales.shape, -1).astype(ml_dtypes.int4),
            scales[..., None],
        )
    elif layer.role is Role.EMBEDDING or layer.kind is Kind.MATMUL:
        stored, steps = integers[:, 0], scales
        if third_axis:
            stored, steps = stored[None], steps[None]
    else:
        stored, steps = weights.native(integers), along_outputs(weights, scales[:, 0])
        if layer.type == "GroupConvolution":
            stored, steps = (
                array.reshape(weights.groups, -1, *array.shape[1:]) for array in (stored, steps)
            )
    # Given a product, a convolution would turn integer whenever its input happens to be rounded
    # for another reader. So would a matrix product, which on Arm then loses its scales.
    may_turn = _is_for_arm(plan) and plan.scales and layer.role is Role.WEIGHTED
    in_float = bool(weights.window or may_turn) and chosen.precision is Precision.INT8_WEIGHTS
    restored = _restored(editor, name, stored, steps, in_float)
    if chosen.precision is Precision.INT4_WEIGHTS:
        shape = (weights.outputs, weights.inputs)
        inputs = [restored, editor.constant(f"{name}/shape", np.array(shape, np.int64))]
        restored = editor.add("Reshape", f"{name}/joined", inputs, shape, special_zero="false")
    editor.connect(restored, target)
    if layer.kind is Kind.MATMUL:
        editor.set_option(id, "transpose_b", "true")


def _write_bias(
    editor: LayerEditor, model: Prepared, ends: dict[str, End], layer: Layer, plan: Plan
) -> None:
    """Write a layer's bias in float, since the runtime adds it after scaling the integer sums."""
    bias, name = plan.layers[layer.name].bias, f"{layer.name}/bias"
    if bias is None:
        return
    id = model.ids[layer.name]
    add = model.ids[layer.folded[0]] if layer.folded else None
    if add is not None and editor.type_of(add) == "Add":
        first, second = (editor.target(add, slot) for slot in (0, 1))
        target = second if editor.network.sources[first][0] == id else first
        shape = [int(size) for size in editor.sizes(editor.network.sources[target])]
        editor.connect(editor.constant(name, bias.reshape(shape)), target)
    elif bias.any():
        sums = editor.output(id)
        values = editor.constant(name, bias.reshape(1, *bias_shape(layer)))
        biased = editor.add("Add", f"{layer.name}/biased", [sums, values])
        editor.hand_over(sums, biased)
        if not layer.folded:
            ends[layer.outputs[0]] = biased
