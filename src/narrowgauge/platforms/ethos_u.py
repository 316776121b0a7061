"""The operators that Vela would leave on the CPU, by the limits of the Ethos-U55 and U65."""

import math
from collections.abc import Callable
from itertools import combinations

from narrowgauge.graph import Operator, Subgraph
from narrowgauge.platforms.litert import ETHOS_U

_Sizes = tuple[int, ...]
_Rule = Callable[[Operator, _Sizes, _Sizes], str]
"""A function of an operator and the shapes of its data and result, which says what is wrong."""

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV")
_LONGEST_MEAN = 4096
_CONSTANT_SETTINGS = ("MEAN", "MIRROR_PAD", "PAD", "PADV2", "SLICE", "STRIDED_SLICE", "TRANSPOSE")


def npu_obstacle(subgraph: Subgraph, operator: Operator) -> str:
    """Say why the NPU cannot run the operator, as the end of a sentence, or return "" if it can."""
    type = operator.type
    if type not in _WEIGHTED and type not in ETHOS_U.schemes["latency"][0].weightless:
        return "has no NPU kernel"
    settings = operator.inputs[1:]
    if type in _CONSTANT_SETTINGS and not subgraph.fixed.issuperset(settings):
        return "takes a setting that is computed while the model runs"
    if type == "STRIDED_SLICE" and (strides := subgraph.tensors[settings[2]].buffer) is not None:
        steps = strides.tolist()
        if min(steps) < 1 or any(step > 1 for step in (*steps[:-3], *steps[-1:])):
            return "steps backwards, or over the batch or the channels"
    if type == "TRANSPOSE" and (order := subgraph.tensors[settings[0]].buffer) is not None:
        return _transpose(_sizes(subgraph, operator.inputs[0]), order.tolist())
    ends = (operator.inputs[2 if type == "TRANSPOSE_CONV" else 0], operator.outputs[0])
    data, result = (_sizes(subgraph, index) for index in ends)
    if type == "MEAN" and (axes := subgraph.tensors[settings[0]].buffer) is not None:
        reduced = [data[axis] for axis in axes.ravel().tolist()]
        if max(reduced, default=0) > _LONGEST_MEAN or math.prod(reduced) > 2**24:
            return f"averages over {_LONGEST_MEAN:,} values along an axis, or 16 million in all"
    return _RULES[type](operator, data, result) if type in _RULES else ""


def _sizes(subgraph: Subgraph, tensor: int) -> _Sizes:
    return tuple(size or 1 for size in subgraph.tensors[tensor].working_shape or ())


def _transpose(data: _Sizes, order: list[int]) -> str:
    if order == sorted(order):
        return ""
    is_image = math.prod(data[:-3]) == 1 and order[:-3] == list(range(len(data) - 3))
    groups = combinations(data, 1 if is_image else len(data) - 2)
    return "moves more than 65,536 rows" if max(map(math.prod, groups)) > 2**16 else ""


def _sliding(operator: Operator, data: _Sizes, result: _Sizes) -> str:
    window = operator.window
    assert window is not None
    height, width = (size or 1 for size in window.filter)
    # SAME adds nothing where the windows fit as they are.
    axes = zip(data[1:3], result[1:3], window.stride, (height, width), strict=True)
    padded = any((count - 1) * stride + taps > size for size, count, stride, taps in axes)
    if max(window.stride) > 3:
        if operator.type == "DEPTHWISE_CONV_2D":
            return "has a stride above 3"
        if padded or max(window.dilation) > 1:
            return "has a stride above 3 with padding or dilation"
    if operator.type == "AVERAGE_POOL_2D" and padded and max(height, width) > 8:
        return "has a padded window above 8×8"
    if "POOL" in operator.type and (height > 256 or height * width > 256 * 256):
        return "has a window above 256×256"
    return ""


def _transposed(operator: Operator, data: _Sizes, _: _Sizes) -> str:
    assert operator.window is not None
    pairs = zip(operator.window.stride, data[1:3], operator.window.filter, strict=True)
    strides = {stride for stride, size, taps in pairs if (stride, size, taps) != (1, 1, 1)}
    return "" if strides in (set(), {1}, {2}) else "has a stride other than 1×1 or 2×2"


def _resize(operator: Operator, data: _Sizes, result: _Sizes) -> str:
    if data[1:3] in ((1, 1), result[1:3]):
        return ""
    corner = int(bool(operator.options.get("align_corners")))
    factors = {
        (after - corner) / max(before - corner, 1e-9)
        for before, after in zip(data[1:3], result[1:3], strict=True)
        if after > 1 or before > 1
    }
    if operator.type == "RESIZE_BILINEAR" and operator.options.get("half_pixel_centers"):
        return "" if factors == {2} else "enlarges by other than 2 with half-pixel centres"
    return "" if factors in ({2}, {4}, {8}) else "enlarges by other than 2, 4 or 8"


def _mean(_: Operator, data: _Sizes, result: _Sizes) -> str:
    if len(data) == 4 and data[0] > 1:
        return "has a batch above 1"
    over_depth = len(data) > 2 and result[-1:] != data[-1:]
    return "averages an image's channels" if over_depth and 1 not in data[-3:] else ""


_RULES: dict[str, _Rule] = {
    **dict.fromkeys(("AVERAGE_POOL_2D", "CONV_2D", "DEPTHWISE_CONV_2D", "MAX_POOL_2D"), _sliding),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), _resize),
    "TRANSPOSE_CONV": _transposed,
    "MEAN": _mean,
    "ARG_MAX": lambda _, data, result: (
        "" if data[-1] <= 127 and result == data[:-1] else "is not over at most 127 channels"
    ),
    "SOFTMAX": lambda _, data, result: (
        "" if math.prod(data[-3:-1]) < 2**16 else "has 65,536 positions or more"
    ),
}
