"""Input shapes as users write them."""

import re
from collections.abc import Mapping, Sequence
from typing import TypeAlias

from narrowgauge.data.axes import axis_names, batch_size, named_sizes, size_of
from narrowgauge.errors import OptionError
from narrowgauge.graph import Port

Shapes: TypeAlias = dict[str, tuple[int, ...]]
ShapeSpec: TypeAlias = str | Sequence[int] | Mapping[str, str | Sequence[int]]

_SIZES = r"-?\d+(?:\s*[,x×X* ]\s*-?\d+)*"
_BARE = re.compile(rf"[\[(]?\s*({_SIZES})?\s*,?\s*[\])]?")
_NAMED = re.compile(
    rf"\s*(?P<name>[^\[\],;]+?)\s*(?:[:=]?\s*(?P<listed>\[[^\]]*\]|\([^)]*\))"
    rf"|[:=]\s*(?P<plain>{_SIZES})(?=\s*(?:[,;\s]|$)))\s*[,;]?"
)
_FORMS = "Write it as 1,3,224,224 or 1x64, or by input as ids[1,64],mask[1,64]."


def parse_shapes(spec: ShapeSpec | None, ports: Sequence[Port]) -> Shapes:
    """The shapes that `spec` sets, by input, and those that follow from its axes' names."""
    if spec is None:
        return {}
    shapes = _written(spec, ports)
    sizes = named_sizes(ports, shapes)
    for port in ports:
        if port.shape and None in port.shape:
            pairs = zip(port.shape, axis_names(port), strict=True)
            found = [size_of(name, sizes) if size is None else size for size, name in pairs]
            if None not in found:
                shapes.setdefault(port.name, tuple(size or 0 for size in found))
    # A decoder's cache is empty at first, but something has to be fed.
    empty = [name for name, shape in shapes.items() if 0 in shape]
    if empty and (len(empty) == len(ports) or batch_size(ports, shapes) == 0):
        raise OptionError(f"The shape {spec} leaves the model no input. Make its 0 at least 1.")
    return shapes


def _written(spec: ShapeSpec, ports: Sequence[Port]) -> Shapes:
    """A bare shape goes to every input that it fits."""
    if isinstance(spec, str) and not _BARE.fullmatch(spec.strip()):
        spec = _split(spec)
    if isinstance(spec, Mapping):
        return {name: _checked(_port(name, ports), _sizes(each)) for name, each in spec.items()}
    shape = _sizes(spec)
    shapes = {port.name: shape for port in ports if fits(shape, port)}
    if not shapes:
        raise OptionError(f"The shape {list(shape)} fits no input. {_takes(ports)}")
    return shapes


def fits(shape: Sequence[int], port: Port) -> bool:
    return port.shape is None or (
        len(shape) == len(port.shape)
        and all(wanted in (None, size) for size, wanted in zip(shape, port.shape, strict=True))
    )


def describe(port: Port) -> str:
    if port.shape is None:
        return f"{port.name}[...]"
    return f"{port.name}[{','.join('?' if size is None else str(size) for size in port.shape)}]"


def _split(text: str) -> dict[str, str]:
    named, position = {}, 0
    while position < len(text.rstrip()):
        match = _NAMED.match(text, position)
        if not match:
            raise OptionError(f"Cannot read the shape {text!r}. {_FORMS}")
        named[match["name"]] = match["listed"] or match["plain"]
        position = match.end()
    return named


def _sizes(shape: str | Sequence[int]) -> tuple[int, ...]:
    text = shape.strip() if isinstance(shape, str) else ",".join(map(str, shape))
    if not _BARE.fullmatch(text):
        raise OptionError(f"Cannot read the shape {shape!r}. {_FORMS}")
    sizes = tuple(map(int, re.findall(r"-?\d+", text)))
    if any(size < 0 for size in sizes):
        raise OptionError(f"The shape {list(sizes)} has a negative size. Give the real one.")
    return sizes


def _port(name: str, ports: Sequence[Port]) -> Port:
    for port in ports:
        if port.name == name:
            return port
    raise OptionError(f"The shape names {name!r}, which is not an input. {_takes(ports)}")


def _checked(port: Port, shape: tuple[int, ...]) -> tuple[int, ...]:
    if not fits(shape, port):
        raise OptionError(f"The shape {list(shape)} does not fit {port.name!r}. {_takes([port])}")
    return shape


def _takes(ports: Sequence[Port]) -> str:
    return f"The model takes {', '.join(map(describe, ports))}; only a ? can be chosen."
