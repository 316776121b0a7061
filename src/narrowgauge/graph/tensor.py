"""Tensors, and the inputs and outputs of a model."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Optional

import numpy as np
from numpy.typing import NDArray

from narrowgauge.errors import ModelError
from narrowgauge.graph.elements import byte_size, dtype_of, element_count

Array = NDArray[Any]
Shape = tuple[Optional[int], ...]

_NONE = type(None)


@dataclass(frozen=True)
class Quantization:
    """real = scale × (stored − zero point), with one pair for each channel along `axis`."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None = None


@dataclass(frozen=True)
class Port:
    """An input or output. None is an open dimension, or for the whole shape an unknown rank."""

    name: str
    dtype: np.dtype[Any]
    shape: Shape | None
    quantization: Quantization | None = None
    axis_names: tuple[str | None, ...] = field(default=(), repr=False, compare=False)
    """The axes' names, where the format has them.

    Axes of one name have one size, in every input.
    """


class _LazyArray:
    """A field that holds an array, or a function that loads one each time it is read."""

    def __get__(self, tensor: "Tensor | None", owner: type) -> Array | None:
        source = None if tensor is None else vars(tensor)["buffer"]
        if tensor is None or source is None:
            return None
        try:
            array: Array = (source() if callable(source) else source).view()
        except (ValueError, IndexError, TypeError, OSError, MemoryError) as cause:
            raise ModelError(
                f"The values of tensor {tensor.tensor_name!r} cannot be read ({cause}). "
                "Export or download the model again."
            ) from cause
        array.flags.writeable = False
        return array

    def __set__(self, tensor: "Tensor", source: Array | Callable[[], Array] | None) -> None:
        is_default = isinstance(source, _LazyArray)
        if not (source is None or is_default or callable(source)):
            _require("buffer", source, (np.ndarray,))
        vars(tensor)["buffer"] = None if is_default else source


def _require(name: str, value: object, types: tuple[type, ...]) -> None:
    if not isinstance(value, types) or (isinstance(value, bool) and bool not in types):
        wanted = " or ".join("None" if kind is _NONE else kind.__name__ for kind in types)
        raise TypeError(f"A Tensor's {name} must be {wanted}, not {type(value).__name__}.")


_FIELD_TYPES: dict[str, tuple[type, ...]] = {
    "index": (int,),
    "tensor_name": (str,),
    "type_name": (str,),
    "shape": (tuple, list, _NONE),
    "memory_size": (int, _NONE),
    "buffer_index": (int, _NONE),
    "quantization": (Quantization, _NONE),
    "is_variable": (bool,),
    "is_sparse": (bool,),
    "is_fake_quantized": (bool,),
    "assumed_shape": (tuple, _NONE),
    "other_names": (tuple,),
}


@dataclass(frozen=True)
class Tensor:
    """A value in a subgraph. None stands for whatever the file leaves open.

    `type_name` is the same in every format: FLOAT32, INT8, STRING. `memory_size` is in bytes, as
    stored. `buffer` holds a constant's values, read-only and read anew each time it is asked for.
    `is_fake_quantized` marks a float tensor that stands for integers, which a runtime may use.
    `assumed_shape` is what an open `shape` comes to at a batch of 1.
    """

    index: int
    tensor_name: str
    type_name: str
    shape: Shape | None
    memory_size: int | None
    buffer_index: int | None = None
    quantization: Quantization | None = None
    buffer: _LazyArray = field(default=_LazyArray(), repr=False, compare=False)
    is_variable: bool = False
    is_sparse: bool = False
    is_fake_quantized: bool = False
    assumed_shape: Shape | None = None
    other_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, types in _FIELD_TYPES.items():
            _require(name, getattr(self, name), types)
        if self.shape is not None:
            for size in self.shape:
                _require("dimension", size, (int, _NONE))
            object.__setattr__(self, "shape", tuple(self.shape))

    @property
    def is_constant(self) -> bool:
        return vars(self)["buffer"] is not None

    @property
    def dtype(self) -> np.dtype[Any] | None:
        return dtype_of(self.type_name)

    @property
    def element_count(self) -> int | None:
        return element_count(self.shape)

    @property
    def working_shape(self) -> Shape | None:
        """Return the shape at which costs are counted."""
        return self.shape if self.assumed_shape is None else self.assumed_shape

    @property
    def working_size(self) -> int | None:
        if self.memory_size is not None:
            return self.memory_size
        return byte_size(self.type_name, self.assumed_shape)

    def changed(self, **fields: Any) -> "Tensor":
        """Return a copy with other fields. Unlike `dataclasses.replace`, this loads nothing."""
        return replace(self, buffer=vars(self)["buffer"], **fields)

    def as_port(self, name: str | None = None) -> Port:
        dtype = np.dtype(object) if self.dtype is None else self.dtype
        return Port(name or self.tensor_name, dtype, self.shape, self.quantization)


def shape_text(shape: Shape | None) -> str:
    """Write a shape as `[1, ?, 3]` for messages, or as `[...]` for an unknown rank."""
    if shape is None:
        return "[...]"
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"
