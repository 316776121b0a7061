"""Names OpenVINO's element types, and reads the values of its constants."""

import math

import numpy as np

from narrowgauge.graph.elements import decode, decode_strings
from narrowgauge.graph.tensor import Array

# The neutral name, the name in `element_type`, and the name in a port's `precision`.
_TYPES = (
    ("BOOL", "boolean", "BOOL"),
    ("STRING", "string", "STRING"),
    ("BFLOAT16", "bf16", "BF16"),
    ("UINT1", "u1", "BIN"),
    ("NF4", "nf4", "NF4"),
    ("FLOAT4_E2M1FN", "f4e2m1", "F4E2M1"),
    ("FLOAT8_E4M3FN", "f8e4m3", "F8E4M3"),
    ("FLOAT8_E5M2", "f8e5m2", "F8E5M2"),
    ("FLOAT8_E8M0FNU", "f8e8m0", "F8E8M0"),
    ("UNKNOWN", "dynamic", "UNSPECIFIED"),
    *((f"FLOAT{bits}", f"f{bits}", f"FP{bits}") for bits in (16, 32, 64)),
    *((f"INT{bits}", f"i{bits}", f"I{bits}") for bits in (4, 8, 16, 32, 64)),
    *((f"UINT{bits}", f"u{bits}", f"U{bits}") for bits in (2, 3, 4, 6, 8, 16, 32, 64)),
)
_NEUTRAL = {spelling: names[0] for names in _TYPES for spelling in names[1:]}
ELEMENT_TYPES = {neutral: element for neutral, element, _ in _TYPES}
PRECISIONS = {neutral: precision for neutral, _, precision in _TYPES}


def type_name_of(spelling: str | None) -> str:
    """Return the neutral name for an `element_type` or a port's `precision`."""
    return _NEUTRAL.get(spelling or "", "UNKNOWN")


def values_of(data: Array, type_name: str, shape: tuple[int, ...]) -> Array:
    """Read a constant's values. A type that NumPy cannot hold, such as NF4, comes as bytes."""
    count = math.prod(shape)
    if type_name == "STRING":
        start = 4 * (count + 2)  # a count and the offsets come before the text
        return decode_strings(data[start:], data[4:start].view("<u4")).reshape(shape)
    if type_name == "UINT1":
        return np.unpackbits(data)[:count].reshape(shape)
    if type_name in ("NF4", "UINT3", "UINT6", "UNKNOWN"):
        return data
    return decode(data, type_name, count).reshape(shape)
