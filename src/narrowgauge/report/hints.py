"""Defines what became of hints and the result of `run`, with their terminal views."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from narrowgauge.document import Record
from narrowgauge.report.host import Hosted
from narrowgauge.report.quantities import clipped, columns
from narrowgauge.terminal import printable, some

_LONGEST_NAME = 60


class HintOutcome(Record):
    """Whether the runtime honoured one hint for one layer."""

    layer: str
    kind: Literal["target", "convolution_method"]
    requested: str
    actual: str
    """The runtime's own word for the device or the kernel that ran."""
    status: Literal["applied", "fell-back", "unsupported"]


def show_hints(outcomes: Sequence[HintOutcome]) -> str:
    """Format the outcomes as a table, in which layers with the same outcome share a line."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for hint in outcomes:
        groups[hint.requested, hint.actual, hint.status].append(hint.layer)
    rows = [
        (*outcome, some((clipped(name, _LONGEST_NAME) for name in layers), shown=1))
        for outcome, layers in groups.items()
    ]
    return columns([("Hint", "Ran as", "Status", "Layers"), *rows], left=4)


class SavedOutput(Record):
    """One output that `run` saved."""

    name: str
    type: str
    shape: tuple[int, ...] | None
    """It is None where the shape differs between samples. Sample N is then saved as `name/N`."""


class Run(Hosted):
    """The result of `run`."""

    model: str
    runtime: str
    device: str
    output: str
    outputs: tuple[SavedOutput, ...]
    samples: int
    sample_names: tuple[str, ...]
    hints: tuple[HintOutcome, ...]


def show_run(result: Run) -> str:
    """Format the outputs that were saved, and what became of the hints, for a terminal."""
    samples = f"{result.samples} sample{'' if result.samples == 1 else 's'}"
    place = f"{result.device} of {result.on.address}" if result.on else result.device
    heading = f"Ran {samples} on {result.runtime} ({place}) and wrote {result.output}"
    rows = [
        (
            f"  {output.name}",
            output.type,
            list(output.shape or ()) or f"varies: {output.name}/0, ...",
        )
        for output in result.outputs
    ]
    text = f"{printable(heading)}\n{columns(rows, left=3)}"
    return f"{text}\n\n{show_hints(result.hints)}" if result.hints else text
