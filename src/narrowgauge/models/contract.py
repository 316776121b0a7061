"""What every command needs from a model, whatever its kind.

The engines (`calibration`, `comparison`, `evaluation`, `benchmarking`) know models only by these
protocols. This is the one module of `models` that they may import.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, Self

if TYPE_CHECKING:
    from narrowgauge.benchmarking.subject import Conditions, Subject
    from narrowgauge.calibration.contract import Calibrator, Job
    from narrowgauge.calibration.destination import Written
    from narrowgauge.data.dataset import Skipped
    from narrowgauge.delivery import Delivery
    from narrowgauge.execution.cluster import Cluster
    from narrowgauge.measure.checks import Check
    from narrowgauge.measure.gate import Gate
    from narrowgauge.measure.metric import Metric, Records
    from narrowgauge.measure.scores import Scores
    from narrowgauge.measure.timing import Timings
    from narrowgauge.options.commands import ApplyOptions, CompareOptions
    from narrowgauge.options.context import Context
    from narrowgauge.options.groups import Data, ModelOptions
    from narrowgauge.options.target import Target
    from narrowgauge.report.comparison import ComparedModel
    from narrowgauge.report.evaluation import ReferenceCheck
    from narrowgauge.report.layers import Evidence
    from narrowgauge.report.pages.page import Gallery

FLOAT, OTHER = "float", "other"
"""The names under which the two models of a Pair are timed."""


class Model(Protocol):
    """One file, or a folder of them, with the options that say how it is loaded and fed."""

    @property
    def name(self) -> str:
        """Return the model as the user gave it."""

    @property
    def format(self) -> str: ...

    @property
    def options(self) -> ModelOptions: ...

    @property
    def target(self) -> Target: ...

    def on(self, runtime: str | None, threads: int | None) -> Self:
        """Return the same model for another runtime and thread count."""

    def runner(
        self, data: Data | None, context: Context, cluster: Cluster | None = None
    ) -> AbstractContextManager[Runner]:
        """Load the model and read its samples. A model from a config has samples of its own."""

    def beside(
        self, other: Self, options: CompareOptions, context: Context
    ) -> AbstractContextManager[Pair]:
        """Load this float model and another version of it, with the samples for both."""

    def calibrator(self, job: Job) -> AbstractContextManager[Calibrator]:
        """Reserve the output, read the samples, and get ready to build candidates."""

    def subject(self, conditions: Conditions) -> Subject:
        """Load the model for a benchmark, and run it once."""

    def apply(self, plan: Path, options: ApplyOptions, delivery: Delivery) -> Written:
        """Write the model that a stored plan describes."""


class Runner(Protocol):
    """A loaded model with its samples. A sample is one pass, a stream, or a generated reply."""

    def score(self, batch_size: int | None) -> Scored:
        """Run every sample, and keep each metric's records against the labels."""


@dataclass(frozen=True)
class Scored:
    """One model's records on all of its samples."""

    records: Mapping[Metric, Records]
    samples: int
    skipped: Sequence[Skipped]
    mistakes: Gallery | None = None
    dataset: str | None = None
    """The name that a config gives the samples."""
    check_references: Callable[[Mapping[str, float]], tuple[ReferenceCheck, ...]] = lambda _: ()
    """A function that compares the scores with those that a config expects."""


class Pair(Protocol):
    """A float model and another version of it. The methods are called in this order."""

    @property
    def gate(self) -> Gate: ...

    @property
    def has_threshold(self) -> bool:
        """Say whether the user gave a threshold, for all metrics or for any."""

    def scores(self) -> Sequence[Scores]:
        """Score the other model in each way of running it that gives different outputs."""

    def checks(self) -> Sequence[Check]:
        """Try it in uses that the samples do not cover, such as longer inputs or a KV cache."""

    def timings(self) -> Timings:
        """Time both models in turns, under the names FLOAT and OTHER."""

    def details(self, worst: Scores, timings: Timings, has_lost: bool) -> Details:
        """Describe the models, given their worst scores and whether accuracy was lost."""


class Details(NamedTuple):
    """The part of a comparison that depends on the kind of model."""

    float_model: ComparedModel
    other_model: ComparedModel
    holds_for: Sequence[str]
    fields: Mapping[str, Any]
    notes: Sequence[str] = ()
    evidence: Evidence | None = None
