"""Which open axes of a model's inputs are one and the same, and which of them is the batch."""

import re
from collections.abc import Mapping, Sequence

from narrowgauge.graph import Port

_PLACEHOLDER = re.compile(r"[\W\d]*|none|dynamic|unk(nown)?", re.IGNORECASE)


def axis_names(port: Port) -> list[str | None]:
    """For each axis that is open, the name that the file gives it, if that means anything."""
    names = dict(enumerate(port.axis_names))
    return [
        None if size is not None or _PLACEHOLDER.fullmatch(names.get(axis) or "") else names[axis]
        for axis, size in enumerate(port.shape or ())
    ]


def named_sizes(ports: Sequence[Port], shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The size that `shapes` give to each named axis."""
    return {
        name: size
        for port in reversed(ports)
        for name, size in zip(axis_names(port), shapes.get(port.name, ()), strict=False)
        if name
    }


def size_of(name: str | None, sizes: Mapping[str, int]) -> int | None:
    """The size of a named axis, or of a sum such as `past_length + 1`, if it is known."""
    if name is None or name in sizes:
        return sizes.get(name or "")
    terms = [term.strip() for term in name.split("+")]
    known = [int(term) if term.isdecimal() else sizes.get(term) for term in terms]
    return None if None in known else sum(filter(None, known))


def batch_axes(ports: Sequence[Port]) -> dict[str, int]:
    """The batch axis of each input that has an open one.

    It is the one called so, or else the first open leading axis, wherever its name recurs.
    IR and TFLite have no names: there a recurrent state is known by its shape, [layers, ?, size].
    """
    names = {port.name: axis_names(port) for port in ports}
    called = [n for each in names.values() for n in each if n and re.fullmatch(r"(?i)batch\w*", n)]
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
    """The batch that `shapes` hold, if they set any open batch axis."""
    axes = batch_axes(ports)
    return next((shapes[name][axis] for name, axis in axes.items() if shapes.get(name)), None)
