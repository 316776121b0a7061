"""The Plan: every decision about one model, as plain data that a format's writer applies."""

import base64
import hashlib
import json
import math
import zlib
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import numpy as np
from pydantic import (
    Field,
    PlainSerializer,
    PlainValidator,
    PositiveInt,
    TypeAdapter,
    ValidationError,
)

from narrowgauge.document import Document, Record
from narrowgauge.errors import OptionError
from narrowgauge.graph.tensor import Array
from narrowgauge.platforms.table import ActivationType, Precision

_ARRAY_TYPES = {"float32": "<f4", "float16": "<f2", "int8": "i1"}
_MOST_ELEMENTS = 2**31
_Stored = TypeVar("_Stored", bound=Document)


def _pack(array: Array) -> dict[str, Any]:
    data = np.ascontiguousarray(array, _ARRAY_TYPES[array.dtype.name]).tobytes()
    text = base64.b64encode(zlib.compress(data, 1)).decode()
    return {"type": array.dtype.name, "shape": list(array.shape), "zlib_base64": text}


def _unpack(stored: Any) -> Array:
    if isinstance(stored, np.ndarray):
        return stored
    try:
        dtype, shape = np.dtype(_ARRAY_TYPES[stored["type"]]), tuple(map(int, stored["shape"]))
        if not 0 < math.prod(shape) <= _MOST_ELEMENTS:
            raise ValueError(f"an array cannot have the shape {shape}")
        size = math.prod(shape) * dtype.itemsize
        data = zlib.decompressobj().decompress(base64.b64decode(stored["zlib_base64"]), size + 1)
    except (KeyError, TypeError, zlib.error) as cause:
        raise ValueError("an array is damaged") from cause
    return np.frombuffer(data, dtype).reshape(shape)


Packed = Annotated[Any, PlainValidator(_unpack), PlainSerializer(_pack, when_used="json")]


class Scale(Record):
    """A tensor's scale and zero point: real = scale × (stored − zero point)."""

    scale: float = Field(gt=0, allow_inf_nan=False)
    zero_point: int = Field(ge=-128, le=65535)


class Equalization(Record):
    """A factor for each channel of an activation, which its integer readers' weights undo."""

    factors: Packed
    folded: bool
    """Whether the producer's weights apply it. If not, the writer multiplies the activation."""


class LayerPlan(Record):
    """Every decision about one layer."""

    precision: Precision
    float_output: bool = False
    weight_scales: Packed | None = None
    """The scales, as (output channels, groups of input channels).

    Only 4-bit weights have several groups.
    """
    rounding_offsets: Annotated[Packed | None, Field(alias="nudges")] = None
    """What GPTQ adds to the weights after rounding to nearest, as (outputs, positions, inputs)."""
    bias: Packed | None = None
    """The bias in float, with any equalization and correction applied."""
    more_scales: tuple[Packed, ...] = Field(default=(), exclude_if=lambda value: not value)
    """The scales of each further operand with weights. Those are rounded to nearest."""


PlanVersion: TypeAlias = Literal[1, 2, 3]
Structure: TypeAlias = dict[str, Any]
"""The record of each move that edits the graph, under that move's key. Its type is the move's."""


class Stage(Record):
    """An early stage of a cascade, which answers the samples that it is sure of."""

    plan: "Plan"
    """The stage's own model. That of a draft has the draft's hash."""
    output: str
    least_gap: float = Field(allow_inf_nan=False)
    """The stage is sure where the two best values of `output` are at least this far apart."""
    hands_over: str | None = Field(None, exclude_if=lambda value: value is None)
    """For an early exit: the operator whose result the next stage takes, to go on from there."""


def stage_prefix(position: int) -> str:
    """Return what the names of an early stage's operators begin with, in the written model."""
    return f"cascade/stage{position + 1}/"


def gate_constant(position: int) -> str:
    """Return the name of the constant that holds an early stage's `least_gap`."""
    return f"{stage_prefix(position)}gate/least_gap"


class Plan(Document):
    """Every decision about one model file. Layers that are not listed stay in float."""

    format_version: PlanVersion = 1
    """The lowest version whose readers ignore nothing in it: 2 with a `structure`, `more_scales` or
    `skips`, and 3 with any record that a reader of 2 does not know.
    """
    model_sha256: str
    format: str
    """The format of the file that it writes."""
    platform: str
    activation_type: ActivationType
    rewrites: tuple[str, ...]
    layers: dict[str, LayerPlan]
    scales: dict[str, Scale]
    int16_scales: dict[str, Scale] = Field(
        {}, validation_alias="wide_scales", serialization_alias="wide_scales"
    )
    """The scales of the tensors that layers with 16-bit activations read and write."""
    equalizations: dict[str, Equalization] = Field(
        {}, validation_alias="gains", serialization_alias="gains"
    )
    structure: Structure | None = Field(None, exclude_if=lambda value: value is None)
    skips: dict[str, str] = Field({}, exclude_if=lambda value: not value)
    """For each residual addition that stays in float, the input that is rounded all the same."""

    input_shapes: dict[str, tuple[PositiveInt, ...]] = Field({}, exclude_if=lambda value: not value)
    """The shapes that the model's open inputs are fixed to."""
    stages: tuple[Stage, ...] = Field(default=(), exclude_if=lambda value: not value)
    """The models that run first, in a cascade. All the other fields are those of its last stage."""

    def models(self) -> list["Plan"]:
        """List the Plan of each stage by itself, in running order."""
        return [*(stage.plan for stage in self.stages), self.model_copy(update={"stages": ()})]

    @property
    def int16_type(self) -> str:
        """Return the type of 16-bit activations, which are signed where the 8-bit ones are."""
        return self.activation_type.replace("8", "16")

    def scales_in(self, precision: Precision) -> dict[str, Scale]:
        return self.int16_scales if precision is Precision.INT16_ACTIVATIONS else self.scales

    def digest(self) -> str:
        """Return a hash that is equal for Plans that write the same file."""
        return digest_of(self)


def digest_of(record: object) -> str:
    """Hash a Plan or a part of one, without turning its arrays into text."""
    digest = hashlib.sha256()

    def absorb(array: Array | bytes) -> tuple[int, ...]:
        array = np.frombuffer(array, np.uint8) if isinstance(array, bytes) else array
        digest.update(array.ravel(order="K").data)
        return array.shape

    digest.update(json.dumps(TypeAdapter(Any).dump_python(record), default=absorb).encode())
    return digest.hexdigest()


def read_plan(path: Path) -> Plan:
    """Read a model file's stored Plan, of any released version."""
    return read_stored(Plan, path)


def read_stored(kind: type[_Stored], path: Path) -> _Stored:
    """Read the stored plan of a file or of a folder."""
    try:
        return kind.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except (OSError, UnicodeError) as cause:
        raise OptionError(
            f"Cannot read the plan {path}. Name the .plan.json that calibrate wrote."
        ) from cause
    except ValidationError as cause:
        problem = cause.errors()[0]
        if problem["loc"] == ("format_version",):
            raise OptionError(
                f"The plan {path} has format_version {problem['input']!r}, which this release "
                "does not know. Upgrade narrowgauge."
            ) from cause
        raise invalid_plan(path, cause) from cause


def invalid_plan(path: Path, cause: ValidationError, within: tuple[str, ...] = ()) -> OptionError:
    """Return the error that names the first fault in a stored plan."""
    problem = cause.errors()[0]
    place = ".".join(map(str, (*within, *problem["loc"]))) or "the file"
    return OptionError(
        f"{path} is not a valid plan ({place}: {problem['msg']}). "
        "Name the .plan.json that calibrate wrote."
    )
