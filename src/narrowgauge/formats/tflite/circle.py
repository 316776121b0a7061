"""Converts circle models to TFLite, for runtimes that read only that."""

from pathlib import Path

from narrowgauge.errors import ModelError
from narrowgauge.formats.tflite.document import IDENTIFIERS, TfliteDocument, load_document
from narrowgauge.formats.tflite.flatbuffer import FlatTable, pack, schema_of
from narrowgauge.formats.tflite.values import is_compressed

_NAMES_IN_CIRCLE = {"adj_x": "adjoint_lhs", "adj_y": "adjoint_rhs"}


def to_tflite(path: Path) -> bytes:
    """Return the bytes of a TFLite file that holds this circle model."""
    document = as_tflite(load_document(path))
    return bytes(pack(document.model, document.schema, IDENTIFIERS["tflite"]))


def as_tflite(document: TfliteDocument) -> TfliteDocument:
    """Convert a model, keeping its indices. Refuse one that uses what only circle has."""
    path, source, target = document.files[0], document.schema, schema_of("tflite")

    def refusal(what: object) -> ModelError:
        return ModelError(f"{path} uses {what}, which only circle has. Run it with ONE's runtime.")

    def convert(table: FlatTable) -> FlatTable:
        """Copy a table, and all within it, into TFLite's schema."""
        if table.table_name not in target.tables or is_compressed(table):
            raise refusal(getattr(table, "compression_type", table.table_name))
        values: dict[str, object] = {}
        fields = target.tables[table.table_name]
        known = {_NAMES_IN_CIRCLE.get(name, name) for name in fields}
        for name, field in source.tables[table.table_name].items():
            if name not in known and getattr(table, name) != source.named(field, field.default):
                raise refusal(f"{table.table_name}.{name}")
        for name, field in fields.items():
            value = getattr(table, _NAMES_IN_CIRCLE.get(name, name), None)
            if field.enum and isinstance(value, str) and value not in target.numbers[field.enum]:
                raise refusal(value)
            if isinstance(value, list) and field.type in target.tables:
                values[name] = list(map(convert, value))
            elif value is not None:
                values[name] = convert(value) if isinstance(value, FlatTable) else value
        converted = target.new(table.table_name, **values)
        converted.is_partial = table.is_partial
        return converted

    for operator in (
        inner for subgraph in document.model.subgraphs for inner in subgraph.operators
    ):
        if (type := document.type_of(operator)) not in target.numbers["BuiltinOperator"]:
            raise refusal(type)
    model = convert(document.model)
    model.version = 3
    return TfliteDocument("tflite", model, document.files)
