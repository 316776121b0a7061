"""What the course of a calibration needs from each kind of model."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, Self

from narrowgauge.calibration.budget import Budget
from narrowgauge.calibration.destination import Destination
from narrowgauge.calibration.holdout_record import HoldoutRecord
from narrowgauge.calibration.split import Split
from narrowgauge.calibration.stopwatch import Speed, Stopwatch
from narrowgauge.delivery import Delivery
from narrowgauge.execution.machine import Machine
from narrowgauge.execution.run_folder import DEFAULT_LIMIT, RunFolder, chosen_path
from narrowgauge.measure.checks import Check
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.metric import Drop, Estimate
from narrowgauge.measure.scores import Scores
from narrowgauge.options.calibrate import CalibrateOptions
from narrowgauge.options.context import Context
from narrowgauge.options.target import Target
from narrowgauge.progress import Progress
from narrowgauge.report.calibration import CalibrationResult, Verdict
from narrowgauge.report.layers import Evidence
from narrowgauge.report.writing import Report
from narrowgauge.runtimes.contract import Settings
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.search import Search
from narrowgauge.search.trials import Assessment


@dataclass(frozen=True)
class Job:
    """One call of `calibrate`."""

    options: CalibrateOptions
    machine: Machine
    progress: Progress
    delivery: Delivery
    report: Report | None
    budget: Budget
    run_folder: RunFolder

    @classmethod
    def begin(cls, options: CalibrateOptions, context: Context) -> Self:
        """Start the time budget's clock, and open the run folder."""
        budget = Budget(options.budget_seconds or math.inf)
        folder = RunFolder(chosen_path(options.run_dir), options.run_dir_bytes or DEFAULT_LIMIT)
        return cls(
            options,
            context.machine,
            context.progress,
            context.delivery,
            context.report,
            budget,
            folder,
        )


class Finalist(Protocol):
    """A candidate's written files, loaded as the user will load them."""

    def speed(self) -> Speed | None:
        """Time it beside the float model, unless it is for a platform that is not at hand."""

    def checks(self) -> Sequence[Check]:
        """Try it in uses that the samples do not cover. This reads no held-out sample."""

    def settings(self) -> Sequence["ScoredSetting"]:
        """List the ways of running it that give different outputs. It must pass in them all."""

    def score(self, setting: "ScoredSetting", is_enough: Callable[[int], bool]) -> Scores:
        """Score it on the holdout, until `is_enough` says so of the count of samples."""

    def coverage(self, setting: "ScoredSetting", scores: Scores) -> "Coverage":
        """Say what its verdict holds for, should these be its worst scores."""


class ScoredSetting(NamedTuple):
    """One way of running a finalist."""

    batch_size: int | None = None
    in_f32: bool = False
    """Its float layers are held to f32, where the runtime's default is narrower."""


class Coverage(NamedTuple):
    """What a finalist was checked on."""

    holds_for: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Checked:
    """A candidate, with all that was found out about it after the search."""

    candidate: Candidate
    speed: Speed | None = None
    scores: Scores | None = None
    """On the holdout, in the setting in which it did worst."""
    drops: Sequence[Drop] = ()
    verdict: Literal["met", "inconclusive"] | None = None
    objection: str | None = None
    """What turned it down, if that was neither its drop nor its speed."""
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def assessment(self) -> Assessment | None:
        """Return the holdout's figures in the form of the search's."""
        if self.scores is None:
            return None
        estimates = tuple(Estimate(drop.value, drop.standard_error) for drop in self.drops)
        excess, searched = 2.0 if self.objection else 0.0, self.candidate.assessment
        is_steady = searched is not None and searched.rules_out_luck
        return Assessment(
            self.scores.error, estimates, self.scores.count, excess, rules_out_luck=is_steady
        )


class SpotCheck(NamedTuple):
    """The output error of a model that no search has scored, on a few calibration samples."""

    samples: int
    error: float
    """A noise power or a KL divergence."""
    is_kl: bool = False
    sqnr_db: float | None = None
    checks: Sequence[Check] = ()


@dataclass(frozen=True)
class Decision:
    """The verdict, and the candidate that it is about."""

    verdict: Verdict
    chosen: Checked | None
    """The model to deliver or, for `keep-float`, the closest attempt."""
    finalists: Sequence[Checked] = ()
    spot_check: SpotCheck | None = None
    ran_out_of_time: bool = False
    interrupted: bool = False
    exported: Sequence[Path] = ()
    """The files of --export-finalists."""

    @property
    def delivers(self) -> bool:
        """Say whether a model is to be written."""
        is_gross = self.spot_check is not None and self.verdict != "unchecked"
        return self.chosen is not None and self.verdict != "keep-float" and not is_gross


class Circumstances(NamedTuple):
    """What the figures of a calibration hold for."""

    target: Target
    settings: Settings
    platform: str
    timed_shapes: Mapping[str, tuple[int, ...]]
    is_at_hand: bool = True
    """The machine on which the model will run was there to time and profile it."""


class SampleUse(NamedTuple):
    """How the samples were divided, and how many of each part were really used."""

    split: Split
    calibration: int
    search: int
    skipped: Sequence[str]


class Description(NamedTuple):
    """The part of a result that depends on the kind of model."""

    float_size: int
    circumstances: Circumstances
    samples: SampleUse
    fields: Mapping[str, Any]
    notes: Sequence[str] = ()
    next_step: str | None = None
    """A move that --allow could add, for a model that leaves room."""
    over_limits: str = ""
    """A sentence on the memory limits of a device that the model passes."""


class Calibrator(Protocol):
    """One model and its samples. The methods are called in the order in which they stand."""

    @property
    def name(self) -> str:
        """Return the model as the user gave it."""

    @property
    def destination(self) -> Destination: ...

    @property
    def gate(self) -> Gate: ...

    @property
    def limits(self) -> tuple[float, ...]:
        """Return the drop that is allowed in each of the gate's metrics."""

    @property
    def stopwatch(self) -> Stopwatch: ...

    @property
    def holdout_record(self) -> HoldoutRecord | None: ...

    @property
    def holdout_size(self) -> int: ...

    @property
    def needs_integers(self) -> bool:
        """Say whether the user needs an integer model even if it is no faster than float."""

    @property
    def runs_only_integers(self) -> bool:
        """Say whether the platform cannot run the float model at all."""

    def split(self) -> None:
        """Divide the samples among calibration, the search and the holdout."""

    def observe(self) -> None:
        """Run the float model, for its scores and for the statistics that plans are made from."""

    def first_recipe(self) -> Recipe | None:
        """Return the Recipe for --no-search, unless no layer can be quantized."""

    def spot_check(self, recipe: Recipe) -> SpotCheck:
        """Compare its model with float on a few samples. Raise if it does not run."""

    def search(self) -> Search:
        """Set up the search, which gets no held-out sample."""

    def limits_for(self, recipe: Recipe) -> tuple[float, ...]:
        """Return the drop that this finalist is allowed in each metric."""

    def does_less_work(self, recipe: Recipe) -> bool:
        """Say whether it buys speed with accuracy by a structural move, such as pruning."""

    def finalist(self, recipe: Recipe) -> AbstractContextManager[Finalist]:
        """Load it for the holdout. A crash or a hang raises TrialFailedError."""

    def describe(self, decision: Decision) -> Description: ...

    def in_words(self, recipe: Recipe) -> str:
        """Describe a Recipe in one line."""

    def estimated_size(self, recipe: Recipe, cost: float, finalist: Recipe) -> int:
        """Estimate the bytes of a model that was not written, from those of a finalist."""

    def evidence(self, result: CalibrationResult, decision: Decision, report: Report) -> Evidence:
        """Gather what a report shows beside the result, such as each layer's error."""

    def plan_json(self, recipe: Recipe) -> str: ...

    def write(self, recipe: Recipe, path: Path) -> None:
        """Write its model at `path`, which is a file or an existing folder."""
