"""The shape of a platform's table, and the schemes for a small file, which all runtimes share."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import Literal

from narrowgauge.graph import Kind

ActivationType = Literal["uint8", "int8"]
Objective = Literal["latency", "size"]


class Precision(StrEnum):
    """How a layer stores its weights and computes."""

    FLOAT = "float"
    FLOAT16 = "float16"
    INT8 = "int8"
    INT16_ACTIVATIONS = "int16-activations"
    """Like INT8, with 8-bit weights, but it reads and writes 16-bit integers."""
    DYNAMIC = "int8-dynamic"
    """Integer arithmetic, with the input's scale found anew on every run."""
    INT8_WEIGHTS = "int8-weights"
    """Integer storage, float arithmetic."""
    INT4_WEIGHTS = "int4-weights"

    @property
    def is_static(self) -> bool:
        return self in (Precision.INT8, Precision.INT16_ACTIVATIONS)

    @property
    def computes_in_integers(self) -> bool:
        return self.is_static or self is Precision.DYNAMIC


@dataclass(frozen=True)
class Scheme:
    """One way to lay out precisions that the search begins from."""

    name: str
    weighted: Mapping[Kind, Precision] = field(hash=False)
    """The precision of each kind of layer with constant weights. Other kinds take `storage`."""
    storage: Precision = Precision.FLOAT
    """The precision of embeddings, and of other weights that no integer kernel reads."""
    least_stored: float = 0.0
    """The share of the model's weights that a layer must have, to be given `storage`."""
    may_be_dynamic: bool = False
    """Whether a layer that cannot have fixed scales, such as an LSTM, finds them on each run."""
    runtime_operators: bool = False
    """Whether a dynamic layer may take an operator outside the format's standard."""
    activation_matmuls: bool = False
    """Whether a MatMul of two activations, as in attention, runs in integers."""
    weightless: frozenset[str] = frozenset()
    """Types of weightless operator that run in integers when they lie between integer layers."""
    float_outputs: frozenset[Kind] = frozenset()
    """Kinds whose integer kernel gives its result in float."""
    rounds_skips: bool = False
    """Whether the shortcut around integer convolutions is rounded before a float addition."""
    signed: bool = False
    """Whether its activations are int8, whatever the platform's usual type."""
    plain_convolutions: bool = False
    """Whether only two-dimensional convolutions of one group have an integer kernel."""
    winograd_below: int = 0
    """With fewer channels on either side, a 3×3 convolution of stride 1 stays in float."""
    smooth: bool = False
    """Whether a MatMul's input may be multiplied to even out its channels, as in SmoothQuant."""
    needs_matmuls: bool = False
    """Whether it is only worth trying where MatMuls are a real part of the work."""
    everywhere: bool = False
    """Whether the weightless operators run in integers even next to no integer layer."""
    float16: bool = False
    """Whether all float arithmetic is in float16, but for the layers that fall back to FLOAT."""
    ladder: tuple[Precision, ...] = (Precision.FLOAT,)
    """What a layer can fall back to when it costs too much accuracy, from the cheapest up."""

    def rungs_above(self, precision: Precision) -> tuple[Precision, ...]:
        """Return what a layer that has this precision can fall back to."""
        if precision is Precision.FLOAT:
            return ()
        is_rung = precision in self.ladder
        return self.ladder[self.ladder.index(precision) + 1 :] if is_rung else self.ladder


@dataclass(frozen=True)
class Platform:
    """What one runtime on one kind of hardware runs fast, and what it refuses."""

    name: str
    runtime: str
    schemes: Mapping[Objective, tuple[Scheme, ...]]
    """The schemes for each objective. The first is what `--no-search` writes."""
    activation_type: ActivationType
    symmetric_activations: bool = False
    saturates: bool = False
    """Whether the model may run where sums saturate, so that its pairs of weights are bounded."""
    promotes_stored_matmuls: bool = False
    """Whether a MatMul that only stores 8-bit weights turns integer if its input is quantized."""
    one_matmul_scale: bool = False
    """Whether an integer MatMul takes one scale for all its weights, not one for each channel."""
    scales_channels: frozenset[str] = frozenset()
    """Types of operator whose result can be equalized for free, in the step that rounds it."""
    integers_only: bool = False
    integer_ports: bool = False
    """Whether the model takes and gives integers, so that its inputs and outputs need scales."""
    is_this_machine: bool = True
    """Whether it is this machine or the one that --on names, so that candidates can be timed."""
    has_own_kernels: bool = False
    """Whether another runtime or architecture will run it, so that a profile here says nothing."""
    rewrites: tuple[str, ...] = ()
    """Optional exact rewrites, by the format's names for them, that make this runtime faster."""
    emulator: str | None = None
    """The emulated device on which finalists are tried, where the CPU stands in for scoring."""
    is_npu: bool = False
    """Whether it should take the whole graph, and computes floats more coarsely than a CPU."""
    input_shapes: Mapping[str, tuple[int, ...]] | None = None
    """The shapes that open inputs are fixed to. It is None unless the platform needs that."""

    @property
    def needs_integers(self) -> bool:
        """Say whether the float model is no answer, so that a model which costs more will do."""
        return self.integers_only or self.integer_ports

    @property
    def is_inexact_without_vnni(self) -> bool:
        """Say whether the runtime adds pairs of 8-bit products in 16 bits on x86 without VNNI.

        ONNX Runtime and OpenVINO do, for int8 activations too. LiteRT widens its operands first.
        """
        return self.runtime != "litert"

    def for_scheme(self, scheme: Scheme) -> "Platform":
        return replace(self, activation_type="int8") if scheme.signed else self

    def with_standard_operators(self) -> "Platform":
        """Return the table with schemes that add no operator that only this runtime has."""
        schemes = {
            objective: tuple(
                replace(scheme, runtime_operators=False)
                for scheme in listed
                # A GPU gains from narrow weights only through its own kernel.
                if not (scheme.float16 and scheme.runtime_operators)
            )
            for objective, listed in self.schemes.items()
        }
        rewrites = tuple(name for name in self.rewrites if name != "matmul-n-bits")
        return replace(self, schemes=schemes, rewrites=rewrites)


FLOAT = Scheme("float", {})
EIGHT_BITS = Scheme(
    "8-bit weights", dict.fromkeys(Kind, Precision.INT8_WEIGHTS), storage=Precision.INT8_WEIGHTS
)
FOUR_BITS = Scheme(
    "4-bit weights",
    {**EIGHT_BITS.weighted, Kind.MATMUL: Precision.INT4_WEIGHTS},
    storage=Precision.INT4_WEIGHTS,
    ladder=(Precision.INT8_WEIGHTS,),
)


def with_storage(scheme: Scheme) -> Scheme:
    """Make a scheme store other weights in 8 bits too, unless they are too few to be worth it."""
    return replace(scheme, storage=Precision.INT8_WEIGHTS, least_stored=0.005)


def for_size(scheme: Scheme) -> Scheme:
    """Turn a scheme for latency into one for size: all its weights and fallbacks keep 8 bits."""
    return replace(
        scheme,
        name="8-bit layers and tables",
        least_stored=0.0,
        needs_matmuls=False,
        ladder=(Precision.INT8_WEIGHTS,),
    )
