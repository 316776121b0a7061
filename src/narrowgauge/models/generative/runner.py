"""Runs a generative model over passages, for its perplexity or its transcripts' error rates."""

from dataclasses import dataclass

from narrowgauge.data.corpus import Corpus
from narrowgauge.errors import OptionError
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.execution.run_folder import NO_CACHE
from narrowgauge.generation.passage_runner import PassageRunner, as_float
from narrowgauge.measure import divergence
from narrowgauge.models.contract import Scored


@dataclass(frozen=True)
class FolderRunner:
    """The Runner of a generative model."""

    passages: PassageRunner
    generator: WorkerGenerator
    corpus: Corpus

    def score(self, batch_size: int | None) -> Scored:
        if batch_size:
            raise OptionError("A folder is evaluated one sample at a time. Leave out --batch-size.")
        gate, loaded = self.passages.model.scored_metrics(self.corpus), [self.generator]
        passages = self.passages.with_replies(self.corpus.passages, lambda: loaded, NO_CACHE)
        divergences = as_float(passages)
        if any(metric.name == "perplexity" for metric in gate.metrics):
            divergences = self.passages.for_each(
                "Evaluating", divergence.paired, lambda: loaded, NO_CACHE, passages
            )
        pairs = gate.scores(passages, divergences).pairs()
        records = {metric: own for metric, own, _ in pairs}
        return Scored(records, len(passages), self.corpus.skipped)
