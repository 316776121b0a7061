"""Leaving the padding of a batch of texts out of the work, where that measures faster."""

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
"""With less, packing and unpacking take the time that it saves."""


def padding_share(inputs: Mapping[str, Array]) -> float:
    """Of a batch of texts. One text alone needs no padding, so it counts as having none."""
    mask = attention_mask(inputs)
    return 0.0 if mask is None or len(mask) < 2 else 1 - float(np.mean(mask))


def skipping_padding(runner: Workbench, progress: Progress, most_seconds: float) -> Workbench:
    """With the rewrite, if it changes no output of a real token and saves time."""
    inputs = runner.timed_inputs
    if padding_share(inputs) < _LEAST_PADDING:
        return runner
    source = rewritten(runner.source, [SKIP_PADDING])
    if source is runner.source:
        return runner
    with (
        suppress(ModelError),
        progress.step("Timing the model without its padding"),
        runner.probe((), source, as_deployed=True) as (session, _),
    ):
        expected, found = runner.deployed.run(inputs), session.run(inputs)
        if all(_agree(inputs, row, found, expected) for row in range(len(attention_mask(inputs)))):  # type: ignore[arg-type]
            timer, stopwatch = runner.timer({"packed": session}), runner.stopwatch
            timings = stopwatch.remembered(
                runner.timing_cache(SKIP_PADDING),
                lambda: stopwatch.time(timer, [FLOAT, "packed"], SECONDS_EACH, most_seconds),
            )
            if timings.ratio("packed", FLOAT).faster:
                return replace(runner, source=source, cache=runner.cache.within(SKIP_PADDING))
    return runner


def _agree(inputs: Mapping[str, Array], row: int, *outputs: Mapping[str, Array]) -> bool:
    """Whether the padding of this text reaches nothing that counts, as an unmasked mean would."""
    given, found, expected = (
        {name: value[row : row + 1] if value.ndim else value for name, value in each.items()}
        for each in (inputs, *outputs)
    )
    return sqnr(*powers(Sample("timed", given), found, expected)) >= SAME_DB
