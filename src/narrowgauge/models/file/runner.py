"""Runs a model file over labelled samples, one pass or one stream for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from narrowgauge.data.dataset import Dataset
from narrowgauge.measure.inference import Runnable, infer
from narrowgauge.measure.metric import Metric
from narrowgauge.models.contract import Scored
from narrowgauge.options.context import Context
from narrowgauge.report.gallery import GalleryCollector

if TYPE_CHECKING:
    from narrowgauge.accuracy_checker.job import CheckerJob


@dataclass(frozen=True)
class FileRunner:
    """The Runner of a model file."""

    name: str
    session: Runnable
    samples: Dataset
    metrics: Sequence[Metric]
    config: "CheckerJob | None"
    context: Context

    def score(self, batch_size: int | None) -> Scored:
        samples, report = self.samples, self.context.report
        top1 = next((metric for metric in self.metrics if metric.name == "top1"), None)
        records: dict[Metric, list[Any]] = {metric: [] for metric in self.metrics}
        batch_size, gallery = batch_size or (self.config and self.config.batch) or 1, None
        with self.context.progress.step("Evaluating", len(samples)) as advance:
            for sample, outputs in infer(
                self.session, samples.read(range(len(samples))), batch_size
            ):
                for metric, own in records.items():
                    own.append(metric.observe(sample, outputs, outputs))
                if top1 and report and report.shows_samples:
                    gallery = gallery or GalleryCollector(
                        samples, self.name, [(sample, outputs)], self.metrics
                    )
                    gallery.check(sample, outputs, is_wrong=not top1.score(records[top1][-1:]))
                advance()
        mistakes = gallery.mistakes("Wrong answers") if gallery else None
        if self.config is None:
            return Scored(records, len(samples), samples.skipped, mistakes)
        dataset, check = self.config.dataset, self.config.check_references
        return Scored(records, len(samples), samples.skipped, mistakes, dataset, check)
