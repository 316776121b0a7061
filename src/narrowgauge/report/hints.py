"""What became of hints, the result of `run`, and their terminal views."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from narrowgauge.document import Record
from narrowgauge.report.host import Hosted
from narrowgauge.report.quantities import clipped, columns
from narrowgauge.terminal import printable, some

_LONGEST_NAME = 60


class HintOutcome(Record):
    layer: str
    kind: Literal["target", "convolution_method"]
    requested: str
    actual: str
    """The runtime's own word for the device or the kernel that ran."""
    status: Literal["applied", "fell-back", "unsupported"]


def show_hints(outcomes: Sequence[HintOutcome]) -> str:
    """Layers with the same outcome share a line."""
    groups: dict[tuple[str, str, str], list[str]] = defaultdict(list)
    for hint_outcome in outcomes:
        groups[hint_outcome.requested, hint_outcome.actual, hint_outcome.status].append(
            hint_outcome.layer
        )
    rows = [
        (*outcome, some((clipped(name, _LONGEST_NAME) for name in layers), shown=1))
        for outcome, layers in groups.items()
    ]
    return columns([("Hint", "Ran as", "Status", "Layers"), *rows], left=4)


class SavedOutput(Record):
    name: str
    type: str
    shape: tuple[int, ...] | None
    """None where it differs between samples: sample N is then saved as `name/N`."""


class Run(Hosted):
    model: str
    runtime: str
    device: str
    output: str
    outputs: tuple[SavedOutput, ...]
    samples: int
    sample_names: tuple[str, ...]
    hints: tuple[HintOutcome, ...]


def show_run(result: Run) -> str:
    """For the terminal: the outputs that were saved, and what became of the hints."""
    samples = f"{result.samples} sample{'s' * (result.samples != 1)}"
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
