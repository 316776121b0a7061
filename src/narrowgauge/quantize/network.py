"""A model as the quantizer sees it: what each operator's integer form would need."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

import numpy as np

from narrowgauge.graph import Kind
from narrowgauge.graph.tensor import Array, Shape
from narrowgauge.graph.work import Work
from narrowgauge.platforms.table import Precision

UNBOUNDED = (-math.inf, math.inf)
CONTROL_FLOW = "control flow is left as it is"
QUANTIZED = "is already quantized"

_SMALLEST_SHARED = 4096
"""Smaller weights do not count as shared: equalization and GPTQ are worth a second copy."""


class Role(Enum):
    """What a layer does, as far as quantizing it is concerned."""

    WEIGHTED = auto()
    """A convolution or matrix product with constant weights."""
    ACTIVATION_MATMUL = auto()
    """A matrix product of two activations."""
    EMBEDDING = auto()
    """Looks rows up in constant weights."""
    STORAGE = auto()
    """Any other reader of weights. They can be stored in 8 bits, and some have a dynamic kernel."""
    ARITHMETIC = auto()
    """Weightless; its output has a scale of its own."""
    MOVE = auto()
    """Selects or rearranges values; its inputs and outputs share one scale."""
    OPAQUE = auto()
    """Has no integer form."""


@dataclass(frozen=True)
class Weights:
    """A constant in its format's layout. Algorithms see it as (outputs, positions, inputs)."""

    name: str
    shape: tuple[int, ...]
    output_axis: int
    input_axis: int
    """Holds the input channels of one group."""
    read: Callable[[], Array] = field(repr=False, compare=False)
    groups: int = 1
    buffer: int = 0
    """Tells equal weights apart, in a format that goes on storing them separately."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def outputs(self) -> int:
        return self.shape[self.output_axis]

    @property
    def inputs(self) -> int:
        return self.shape[self.input_axis]

    @cached_property
    def peak(self) -> float:
        """Return the largest magnitude, or NaN if any weight is NaN."""
        values = self.read()
        return float(np.maximum(values.max(initial=0), -values.min(initial=0)))

    @cached_property
    def fingerprint(self) -> tuple[object, ...]:
        """Return a value that is equal for the same matrix, whatever its layout and name."""
        matrix = self.matrix()
        return matrix.shape, matrix[:: -(-len(matrix) // 8)].tobytes()

    @property
    def window(self) -> tuple[int, ...]:
        channels = (self.output_axis, self.input_axis)
        return tuple(size for axis, size in enumerate(self.shape) if axis not in channels)

    def matrix(self) -> Array:
        """Read the weights as (outputs, positions, inputs)."""
        values = np.asarray(self.read(), np.float32).reshape(self.shape)
        moved = np.moveaxis(values, (self.output_axis, self.input_axis), (0, -1))
        return moved.reshape(self.outputs, -1, self.inputs)

    def native(self, matrix: Array) -> Array:
        """Turn (outputs, positions, inputs) back into the format's layout."""
        moved = matrix.reshape(self.outputs, *self.window, self.inputs)
        restored = np.moveaxis(moved, (0, -1), (self.output_axis, self.input_axis))
        return np.ascontiguousarray(restored)

    def spread(self, per_input_channel: Array) -> Array:
        """Shape a value for each input channel to broadcast over the matrix."""
        grouped = per_input_channel.reshape(self.groups, 1, self.inputs)
        return np.repeat(grouped, self.outputs // self.groups, 0) if self.groups > 1 else grouped


@dataclass(frozen=True)
class OpenedSubgraph:
    """The place of a layer inside branches or loops, where it may run any number of times."""

    callers: tuple[str, ...]
    """The branches and loops around it, from the outermost in."""
    witness: str
    """A tensor that is made once each time that the layer runs.

    It is empty if no sample can run it.
    """


@dataclass(frozen=True)
class Layer:
    """One operator, with the bias addition and clamp that fold into it."""

    name: str
    type: str
    role: Role
    inputs: tuple[str, ...]
    """The float tensors that it computes on, without weights, bias, shapes and indices."""
    outputs: tuple[str, ...]
    kind: Kind = Kind.OTHER
    precisions: frozenset[Precision] = frozenset({Precision.INT8})
    """What the format can write for it, besides float."""
    obstacle: str = ""
    """Why it has no integer arithmetic, in words for the user."""
    weights: Weights | None = None
    bias: Array | None = field(default=None, repr=False, compare=False)
    """The bias, or None where the format cannot store one, so that there is none to correct."""
    channel_axis: int = -1
    """The axis of the channels in its input and its output."""
    output_limits: tuple[float, float] = UNBOUNDED
    """A folded clamp vanishes only when the output's range lies within these."""
    fixed_output: tuple[float, int] | None = None
    """A scale and int8 zero point that the format dictates."""
    fixed_int16_output: float | None = None
    """The output scale that the format dictates in 16 bits."""
    folded: tuple[str, ...] = ()
    """The names of the operators folded into it."""
    absorbs_equalization: bool = False
    """Whether its own constants can scale its output's channels, as a normalization's can."""
    more_weights: tuple[Weights, ...] = ()
    """Further weights, such as an LSTM's recurrent ones. They take the same precision."""
    runtime_operator: str = ""
    """The operator, outside the format's standard, that its dynamic form takes."""
    subgraph: OpenedSubgraph | None = None
    stride: tuple[int, ...] = ()
    """A convolution's stride, where its format's kernels depend on it."""

    @property
    def all_weights(self) -> tuple[Weights, ...]:
        return (self.weights, *self.more_weights) if self.weights else ()

    @property
    def is_heavy(self) -> bool:
        """Say whether its precision is chosen for its own sake.

        Other layers follow their neighbours.
        """
        return self.weights is not None or self.role is Role.ACTIVATION_MATMUL


@dataclass(frozen=True)
class OtherWork:
    """The work of the layers that are not WEIGHTED, as `inspect` counts it."""

    layers: frozenset[str] = frozenset()
    sized_by: tuple[str, ...] = ()
    """The float tensors of open size that it depends on."""
    count: Callable[[Mapping[str, Shape]], Mapping[str, Work]] = lambda shapes: {}
    _counted: dict[object, Mapping[str, Work]] = field(default_factory=dict, compare=False)

    def at(self, shapes: Mapping[str, Shape]) -> Mapping[str, Work]:
        """Count each layer's work, given the shapes of the tensors in `sized_by`."""
        if (key := tuple(shapes.items())) not in self._counted:
            counted = self.count(shapes) if self.layers else {}
            self._counted[key] = {name: counted[name] for name in self.layers if name in counted}
        return self._counted[key]


@dataclass(frozen=True)
class Network:
    """A model's layers in running order: the operators that do work or touch a float tensor."""

    layers: tuple[Layer, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Callable[[], Array]] = field(default_factory=dict)
    """A reader for each of the layers' inputs that is constant."""
    other_work: OtherWork = field(default_factory=OtherWork)
    has_state: bool = False
    """Whether the model remembers something from one run to the next."""
    padded: Mapping[str, str] = field(default_factory=dict)
    """Tensors whose padding no max pool will pick, each with the tensor that was padded."""
    rounded: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    """The ranges of the tensors that the model already rounds to 8 bits."""
    witness: str = ""
    """The name under which a subgraph that cannot be probed gives one value for each run."""

    @cached_property
    def weight_count(self) -> int:
        return sum(weights.size for layer in self.layers for weights in layer.all_weights)

    @cached_property
    def weight_sharers(self) -> dict[str, tuple[str, ...]]:
        """Return for each layer that shares its weights all the layers that have them."""
        groups: dict[object, list[str]] = defaultdict(list)
        for layer in self.layers:
            if layer.weights and layer.weights.size >= _SMALLEST_SHARED:
                groups[layer.weights.fingerprint].append(layer.name)
        shared = (tuple(names) for names in groups.values() if len(names) > 1)
        return {name: names for names in shared for name in names}

    @cached_property
    def by_name(self) -> dict[str, Layer]:
        return {layer.name: layer for layer in self.layers}

    @cached_property
    def owners(self) -> dict[str, str]:
        """Return the name of the layer that each operator belongs to."""
        return {name: layer.name for layer in self.layers for name in (layer.name, *layer.folded)}

    @cached_property
    def producers(self) -> dict[str, Layer]:
        return {tensor: layer for layer in self.layers for tensor in layer.outputs}

    @cached_property
    def _consumers(self) -> dict[str, list[Layer]]:
        by_tensor: dict[str, list[Layer]] = defaultdict(list)
        for layer in self.layers:
            for tensor in dict.fromkeys(layer.inputs):
                by_tensor[tensor].append(layer)
        return by_tensor

    def consumers(self, tensor: str) -> Sequence[Layer]:
        return self._consumers.get(tensor, ())

    def sole_consumer(self, tensor: str) -> Layer | None:
        """Return the tensor's only reader, unless it has several or is an output."""
        users = self.consumers(tensor)
        return users[0] if len(users) == 1 and tensor not in self.outputs else None

    def activations(self, layer: Layer) -> Iterator[str]:
        """Yield the layer's inputs that are not constant."""
        return (tensor for tensor in layer.inputs if tensor not in self.constants)
