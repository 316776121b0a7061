"""The hints of a whole graph, and the versioned YAML file that holds them."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import BaseModel, ConfigDict, Field, PositiveInt, StrictInt, ValidationError

from narrowgauge.data.text_files import MOST_YAML_BYTES, YamlLoader, parse_yaml, read_text
from narrowgauge.delivery import Delivery, Output
from narrowgauge.errors import NarrowgaugeError, OptionError
from narrowgauge.files import PathLike, locate
from narrowgauge.tuning.hints import GraphHints, method_name, target_name

FORMAT_VERSION = 1

_TAG = "tag:yaml.org,2002:"
_INDEX = re.compile(r"0|-?[1-9]\d*")


@dataclass(frozen=True)
class Rule:
    """A hint for one layer, or from it onward. None leaves that hint as it is."""

    layer: str | int
    onward: bool
    target: str | None
    convolution_method: str | None


@dataclass
class GraphContext:
    """How a graph is to run.

    `hints` hold from the first layer, until `hint_from` sets them again. A layer is given by its
    name, by a pattern with `*`, or by its index; `inspect` shows both names and indices.
    """

    hints: GraphHints = field(default_factory=GraphHints)
    runtime: str | None = None
    threads: int | None = None
    streams: int | None = None
    _rules: list[Rule] = field(default_factory=list, init=False)

    def hint_from(
        self, layer: str | int, *, target: str | None = None, convolution_method: str | None = None
    ) -> Self:
        """Set hints for this layer and every later one."""
        return self._add(layer, True, target, convolution_method)

    def override(
        self, layer: str | int, *, target: str | None = None, convolution_method: str | None = None
    ) -> Self:
        """Set hints for this layer alone."""
        return self._add(layer, False, target, convolution_method)

    def save(self, path: PathLike) -> None:
        """Write the hints as YAML, whole or not at all, in place of any file at `path`."""
        Delivery(force=True).deliver(Output(Path(path).expanduser()), self._write)

    def _write(self, file: Path) -> None:
        text = yaml.safe_dump(self._document(), sort_keys=False, allow_unicode=True)
        file.write_text(text, encoding="utf-8")

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a hints file."""
        file = locate(path, "hints file", OptionError)
        try:
            document = parse_yaml(read_text(file, MOST_YAML_BYTES), file, _HintsLoader)
        except NarrowgaugeError as cause:
            raise OptionError(str(cause)) from cause
        try:
            return cls._from_document(document)
        except ValidationError as cause:
            problems = "; ".join(map(_problem, cause.errors()))
            raise OptionError(f"Cannot use the hints file {file}: {problems}.") from cause
        except OptionError as cause:
            raise OptionError(f"Cannot use the hints file {file}: {cause}") from cause

    @classmethod
    def _from_document(cls, document: Any) -> Self:
        if not isinstance(document, dict):
            raise OptionError(f"it must be a mapping with the keys {_keys(_HintsFile)}.")
        version = document.get("format_version", FORMAT_VERSION)
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise OptionError(f"its format_version is {version}. Upgrade narrowgauge to read it.")
        file = _HintsFile.model_validate(document)
        hints = GraphHints(file.target or "any", file.convolution_method or "default")
        context = cls(hints, file.runtime, file.threads, file.streams)
        for entry in file.layers or ():
            layers = [named for named in (entry.start, entry.layer) if named is not None]
            if len(layers) != 1:
                raise OptionError("each entry of layers needs either `from` or `layer`.")
            context._add(layers[0], entry.layer is None, entry.target, entry.convolution_method)
        return context

    def _add(self, layer: str | int, onward: bool, target: str | None, method: str | None) -> Self:
        if target is None and method is None:
            raise OptionError(f"The hint for {layer!r} needs a target or a convolution_method.")
        target = None if target is None else target_name(target)
        method = None if method is None else method_name(method)
        self._rules.append(Rule(layer, onward, target, method))
        return self

    def _document(self) -> dict[str, Any]:
        def given(**values: Any) -> dict[str, Any]:
            return {key: value for key, value in values.items() if value not in (None, [])}

        return given(
            format_version=FORMAT_VERSION,
            runtime=self.runtime,
            threads=self.threads,
            streams=self.streams,
            target=self.hints.target,
            convolution_method=self.hints.convolution_method,
            layers=[
                {"from" if rule.onward else "layer": rule.layer}
                | given(target=rule.target, convolution_method=rule.convolution_method)
                for rule in self._rules
            ],
        )


def rules_of(context: GraphContext) -> tuple[Rule, ...]:
    """Return the rules in the order given. This is a function to keep them off the public class."""
    return tuple(context._rules)


class _Hinted(BaseModel):
    model_config = ConfigDict(extra="forbid")

    target: str | None = None
    convolution_method: str | None = None


class _LayerEntry(_Hinted):
    start: StrictInt | str | None = Field(None, alias="from")
    layer: StrictInt | str | None = None


class _HintsFile(_Hinted):
    format_version: PositiveInt = FORMAT_VERSION
    runtime: str | None = None
    threads: PositiveInt | None = None
    streams: PositiveInt | None = None
    layers: list[_LayerEntry] | None = None


def _keys(model: type[BaseModel]) -> str:
    return ", ".join(declared.alias or name for name, declared in model.model_fields.items())


def _problem(error: Any) -> str:
    place = ".".join(map(str, error["loc"]))
    keys = _keys(_LayerEntry if len(error["loc"]) > 1 else _HintsFile)
    if error["type"] == "extra_forbidden":
        return f"{place} is not a key (use {keys})"
    if error["type"] == "model_type":
        return f"{place} must be a mapping with some of the keys {keys}"
    return f"{place}: {error['msg'].lower()}"


class _HintsLoader(YamlLoader):
    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """Read values as text, since YAML would turn layers named 1.10 or `on` into others."""
        # Only the newer stubs of PyYAML annotate this method.
        tag = super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call, unused-ignore]
        is_guess = tag.removeprefix(_TAG) in ("bool", "float", "int", "timestamp")
        return f"{_TAG}str" if is_guess and not _INDEX.fullmatch(value) else tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Refuse a repeated key.

        A forgotten dash joins two entries, and YAML keeps only the second.
        """
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise OptionError(
                    f"{self.file}:{key.start_mark.line + 1}: {key.value} is given twice. "
                    "Keep one, or begin a new entry of layers with a dash."
                )
            seen.add(key.value)
        return node
