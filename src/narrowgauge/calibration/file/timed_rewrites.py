"""Makes the exact rewrites that pay only on some runtimes and inputs, if they measure faster."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from narrowgauge.calibration.stopwatch import CANDIDATE, FLOAT
from narrowgauge.calibration.workbench.building import SECONDS_EACH, Workbench
from narrowgauge.data.samples import Sample
from narrowgauge.errors import DataError, ModelError
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.open_axes import SAME_DB
from narrowgauge.measure.output_error import powers, sqnr
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.measure.timing import Ratio
from narrowgauge.passes.blocks import blocks_of
from narrowgauge.passes.rewrites import SKIP_PADDING, TRIM_PADDING, ignores_padding, rewritten
from narrowgauge.platforms.table import Platform
from narrowgauge.progress import Progress
from narrowgauge.quantize.source import FUSE_ATTENTION, Source

_TITLES = {
    FUSE_ATTENTION: "Timing the model with its attention fused",
    TRIM_PADDING: "Timing the model with its padding trimmed",
    SKIP_PADDING: "Timing the model with its padding skipped",
}
_LEAST_PADDING = 0.1
"""With a smaller share of padding, packing and unpacking cost what they save."""


def padding_share(inputs: Mapping[str, Array]) -> float:
    """Return the share of a text, or of a batch of them, that is padding."""
    mask = attention_mask(inputs)
    return 0.0 if mask is None else 1 - float(np.mean(mask))


def with_timed_rewrites(
    workbench: Workbench, platform: Platform, progress: Progress, most_seconds: float
) -> Workbench:
    """Return the workbench with attention fused and padding skipped, where either saves time."""
    speedup = 1.0
    for name, title in _TITLES.items():
        if (source := _rewritten(workbench, platform, name)) is workbench.source:
            continue
        with suppress(ModelError, DataError), progress.step(title):  # an old runtime may refuse it
            ratio = _speedup(workbench, source, most_seconds / len(_TITLES))
            # Fusing saves the same time in a quantized model, where it is a far larger share.
            if ratio and ratio.high > speedup and (name == FUSE_ATTENTION or ratio.favoured):
                workbench = replace(workbench, source=source, cache=workbench.cache.within(name))
                speedup = ratio.value
    return workbench


def _rewritten(workbench: Workbench, platform: Platform, name: str) -> Source:
    """Return the source with this rewrite, or else as it is if there is nothing to gain."""
    source = workbench.source
    if name != FUSE_ATTENTION:
        mask = attention_mask(workbench.timed_inputs)
        if mask is None or ignores_padding(source.rewrites):
            return source
        # Trimming leaves the padding of a batch's shorter texts, and any padding on the left.
        suits = name == SKIP_PADDING or (len(mask) == 1 and not mask[0, -1])
        is_padded = padding_share(workbench.timed_inputs) >= _LEAST_PADDING
        return rewritten(source, [name]) if suits and is_padded else source
    may_fuse = source.format == "onnx" and platform.schemes["latency"][0].runtime_operators
    if may_fuse and any(block.attention for block in blocks_of(source.view(), source.network)):
        return source.edited(lambda editor: None, name)  # the writer fuses what stays in float
    return source


def _speedup(workbench: Workbench, source: Source, most_seconds: float) -> Ratio | None:
    """Time a rewritten model beside the float one, unless the rewrite changes a real output."""
    inputs, stopwatch = workbench.timed_inputs, workbench.stopwatch
    with workbench.probe((), source, as_deployed=True) as (session, _):
        expected, actual = workbench.deployed.run(inputs), session.run(inputs)
        mask = attention_mask(inputs)
        rows = range(1 if mask is None else len(mask))
        if not all(_agree(inputs, row, actual, expected) for row in rows):
            return None
        timer = workbench.timer({CANDIDATE: session})
        timings = stopwatch.remembered(
            workbench.timing_cache(source.rewrites),
            lambda: stopwatch.time(timer, [FLOAT, CANDIDATE], SECONDS_EACH, most_seconds),
        )
    return timings.ratio(CANDIDATE, FLOAT)


def _agree(inputs: Mapping[str, Array], row: int, *outputs: Mapping[str, Array]) -> bool:
    """Say whether both models give the same outputs for the real tokens of one text.

    They differ if the padding reaches an output, as it does through an unmasked mean.
    """
    given, actual, expected = (
        {name: value[row : row + 1] if value.ndim else value for name, value in batch.items()}
        for batch in (inputs, *outputs)
    )
    return sqnr(*powers(Sample("timed", given), actual, expected)) >= SAME_DB
