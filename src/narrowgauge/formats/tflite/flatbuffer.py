"""Reads and writes any flatbuffer that a schema describes."""

import json
import struct
from functools import cache
from importlib.resources import files
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from narrowgauge.errors import ModelError
from narrowgauge.formats.beside import part_of, release_all
from narrowgauge.formats.limits import Tally

ALIGNMENT = 16  # runtimes use weights in place, with vector instructions

_RELEASE_AFTER = 2**21  # bytes of weights passed over
_COUNTED = {"Operator": "operators", "Tensor": "tensors"}
_SCALARS = {
    name: struct.Struct(f"<{code}")
    for name, code in {
        "bool": "?",
        "float32": "f",
        "float64": "d",
        "int8": "b",
        "int16": "h",
        "int32": "i",
        "int64": "q",
        "uint8": "B",
        "uint16": "H",
        "uint32": "I",
        "uint64": "Q",
    }.items()
}


class Field(NamedTuple):
    """One field of a table in the schema."""

    slot: int
    type: str
    is_vector: bool
    enum: str | None
    default: Any


class FlatTable(SimpleNamespace):
    """A table's fields as attributes, under the schema's names.

    An enum is its name, or its number where the schema has none. A union is the member's Table.
    An absent vector is None; int32 vectors are lists, and other scalar vectors are arrays.
    """

    table_name: str
    is_partial: bool = False
    """Whether the file held more than the schema knows, so that writing it would lose something."""


def changed(table: FlatTable, **values: Any) -> FlatTable:
    """Return a shallow copy of a table, with other values in these fields."""
    return FlatTable(**(vars(table) | values))


class _Escaped(str):
    """A string that is not UTF-8. It reads with escapes, and is written back as it was."""

    raw: bytes


class Schema:
    """The tables, enums and unions of one format."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.tables = {
            name: {key: Field(*field) for key, field in fields.items()}
            for name, fields in description["tables"].items()
        }
        self.numbers: dict[str, dict[str, int]] = description["enums"]
        self.names = {
            enum: {number: name for name, number in members.items()}
            for enum, members in self.numbers.items()
        }

    def new(self, table_name: str, /, **values: Any) -> FlatTable:
        """Make a table, with the schema's defaults for the fields that are not given."""
        fields = self.tables[table_name]
        for name in values.keys() - fields.keys():
            raise AttributeError(f"{table_name} has no field {name}")
        defaults = {name: self.named(field, field.default) for name, field in fields.items()}
        return FlatTable(table_name=table_name, **(defaults | values))

    def named(self, field: Field, number: Any) -> Any:
        return self.names[field.enum].get(number, number) if field.enum else number

    def numbered(self, field: Field, name: Any) -> Any:
        return self.numbers[field.enum][name] if field.enum and isinstance(name, str) else name


@cache
def schema_of(format: str) -> Schema:
    """Load the schema of tflite or circle, which scripts/generate_schemas.py writes."""
    return Schema(json.loads(files(__package__).joinpath(f"{format}.schema.json").read_bytes()))


def unpack(data: NDArray[np.uint8], schema: Schema, root: str, tally: Tally) -> FlatTable:
    """Parse a flatbuffer, checking every offset. Byte vectors are views of `data`."""
    reader = _Reader(data, schema, tally)
    return reader.table(root, reader.follow(0))


class _Reader:
    """Reads tables out of one flatbuffer, within a budget of work that grows with its size."""

    def __init__(self, data: NDArray[np.uint8], schema: Schema, tally: Tally) -> None:
        self._data, self._view, self._schema, self._tally = data, data.data, schema, tally
        # Offsets may share a target, so a small file could otherwise unfold without end.
        self._allowance = 4 * data.size
        self._unreleased = 0

    def follow(self, position: int) -> int:
        offset: int = self._scalar("uint32", position)
        return position + offset

    def table(self, name: str, position: int) -> FlatTable:
        """Read the table of this type that starts at a position."""
        self._charge(8)
        layout = position - self._scalar("int32", position)
        slots = max(self._scalar("uint16", layout) - 4, 0) // 2
        self._charge(slots)
        offsets = struct.unpack_from(f"<{slots}H", self._view, layout + 4)
        fields, table = self._schema.tables[name], FlatTable(table_name=name)
        for key, field in fields.items():
            offset = offsets[field.slot] if field.slot < slots else 0
            if not offset:
                value = self._schema.named(field, field.default)
            elif field.type in self._schema.names:
                tag = offsets[field.slot - 1] and self._scalar(
                    "uint8", position + offsets[field.slot - 1]
                )
                member = self._schema.names[field.type].get(tag)
                table.is_partial |= member is None
                value = self._item(member, position + offset) if tag and member else None
            elif field.is_vector:
                value = self._vector(field, self.follow(position + offset))
            else:
                value = self._schema.named(field, self._item(field.type, position + offset))
            setattr(table, key, value)
        known = max((field.slot for field in fields.values()), default=-1) + 1
        table.is_partial |= any(offsets[known:])
        return table

    def _item(self, kind: str, position: int) -> Any:
        """Read a scalar, a string or a table."""
        if kind in _SCALARS:
            return self._scalar(kind, position)
        position = self.follow(position)
        if kind != "string":
            return self.table(kind, position)
        text = part_of(self._data, position + 4, self._scalar("uint32", position))
        self._charge(text.size)
        try:
            return text.tobytes().decode()
        except UnicodeDecodeError:
            escaped = _Escaped(text.tobytes().decode(errors="backslashreplace"))
            escaped.raw = text.tobytes()
            return escaped

    def _vector(self, field: Field, position: int) -> Any:
        """Read a vector field."""
        count = self._scalar("uint32", position)
        width = _SCALARS[field.type].size if field.type in _SCALARS else 4
        raw = part_of(self._data, position + 4, count * width)
        if field.type == "uint8":
            self._unreleased += count
            if self._unreleased > _RELEASE_AFTER:
                self._unreleased = 0
                release_all()
            return raw
        self._charge(count)
        if field.type in _COUNTED:
            self._tally.add(_COUNTED[field.type], count)
        if field.type not in _SCALARS:
            return [self._item(field.type, position + 4 + 4 * index) for index in range(count)]
        values = raw.view(field.type)
        if field.enum:
            return [self._schema.named(field, number) for number in values.tolist()]
        return values.tolist() if field.type == "int32" else values

    def _scalar(self, kind: str, position: int) -> Any:
        if not 0 <= position <= self._data.size - _SCALARS[kind].size:
            raise ValueError("an offset points outside the file")
        return _SCALARS[kind].unpack_from(self._view, position)[0]

    def _charge(self, amount: int) -> None:
        self._allowance -= amount
        if self._allowance < 0:
            raise ValueError("it refers to far more than it holds")


def pack(root: FlatTable, schema: Schema, identifier: bytes) -> bytearray:
    """Serialize a whole file. A table with fields that the schema lacks is refused."""
    import flatbuffers

    builder = flatbuffers.Builder()
    builder.Finish(_pack_table(builder, schema, root), identifier)
    packed: bytearray = builder.Output()
    return packed


def _pack_table(builder: Any, schema: Schema, table: FlatTable) -> Any:
    """Add a table to the builder after its children, and return its offset."""
    if table.is_partial:
        raise ModelError(
            f"The model has {table.table_name} fields that are newer than this release and would "
            "be lost. Upgrade narrowgauge."
        )
    fields = schema.tables[table.table_name]
    values = {name: value for name in fields if (value := getattr(table, name)) is not None}
    offsets = {
        name: _pack_child(builder, schema, fields[name], value)
        for name, value in values.items()
        if fields[name].is_vector or fields[name].type not in _SCALARS
    }
    builder.StartObject(max((field.slot + 1 for field in fields.values()), default=0))
    for name, value in values.items():
        field = fields[name]
        if name in offsets:
            builder.PrependUOffsetTRelativeSlot(field.slot, offsets[name], 0)
        else:
            prepend = getattr(builder, f"Prepend{field.type.capitalize()}Slot")
            prepend(field.slot, schema.numbered(field, value), field.default)
        if field.type in schema.numbers:
            tag = schema.numbers[field.type][value.table_name]
            builder.PrependUint8Slot(field.slot - 1, tag, 0)
    return builder.EndObject()


def _pack_child(builder: Any, schema: Schema, field: Field, value: Any) -> Any:
    """Add a string, a table or a vector to the builder, and return its offset."""
    if not field.is_vector:
        if field.type == "string":
            return builder.CreateString(value.raw if isinstance(value, _Escaped) else value)
        return _pack_table(builder, schema, value)
    if field.type in _SCALARS:
        numbers = [schema.numbered(field, element) for element in value] if field.enum else value
        array = np.asarray(numbers, field.type).ravel()
        if field.type == "uint8":
            builder.Prep(ALIGNMENT, array.nbytes)
        return builder.CreateNumpyVector(array)
    item = field._replace(is_vector=False)
    offsets = [_pack_child(builder, schema, item, element) for element in value]
    builder.StartVector(4, len(offsets), 4)
    for offset in reversed(offsets):
        builder.PrependUOffsetTRelative(offset)
    return builder.EndVector()
