"""Parses input shapes as users write them, and finds which open axes are the same."""

import re
from collections.abc import Mapping, Sequence
from typing import Union

from narrowgauge.errors import OptionError
from narrowgauge.graph.tensor import Port, Shape, shape_text

_PLACEHOLDER = re.compile(r"[\W\d]*|none|dynamic|unk(nown)?", re.IGNORECASE)

Shapes = dict[str, tuple[int, ...]]
ShapeSpec = Union[str, Sequence[int], Mapping[str, Union[str, Sequence[int]]]]

_SIZES = r"-?\d+(?:\s*[,x×X* ]\s*-?\d+)*"
_BARE = re.compile(rf"[\[(]?\s*({_SIZES})?\s*,?\s*[\])]?")
_NAMED = re.compile(
    rf"\s*(?P<name>[^\[\],;]+?)\s*(?:[:=]?\s*(?P<listed>\[[^\]]*\]|\([^)]*\))"
    rf"|[:=]\s*(?P<plain>{_SIZES})(?=\s*(?:[,;\s]|$)))\s*[,;]?"
)
_FORMS = "Write it as 1,3,224,224 or 1x64, or by input as ids[1,64],mask[1,64]."


def axis_names(port: Port) -> list[str | None]:
    """Return the name that the file gives each open axis, where that means anything."""
    names = dict(enumerate(port.axis_names))
    return [
        None if size is not None or _PLACEHOLDER.fullmatch(names.get(axis) or "") else names[axis]
        for axis, size in enumerate(port.shape or ())
    ]


def named_sizes(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Return the size that `shapes` give to each named axis."""
    return {
        name: size
        for port in reversed(ports)
        for name, size in zip(axis_names(port), shapes.get(port.name, ()))
        if name
    }


def size_of(name: str | None, sizes: Mapping[str, int]) -> int | None:
    """Return the size of a named axis, or of a sum such as `past_length + 1`, if it is known."""
    if name is None or name in sizes:
        return sizes.get(name or "")
    terms = [term.strip() for term in name.split("+")]
    known = [int(term) if term.isdecimal() else sizes.get(term) for term in terms]
    return None if None in known else sum(filter(None, known))


def batch_axes(ports: Sequence[Port]) -> dict[str, int]:
    """Find the batch axis of each input that has an open one.

    It is the one called so, or else the first open leading axis, wherever its name recurs.
    IR and TFLite have no names: there a recurrent state is known by its shape, [layers, ?, size].
    """
    names = {port.name: axis_names(port) for port in ports}
    called = [n for name in names.values() for n in name if n and re.fullmatch(r"(?i)batch\w*", n)]
    leading = [names[port.name][0] for port in ports if port.shape and port.shape[0] is None]
    batch = next(iter([*called, *leading]), None)
    axes = {}
    for port in ports:
        own, is_open = names[port.name], [size is None for size in port.shape or ()]
        if batch and batch in own:
            axes[port.name] = own.index(batch)
        elif is_open[:1] == [True]:
            axes[port.name] = 0
        elif leading and is_open == [False, True, False] and not own[1]:
            axes[port.name] = 1
    return axes


def batch_size(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> int | None:
    """Return the batch size that `shapes` hold, if they set any open batch axis."""
    axes = batch_axes(ports)
    return next((shapes[name][axis] for name, axis in axes.items() if shapes.get(name)), None)


def parse_shapes(spec: ShapeSpec | None, ports: Sequence[Port]) -> Shapes:
    """Return the shapes that `spec` sets by input, and those that follow from its axes' names."""
    if spec is None:
        return {}
    shapes = _written(spec, ports)
    sizes = named_sizes(ports, shapes)
    for port in ports:
        if port.shape and None in port.shape:
            pairs = zip(port.shape, axis_names(port))
            known_sizes = [size_of(name, sizes) if size is None else size for size, name in pairs]
            if None not in known_sizes:
                shapes.setdefault(port.name, tuple(size or 0 for size in known_sizes))
    # A decoder's KV cache is empty at first, but something has to be fed.
    empty = [name for name, shape in shapes.items() if 0 in shape]
    if empty and (len(empty) == len(ports) or batch_size(ports, shapes) == 0):
        raise OptionError(f"The shape {spec} leaves the model no input. Make its 0 at least 1.")
    return shapes


def _written(spec: ShapeSpec, ports: Sequence[Port]) -> Shapes:
    """Parse the shapes that the user wrote. A bare one goes to every input that it fits."""
    if isinstance(spec, str) and not _BARE.fullmatch(spec.strip()):
        spec = _split(spec)
    if isinstance(spec, Mapping):
        return {
            name: _checked(_port(name, ports), _sizes(shape_spec))
            for name, shape_spec in spec.items()
        }
    shape = _sizes(spec)
    shapes = {port.name: shape for port in ports if fits(shape, port)}
    if not shapes:
        raise OptionError(f"The shape {list(shape)} fits no input. {_takes(ports)}")
    return shapes


def fits(shape: Sequence[int], port: Port) -> bool:
    """Say whether an input takes this shape. One of unknown rank takes any."""
    return port.shape is None or matches(shape, port.shape)


def matches(shape: Sequence[int], wanted: Shape) -> bool:
    """Say whether the ranks agree, and every size that `wanted` fixes does too."""
    return len(shape) == len(wanted) and all(
        other in (None, size) for size, other in zip(shape, wanted)
    )


def describe(port: Port) -> str:
    """Format an input as `--shape` spells it, with ? for an open size, as in `ids[1,?]`."""
    return port.name + shape_text(port.shape).replace(" ", "")


def _split(text: str) -> dict[str, str]:
    """Split a text such as `ids[1,8] mask[1,8]` into each input's name and sizes."""
    named, position = {}, 0
    while position < len(text.rstrip()):
        match = _NAMED.match(text, position)
        if not match:
            raise OptionError(f"Cannot read the shape {text!r}. {_FORMS}")
        named[match["name"]] = match["listed"] or match["plain"]
        position = match.end()
    return named


def _sizes(shape: str | Sequence[int]) -> tuple[int, ...]:
    """Parse one shape's sizes, none of which may be negative."""
    text = shape.strip() if isinstance(shape, str) else ",".join(map(str, shape))
    if not _BARE.fullmatch(text):
        raise OptionError(f"Cannot read the shape {shape!r}. {_FORMS}")
    sizes = tuple(map(int, re.findall(r"-?\d+", text)))
    if any(size < 0 for size in sizes):
        raise OptionError(f"The shape {list(sizes)} has a negative size. Give the real one.")
    return sizes


def _port(name: str, ports: Sequence[Port]) -> Port:
    """Find the input that a shape names."""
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
