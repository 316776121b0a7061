"""The public surface as lines of text. Run it to pin what has been added."""

import inspect
import re
import typing
from pathlib import Path

import typer

import narrowgauge
from narrowgauge.cli.app import app
from narrowgauge.document import Record

PINNED = Path(__file__).with_name("surface.txt")
# The user docs show these classes' members, but nobody is to construct one.
RETURNED = {"Graph", "Operator", "Tensor"}
MANUAL = "".join(
    page.read_text(encoding="utf-8")
    for page in Path(__file__).parents[2].glob("docs/*.md")
    if page.name != "architecture.md"
)


def surface():
    return sorted({*_python(), *_flags()})


def _python():
    for name in narrowgauge.__all__:
        value = getattr(narrowgauge, name)
        yield f"python {name}"
        if inspect.isfunction(value):
            yield from _arguments(name, value)
            yield from _keys(name, inspect.signature(value).return_annotation)
        elif not issubclass(value, Exception):
            yield from () if name in RETURNED else _arguments(name, value)
            members = {*vars(value), *getattr(value, "__dataclass_fields__", ())}
            yield from (f"python {name}.{member}" for member in members if _is_shown(name, member))


def _is_shown(name, member):
    if name in RETURNED and not re.search(rf"[`.]{member}\b", MANUAL):
        return False
    return not member.startswith("_")


def _arguments(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.KEYWORD_ONLY:
            yield f"python {name}({each.name}=)"
        else:
            yield f"python {name}({position}: {each.name})"


def _keys(path, annotation):
    if isinstance(annotation, type) and issubclass(annotation, Record):
        schema = annotation.model_json_schema(mode="serialization")
        yield from _schema_keys(path, schema, schema.get("$defs", {}))
    for part in typing.get_args(annotation):
        yield from _keys(path, part)


def _schema_keys(path, schema, definitions):
    if "$ref" in schema:
        rest = dict(definitions)
        yield from _schema_keys(path, rest.pop(schema["$ref"].rpartition("/")[2], {}), rest)
    for key, inner in schema.get("properties", {}).items():
        yield f"json {path}.{key}"
        yield from _schema_keys(f"{path}.{key}", inner, definitions)
    for inner in (
        *schema.get("anyOf", ()),
        schema.get("items"),
        schema.get("additionalProperties"),
    ):
        if isinstance(inner, dict):
            yield from _schema_keys(path, inner, definitions)


def _flags():
    for name, command in typer.main.get_command(app).commands.items():
        yield f"command {name}"
        for parameter in command.params:
            flags = (*parameter.opts, *parameter.secondary_opts)
            yield from (f"command {name} {flag}" for flag in flags if flag.startswith("-"))


if __name__ == "__main__":
    pinned = PINNED.read_text().splitlines() if PINNED.exists() else []
    PINNED.write_text("\n".join(sorted({*pinned, *surface()})) + "\n")
