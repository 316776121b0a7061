"""Runs each possible stage of a cascade once, and scores any cascade of them from those runs.

Labels are too noisy to choose among hundreds of gates. So the choice goes by the loss that the
float model's probabilities predict, which any sample shows, scaled to the drop in the labels.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice

import numpy as np

from narrowgauge.calibration.moves.restructurer import Restructurer
from narrowgauge.calibration.stopwatch import Timer
from narrowgauge.calibration.workbench.exits import StageRunner, are_probabilities, class_scores
from narrowgauge.errors import ModelError
from narrowgauge.execution.client import WorkerSession
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.classification import ExpectedAccuracy, TopK, probabilities
from narrowgauge.measure.gate import TensorGate
from narrowgauge.measure.inference import Outputs, infer
from narrowgauge.measure.metric import Estimate, Metric, Preview
from narrowgauge.measure.roles import OutputRole
from narrowgauge.measure.scores import Row, Scores
from narrowgauge.measure.task import Task
from narrowgauge.options.metrics import PREVIEW
from narrowgauge.quantize.plan import Plan
from narrowgauge.search.candidates import budget_used
from narrowgauge.search.cascading import MARGIN, StageRun, gaps_of, scale_to_labels
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment

_CLEARLY = -1.5
"""The labels overrule the prediction where their drop is this many standard errors too high."""


def counts_answers(metric: Metric) -> bool:
    """Say whether a metric is the share of right answers, by labels or as the model expects."""
    return metric.name == "top1" or isinstance(metric, ExpectedAccuracy)


def class_output(preview: Preview, gate: TensorGate) -> str | None:
    """Name the output that a gate can read, if every output is a row of a fixed size."""
    sample, outputs = preview[0]
    are_rows = all(
        value.dtype.kind == "f" and value.shape[:1] == (1,) and value.shape == outputs[name].shape
        for _, own in preview
        for name, value in own.items()
    )
    if sample.stream or sample.second or not are_rows:
        return None
    named = Task(preview).outputs_with(OutputRole.CLASSES)
    if len(outputs) == 1 and isinstance(gate.metrics[0], TopK):
        named = list(outputs)
    return next((name for name in named if outputs[name].size > 1), None)


@dataclass
class Steering:
    """Holds each stage's results on the search samples, and on calibration samples to spare."""

    restructurer: Restructurer
    gate: TensorGate
    _scores: dict[Recipe, Array] = field(default_factory=dict)
    _rows: dict[Recipe, list[Row]] = field(default_factory=dict)

    def obstacle(self) -> str | None:
        """Say why the model's outputs allow no gate, if that is so."""
        if self.restructurer.workbench.source.network.has_state or not self.output:
            return "It needs an output with a score for each of two or more classes, and no state."
        return None

    @cached_property
    def output(self) -> str:
        """Return the name of the output that the gates read, which is empty if there is none."""
        searched = self._searched
        samples = islice(searched.samples.read(searched.positions), PREVIEW)
        return class_output(list(infer(searched.workbench.reference, samples)), self.gate) or ""

    def run(self, recipe: Recipe, plan: Plan) -> None:
        """Run one stage on all the samples."""
        outputs, expected = self._outputs(plan), self._float_outputs
        if any(outputs[0][name].shape != value.shape for name, value in expected[0].items()):
            raise ModelError("It gives outputs of other shapes than the model's.")
        scores, float_scores = (class_scores(own, self.output) for own in (outputs, expected))
        if not all(np.isfinite(value).all() for own in outputs for value in own.values()):
            raise ModelError("It gives NaN or infinity.")
        if are_probabilities(scores) != are_probabilities(float_scores):
            raise ModelError(
                "Of it and the model, one gives probabilities and the other does not. "
                "End both with a Softmax, or neither."
            )
        samples = self._searched.samples.read(self._searched.positions)
        rows = list(map(self.gate.row, samples, outputs, expected))
        self._rows[recipe], self._scores[recipe] = rows, scores

    def agreement(self, recipe: Recipe) -> float:
        """Return the share of the samples on which a stage gives the float model's answer."""
        float_answers = class_scores(self._float_outputs, self.output).argmax(axis=1)
        return float(np.mean(self._scores[recipe].argmax(axis=1) == float_answers))

    @property
    def stages(self) -> list[Recipe]:
        """List the stages that have run, in that order."""
        return list(self._scores)

    def runs(self, costs: Mapping[Recipe, float]) -> list[StageRun]:
        """Return what these stages showed, with losses on the scale of the first guarded metric."""
        first, rows = self.gate.metrics[0], [self._rows[recipe] for recipe in costs]
        temperature, is_labelled = 1.0, first.name == "top1"
        if isinstance(first, TopK):
            temperature = first.temperature([row.float_records[0] for row in rows[0]])
        scores = class_scores(self._float_outputs, self.output)
        beliefs = 100 * np.array([probabilities(own, temperature) for own in scores])
        answers = np.array([self._scores[recipe].argmax(axis=1) for recipe in costs])
        losses = beliefs.max(axis=1) - beliefs[np.arange(len(beliefs)), answers]
        if is_labelled:
            shown = [
                [100 * (r.float_records[0].right - r.records[0].right) for r in own] for own in rows
            ]
            losses *= scale_to_labels(losses, np.array(shown))
        return [
            StageRun(cost, gaps_of(self._scores[recipe]), own)
            for (recipe, cost), own in zip(costs.items(), losses, strict=True)
        ]

    def within(
        self, limits: Sequence[float], stages: Sequence[Recipe], exits: Array, drop: Estimate
    ) -> Assessment | None:
        """Assess a cascade with this predicted drop, or return None if it would miss a limit."""
        if (
            counts_answers(self.gate.metrics[0])
            and drop.value + MARGIN * drop.standard_error > limits[0]
        ):
            return None
        count = len(self._searched.positions)
        rows = [self._rows[stages[exit]][sample] for sample, exit in enumerate(exits[:count])]
        scores = Scores(self.gate.metrics, rows=rows)
        assessment = Assessment(scores.error, scores.estimates(), count)
        if budget_used(assessment, limits, _CLEARLY) > 1 or self.gate.lost_class(scores, limits):
            return None
        if counts_answers(self.gate.metrics[0]):
            estimates = drop, *assessment.estimates[1:]
            assessment = Assessment(scores.error, estimates, len(exits), rules_out_luck=True)
        return assessment if budget_used(assessment, limits, MARGIN) <= 1 else None

    def timer(self, exits: Array, sessions: Mapping[str, WorkerSession]) -> Timer:
        """Return a Timer of a cascade's mean over the search samples."""
        return self._searched.timer(exits[: len(self._searched.positions)], sessions)

    def _outputs(self, plan: Plan | None) -> list[Outputs]:
        runners = self._searched, self._spare
        title = "Running a stage of a cascade" if plan else "Running the float model"
        total = sum(len(runner.positions) for runner in runners)
        with self.restructurer.progress.step(title, total) as advance:
            return [outputs for runner in runners for outputs in runner.outputs(plan, advance)]

    @cached_property
    def _float_outputs(self) -> list[Outputs]:
        return self._outputs(None)

    @cached_property
    def _searched(self) -> StageRunner:
        context = self.restructurer
        return StageRunner(context.workbench, context.workload.checking, context.split.search)

    @cached_property
    def _spare(self) -> StageRunner:
        """Return the runner of the calibration samples that no refit has seen and could flatter."""
        context, samples = self.restructurer, self.restructurer.workload.calibration
        moves = context.moves.values()
        fitted = max((move.samples_wanted(context.workbench, samples) for move in moves), default=0)
        return StageRunner(context.workbench, samples, context.split.calibration[fitted:])
