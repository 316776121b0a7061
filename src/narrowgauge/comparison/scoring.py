"""Scores two model files on the same samples."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice

from narrowgauge.data.samples import Sample
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.inference import Outputs, Runnable, fixed_batch, infer
from narrowgauge.measure.scores import Scores
from narrowgauge.report.gallery import GalleryCollector


def paired(
    reference: Runnable, other: Runnable, samples: Iterable[Sample], batch_size: int = 1
) -> Iterator[tuple[Sample, Outputs, Outputs]]:
    """Yield each sample with the other model's outputs and the float model's."""
    expected = infer(reference, samples)
    while batch := list(islice(expected, max(batch_size, fixed_batch(reference.inputs) or 1))):
        results = infer(other, [sample for sample, _ in batch], batch_size)
        for (sample, wanted), (_, outputs) in zip(batch, results, strict=True):
            yield sample, outputs, wanted


def scored(
    gate: TensorGate,
    groups: Sequence[int],
    results: Iterable[tuple[Sample, Outputs, Outputs]],
    collector: GalleryCollector | None,
    advance: Callable[[], None],
) -> Scores:
    """Score what `paired` gives. Raise if the float model's own score is near chance."""
    scores = Scores(gate.metrics, groups)
    for sample, outputs, expected in results:
        scores.rows.append(gate.row(sample, outputs, expected))
        if collector:
            collector.compare(sample, outputs, expected)
        advance()
    gate.check_plausible([records for _, records, _ in scores.pairs()])
    return scores
