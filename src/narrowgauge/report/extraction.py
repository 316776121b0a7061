"""Defines the result of `extract`, and its terminal view."""

from collections.abc import Iterator
from itertools import groupby
from pathlib import Path

from narrowgauge.document import Document
from narrowgauge.report.inspection import PortInfo
from narrowgauge.report.inspection_text import port_text


class Extraction(Document):
    """The result of `extract`.

    `operators` are indices in the source model. The inputs and outputs are the written file's.
    """

    model: Path
    output: Path
    format: str
    subgraph: int
    operators: tuple[int, ...]
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]


def lines_of(result: Extraction) -> Iterator[str]:
    """Yield terminal lines for the ranges of operators that were kept, and the new ports."""
    runs = groupby(enumerate(result.operators), key=lambda pair: pair[1] - pair[0])
    spans = ([index for _, index in run] for _, run in runs)
    listed = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in spans)
    yield f"Wrote {result.output}: operators {listed or 'none'} of subgraph {result.subgraph}"
    yield from (f"Input   {port_text(port)}" for port in result.inputs)
    yield from (f"Output  {port_text(port)}" for port in result.outputs)
