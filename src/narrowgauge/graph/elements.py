"""Element types, under the same names in every format."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

_HIGHEST_RANK = 64  # as in NumPy
_PACKED_BITS = {
    "UINT1": 1,
    "INT2": 2,
    "UINT2": 2,
    "UINT3": 3,
    "INT4": 4,
    "UINT4": 4,
    "NF4": 4,
    "FLOAT4_E2M1FN": 4,
    "UINT6": 6,
    "FLOAT6_E2M3FN": 6,
    "FLOAT6_E3M2FN": 6,
}
_PLAIN = (
    *("bool", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
)
_DTYPES: dict[str, np.dtype[Any]] = {
    **{name.upper(): np.dtype(name) for name in _PLAIN},
    "STRING": np.dtype(object),
}


def dtype_of(type_name: str) -> np.dtype[Any] | None:
    """Return the NumPy type, or None for one that NumPy cannot hold, such as a resource handle."""
    if type_name in _DTYPES or not type_name.startswith(("BFLOAT", "FLOAT", "INT", "UINT")):
        return _DTYPES.get(type_name)
    import ml_dtypes  # slow to import, and most models have none of its types

    narrow = getattr(ml_dtypes, type_name.lower(), None)
    return None if narrow is None else np.dtype(narrow)


def bits_of(type_name: str) -> int | None:
    """Return the stored width of one element, or None where it has no fixed width."""
    if type_name in _PACKED_BITS:
        return _PACKED_BITS[type_name]
    dtype = dtype_of(type_name)
    return None if dtype is None or dtype.hasobject else dtype.itemsize * 8


def checked_shape(sizes: Sequence[int]) -> tuple[int | None, ...]:
    """Turn a file's sizes into a shape. A negative size is an open one."""
    if len(sizes) > _HIGHEST_RANK:
        raise ValueError(f"a tensor has {len(sizes)} dimensions")
    return tuple(size if size >= 0 else None for size in sizes)


def element_count(shape: tuple[int | None, ...] | None) -> int | None:
    """Return the number of elements, or None where the rank or a dimension is open."""
    if shape is None or None in shape:
        return None
    return math.prod(size or 0 for size in shape)


def byte_size(type_name: str, shape: tuple[int | None, ...] | None) -> int | None:
    """Return the bytes as stored, with narrow types packed, or None if the size is open."""
    count, bits = element_count(shape), bits_of(type_name)
    return None if count is None or bits is None else (count * bits + 7) // 8


def decode(raw: NDArray[np.uint8], type_name: str, count: int) -> NDArray[Any]:
    """Decode `count` elements from little-endian bytes. Narrow types are packed low bits first."""
    dtype, bits = dtype_of(type_name), bits_of(type_name)
    if dtype is None or bits is None:
        return raw
    if bits >= 8:
        return raw[: count * dtype.itemsize].view(dtype)
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    codes = (raw[:, None] >> shifts) & np.uint8(2**bits - 1)
    return codes.reshape(-1)[:count].view(dtype)


def decode_strings(text: NDArray[np.uint8], offsets: NDArray[Any]) -> NDArray[Any]:
    """Cut `text` into strings. `offsets` has the start of each, and then the end."""
    if (np.diff(offsets.astype(np.int64), prepend=0) < 0).any():
        raise ValueError("its strings overlap")
    return np.array([text[start:end].tobytes() for start, end in zip(offsets, offsets[1:])], object)
