"""Operators, and the geometry of convolution and pooling."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from narrowgauge.graph.tensor import Shape


@dataclass(frozen=True)
class Window:
    """The geometry of a convolution or a pool. Sizes go by spatial axis: (height, width).

    `padding` is SAME, SAME_LOWER, VALID or EXPLICIT. `pads` holds the amounts where the file gives
    them: those before each axis, then those after.
    """

    filter: Shape
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str
    pads: tuple[int, ...] = ()
    groups: int = 1
    depth_multiplier: int | None = None


def padding_name(
    pads: Sequence[int], sizes: Shape, filter: Shape, stride: Sequence[int], dilation: Sequence[int]
) -> str:
    """Name explicit pads VALID or SAME if they come to just that, on an input of these sizes."""
    if not any(pads):
        return "VALID"
    return "SAME" if list(pads) == same_pads(sizes, filter, stride, dilation) else "EXPLICIT"


def same_pads(
    sizes: Shape, filter: Shape, stride: Sequence[int], dilation: Sequence[int]
) -> list[int] | None:
    """Return what SAME adds before each axis and then after, or None if a size is open."""
    totals = []
    for size, taps, step, spacing in zip(sizes, filter, stride, dilation):
        if taps is None or step < 1 or (size is None and step > 1):
            return None
        covered = (size or 0) % step or step
        totals.append(max((taps - 1) * spacing + 1 - covered, 0))
    return [total // 2 for total in totals] + [total - total // 2 for total in totals]


def _sizes_text(label: str, sizes: Shape) -> str:
    """Write sizes as `Stride W:H = 2:1`, with the innermost axis first."""
    axes = ":".join("WHD"[: len(sizes)]) if 0 < len(sizes) <= 3 else "by axis"
    values = ":".join("?" if size is None else str(size) for size in reversed(sizes))
    return f"{label} {axes} = {values or '?'}"


def _padding_text(window: Window) -> str:
    if window.padding != "EXPLICIT":
        return f"Padding = {window.padding}"
    half = len(window.pads) // 2
    before, after = window.pads[:half], window.pads[half:]
    return f"Padding = EXPLICIT ({_sizes_text('before', before)}, {_sizes_text('after', after)})"


class Kind(str, Enum):
    """What an operator does, whatever its format calls it."""

    CONVOLUTION = "convolution"
    DEPTHWISE = "depthwise"
    TRANSPOSED_CONVOLUTION = "transposed-convolution"
    MATMUL = "matmul"
    MAX_POOL = "max-pool"
    AVERAGE_POOL = "average-pool"
    OTHER = "other"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Operator:
    """One operator. `inputs` and `outputs` index the subgraph's tensors, and −1 is an omitted one.

    `name` is never empty and is unique within the subgraph. `options` holds plain data under the
    format's own names. `subgraphs` indexes the subgraphs that the operator calls.
    """

    index: int
    name: str
    type: str
    kind: Kind
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    window: Window | None = None
    version: int | None = None
    is_custom: bool = False
    is_stateful: bool = False
    """Whether it uses a variable or random numbers, so that its outputs can vary between runs."""
    subgraphs: tuple[int, ...] = ()
    multiply_accumulates: int | None = 0
    """Its work in one run, or None where that depends on an open dimension."""
    setting_slots: tuple[int, ...] = ()
    """Positions in `inputs` that hold scales, limits or sizes rather than data or weights."""

    def option_string(self) -> str:
        """Return the options on one line. Convolution and pooling read the same in every format."""
        window = self.window
        if window is None:
            return options_text(self.options)
        stride = _sizes_text("Stride", window.stride)
        if self.kind in (Kind.MAX_POOL, Kind.AVERAGE_POOL):
            return f"{_sizes_text('Filter', window.filter)}, {stride}, {_padding_text(window)}"
        text = f"{stride}, {_sizes_text('Dilation', window.dilation)}, {_padding_text(window)}"
        if self.kind is Kind.DEPTHWISE:
            return f"{text}, DepthMultiplier = {window.depth_multiplier}"
        return text


def options_text(options: Mapping[str, Any]) -> str:
    """Write `name = value, ...` on one line, with floats at float32's precision."""
    return ", ".join(f"{name} = {_text(value)}" for name, value in options.items())


def _text(value: Any) -> str:
    if isinstance(value, (list, tuple)):
        return f"[{', '.join(map(_text, value))}]"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name}: {_text(item)}" for name, item in value.items()) + "}"
    return f"{value:.7g}" if isinstance(value, float) else str(value)
