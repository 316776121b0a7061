"""Opens the user's draft model, and times a cascade by its exits."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import NamedTuple

from narrowgauge import formats
from narrowgauge.calibration.stopwatch import Timer
from narrowgauge.calibration.workbench.sources import open_source
from narrowgauge.data.shapes import describe
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, locate, sha256_of
from narrowgauge.graph.tensor import Port
from narrowgauge.measure.timing import Timing, TimingMethod, Timings
from narrowgauge.quantize.source import Source


class Draft(NamedTuple):
    """The user's own cheap model, which has the float model's ports."""

    source: Source
    sha256: str
    files: tuple[Path, ...]


def open_draft(
    name: PathLike,
    model: Path,
    format: str,
    rewrites: Sequence[str],
    scratch: Path,
    only_these: bool = False,
) -> Draft:
    """Open a draft for this float model, as a Source that writes `format`."""
    path = locate(name, "draft model")
    draft, whole = formats.load(path), formats.load(model)
    inputs, outputs = ([port.name for port in ports] for ports in (whole.inputs, whole.outputs))
    if not (_are_alike(draft.inputs, whole.inputs) and _are_alike(draft.outputs, whole.outputs)):
        own, wanted = (
            " to ".join(", ".join(map(describe, ports)) for ports in sides)
            for sides in ((draft.inputs, draft.outputs), (whole.inputs, whole.outputs))
        )
        raise OptionError(
            f"The draft {name} maps {own}, and the model maps {wanted}. Give a draft with the "
            "model's inputs and classes, and with an open size wherever the model has one."
        )
    source = open_source(path, None, format, rewrites, only_these)
    files = source.files
    if {port.name for port in (*draft.inputs, *draft.outputs)} != {*inputs, *outputs}:
        if formats.detect(path) != "onnx":
            raise OptionError(
                f"The draft {name} must name its ports as the model does: "
                f"{', '.join((*inputs, *outputs))}. Rename them, or give it as ONNX."
            )
        from narrowgauge.formats.onnx.cascade import write_with_ports

        write_with_ports(path, inputs, outputs, renamed := scratch / "draft.onnx")
        source = open_source(renamed, None, format, rewrites, only_these)
    return Draft(source, sha256_of(*files), files)


def _are_alike(own: Sequence[Port], wanted: Sequence[Port]) -> bool:
    """Say whether a draft's ports have the model's types, and take every shape that those do."""
    by_name = {port.name: port for port in own}
    if by_name.keys() == {port.name for port in wanted}:
        own = [by_name[port.name] for port in wanted]
    return len(own) == len(wanted) and all(
        port.dtype == other.dtype
        and len(port.shape or ()) == len(other.shape or ())
        and all(
            size in (None, usual)
            for size, usual in zip(port.shape or (), other.shape or (), strict=True)
        )
        for port, other in zip(own, wanted, strict=True)
    )


def mixed_timer(timers: Sequence[Timer], shares: Sequence[float]) -> Timer:
    """Return a Timer of the mean over several kinds of input, each of which has its own."""

    def timed(names: Sequence[str], method: TimingMethod) -> Timings:
        seconds, most = method.seconds / len(timers), method.most_seconds / len(timers)
        parts = [
            timer(names, method._replace(seconds=seconds, most_seconds=most)) for timer in timers
        ]
        return Timings({name: _mixed([part[name] for part in parts], shares) for name in names})

    return timed


def _mixed(timings: Sequence[Timing], shares: Sequence[float]) -> Timing:
    rounds = (
        (sum(share * median(turn) for share, turn in zip(shares, turns, strict=True)),)
        for turns in zip(*(timing.rounds for timing in timings), strict=False)
    )
    disturbances = dict.fromkeys(each for timing in timings for each in timing.disturbances)
    return replace(
        timings[0],
        rounds=tuple(rounds),
        disturbances=tuple(disturbances),
    )
