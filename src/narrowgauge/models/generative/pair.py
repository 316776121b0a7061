"""Two versions of a generative model, compared as a whole.

Their layers have other names in each tool's files, so they are not compared.
"""

import random
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from narrowgauge.data.passages import originals
from narrowgauge.errors import OptionError
from narrowgauge.execution.generators import WorkerGenerator
from narrowgauge.execution.run_folder import NO_CACHE
from narrowgauge.generation.checkpoint import Checkpoint
from narrowgauge.generation.checks import generation_of, run_checks
from narrowgauge.generation.passage_runner import Models, PassageRunner, time_generators
from narrowgauge.measure import divergence
from narrowgauge.measure.checks import Check
from narrowgauge.measure.scores import Scores
from narrowgauge.measure.timing import Timing, TimingMethod, Timings
from narrowgauge.models.contract import FLOAT, OTHER, Details
from narrowgauge.options.commands import CompareOptions
from narrowgauge.progress import Progress
from narrowgauge.report.comparison import ComparedModel, Unmatched

_SECONDS_TO_TIME = 2.0


class FolderPair:
    """The Pair of two generative models. The stack unloads them."""

    def __init__(
        self,
        float_model: Checkpoint,
        other_model: Checkpoint,
        options: CompareOptions,
        progress: Progress,
        stack: ExitStack,
    ) -> None:
        if float_model.conventions != other_model.conventions:
            raise OptionError(
                f"{float_model.name} and {other_model.name} have other configs or tokenizers, so "
                "they are not two versions of one model. Give the second folder those files of "
                "the first."
            )
        self._float, self._other, self._options = float_model, other_model, options
        self._runner = PassageRunner(float_model, progress)
        corpus = float_model.read(options.data)
        float_client, self._other_client = (
            stack.enter_context(closing(model.target.client(isolated=False)))
            for model in (float_model, other_model)
        )
        self._reference = float_model.load(float_client, trusted=True)
        self._routes = [
            other_model.load(self._other_client, route=route, default_precision=True)
            for route in other_model.source.layout.routes
        ]
        """The other model, in each form of its decoder."""
        copies = zip(corpus.passages, originals(corpus.passages), strict=True)
        passages = [replace(passage, document=first.document) for passage, first in copies]
        self._passages = self._runner.with_replies(passages, lambda: [self._reference], NO_CACHE)
        self._shuffled = random.Random(0).sample(self._passages, len(self._passages))
        self._request = float_model.timed_request(self._shuffled, like=corpus.passages)
        self.gate = self._runner.gate_for(self._passages, options.threshold)
        self.has_threshold = options.threshold is not None or float_model.has_own_thresholds

    def scores(self) -> list[Scores]:
        models = [self._routes[0]]
        if self._other.target.has_narrower_default:  # as on a CPU without that type
            models.append(self._other.load(self._other_client))
        title, work = "Scoring both models", divergence.paired
        passes = [
            self._runner.for_each(title, work, self._beside_float(model), NO_CACHE, self._passages)
            for model in models
        ]
        self._divergences = passes[0]
        return [self.gate.scores(self._passages, divergences) for divergences in passes]

    def checks(self) -> list[Check]:
        pairs, batch_size = list(map(self._beside_float, self._routes)), self._options.batch_size
        self._checks = run_checks(self._runner, pairs, NO_CACHE, self._shuffled, batch_size)
        return self._checks.as_checks(self.gate.limits(None))

    def timings(self) -> Timings:
        models = {FLOAT: self._reference, OTHER: self._routes[0]}
        return time_generators(models, self._request, TimingMethod(_SECONDS_TO_TIME))

    def details(self, worst: Scores, timings: Timings, has_lost: bool) -> Details:
        replies, pair = [], self._beside_float(self._routes[0])
        if self._options.shows_samples:
            replies = self._runner.replies(pair, NO_CACHE, self._passages, self._divergences)
        generation = generation_of(
            self._request, timings[FLOAT], timings[OTHER], self._checks, replies
        )
        no_layers = {"layers": (), "worst_layers": (), "unmatched": Unmatched(), "layer_samples": 0}
        return Details(
            _described(self._float, self._reference, timings[FLOAT]),
            _described(self._other, self._routes[0], timings[OTHER]),
            self._checks.holds_for(self._passages, self._float.is_speech, any_batch=False),
            {"generation": generation, "diagnosis": (), "next_command": None, **no_layers},
        )

    def _beside_float(self, model: WorkerGenerator) -> Models:
        return partial(list, (self._reference, model))


def _described(model: Checkpoint, loaded: WorkerGenerator, timing: Timing) -> ComparedModel:
    return ComparedModel(
        model=model.name,
        runtime=model.target.runtime.name,
        runtime_version=model.target.runtime.version,
        device=loaded.settings.device,
        threads=loaded.settings.threads,
        size=model.source.size,
        latency_ms=timing.median_ms,
        conversion_ms=0,
        profiled_ms=0,
    )
