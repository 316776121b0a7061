"""Leaves the padding of a batch of texts out of the work, where that measures faster."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from narrowgauge.calibration.stopwatch import FLOAT
from narrowgauge.calibration.workbench.building import SECONDS_EACH, Workbench
from narrowgauge.data.samples import Sample
from narrowgauge.errors import ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.open_axes import SAME_DB
from narrowgauge.measure.output_error import powers, sqnr
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.passes.rewrites import SKIP_PADDING, rewritten
from narrowgauge.progress import Progress

_LEAST_PADDING = 0.1
"""With a smaller share of padding, packing and unpacking cost what they save."""


def padding_share(inputs: Mapping[str, Array]) -> float:
    """Return the share of a batch of texts that is padding. A single text counts as having none."""
    mask = attention_mask(inputs)
    return 0.0 if mask is None or len(mask) < 2 else 1 - float(np.mean(mask))


def skipping_padding(workbench: Workbench, progress: Progress, most_seconds: float) -> Workbench:
    """Return the workbench with padding skipped, if that saves time and changes no real output."""
    inputs = workbench.timed_inputs
    if padding_share(inputs) < _LEAST_PADDING:
        return workbench
    source = rewritten(workbench.source, [SKIP_PADDING])
    if source is workbench.source:
        return workbench
    with (
        suppress(ModelError),
        progress.step("Timing the model without its padding"),
        workbench.probe((), source, as_deployed=True) as (session, _),
    ):
        expected, packed = workbench.deployed.run(inputs), session.run(inputs)
        if all(_agree(inputs, row, packed, expected) for row in range(len(attention_mask(inputs)))):  # type: ignore[arg-type]
            timer, stopwatch = workbench.timer({"packed": session}), workbench.stopwatch
            timings = stopwatch.remembered(
                workbench.timing_cache(SKIP_PADDING),
                lambda: stopwatch.time(timer, [FLOAT, "packed"], SECONDS_EACH, most_seconds),
            )
            if timings.ratio("packed", FLOAT).faster:
                return replace(workbench, source=source, cache=workbench.cache.within(SKIP_PADDING))
    return workbench


def _agree(inputs: Mapping[str, Array], row: int, *outputs: Mapping[str, Array]) -> bool:
    """Say whether both models give the same outputs for the real tokens of one text.

    They differ if the padding reaches an output, as it does through an unmasked mean.
    """
    given, actual, expected = (
        {name: value[row : row + 1] if value.ndim else value for name, value in batch.items()}
        for batch in (inputs, *outputs)
    )
    return sqnr(*powers(Sample("timed", given), actual, expected)) >= SAME_DB
