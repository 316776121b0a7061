"""Takes the large weights out of an ONNX file's bytes, without reading them.

Protobuf would copy every weight twice before the first node could be seen.
"""

from collections.abc import Iterator
from typing import BinaryIO

import onnx

from narrowgauge.formats.limits import Tally

LEFT_IN_FILE = "narrowgauge.left_in_file"
"""The key of a metadata entry whose value is the offset and size of a tensor's raw data."""

_LARGE = 2**14  # bytes
_LENGTH_DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
# For each message, the fields that lead to tensors, by number.
_PATHS = {
    "model": {7: "graph"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph"},
    "tensor": {},
}
_COUNTED = {("graph", 1): "operators", ("graph", 5): "tensors"}


def without_weights(
    file: BinaryIO, start: int, end: int, tally: Tally, message: str = "model", depth: int = -1
) -> bytes:
    """Return a message's bytes, with a LEFT_IN_FILE entry in place of each large `raw_data`."""
    pieces, copied = [], start
    depth += message == "graph"
    tally.descend(depth)
    for number, field_start, body, field_end in _fields(file, start, end):
        if (message, number) in _COUNTED:
            tally.add(_COUNTED[message, number])
        if field_end - body < _LARGE:
            continue
        if message == "tensor" and number == onnx.TensorProto.RAW_DATA_FIELD_NUMBER:
            entry = onnx.StringStringEntryProto(
                key=LEFT_IN_FILE, value=f"{body} {field_end - body}"
            )
            smaller = onnx.TensorProto(metadata_props=[entry]).SerializeToString()
        elif number in _PATHS[message]:
            inner = without_weights(file, body, field_end, tally, _PATHS[message][number], depth)
            smaller = _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(inner)) + inner
        else:
            continue
        pieces += [_read(file, copied, field_start), smaller]
        copied = field_end
    return b"".join([*pieces, _read(file, copied, end)])


def metadata_in(file: BinaryIO, size: int) -> dict[str, str]:
    """Read a model's `metadata_props`, and pass over its other fields."""
    entries = []
    for number, _, payload, end in _fields(file, 0, size):
        if number == onnx.ModelProto.METADATA_PROPS_FIELD_NUMBER:
            file.seek(payload)
            entries.append(onnx.StringStringEntryProto.FromString(file.read(end - payload)))
    return {entry.key: entry.value for entry in entries}


def _fields(file: BinaryIO, offset: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """Yield each field's number, and the offsets of its start, its payload and its end."""
    while offset < end:
        start = file.seek(offset)
        number, wire_type = divmod(_read_varint(file), 8)
        if wire_type in _FIXED_SIZES:
            size = _FIXED_SIZES[wire_type]
        elif wire_type in (0, _LENGTH_DELIMITED) and number:
            value = _read_varint(file)
            size = value if wire_type == _LENGTH_DELIMITED else 0
        else:
            raise ValueError("it is not a well-formed protobuf")
        offset = file.tell() + size
        if offset > end:
            raise ValueError("it ends in the middle of a field")
        yield number, start, offset - size, offset


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO) -> int:
    """Read one of protobuf's variable-length integers."""
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("it ends in the middle of a number")


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)
