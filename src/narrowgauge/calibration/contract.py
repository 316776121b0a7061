"""What the course of a calibration needs from each kind of model."""

from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from narrowgauge.calibration.budget import Budget
from narrowgauge.calibration.holdout_record import HoldoutRecord
from narrowgauge.calibration.stopwatch import Speed, Stopwatch
from narrowgauge.execution.machine import Machine
from narrowgauge.execution.run_folder import RunFolder
from narrowgauge.measure.checks import Check
from narrowgauge.measure.gate import Gate
from narrowgauge.measure.metric import Drop, Estimate
from narrowgauge.measure.scores import Scores
from narrowgauge.options.request import Request
from narrowgauge.progress import Progress
from narrowgauge.report.calibration import Verdict
from narrowgauge.search.candidates import Candidate
from narrowgauge.search.recipes import Recipe
from narrowgauge.search.trials import Assessment, TrialFailedError


@dataclass(frozen=True)
class Job:
    """One call of `calibrate`."""

    name: str
    """The model, as the user gave it."""
    request: Request
    machine: Machine
    budget: Budget
    progress: Progress
    run_folder: RunFolder
    shows_samples: bool


class Searcher(Protocol):
    """A search among Recipes. It holds no held-out sample."""

    @property
    def alphas(self) -> Sequence[float]:
        """Return each finalist's share of the 5% chance that a bound is wrong."""

    @property
    def ran_out_of_time(self) -> bool: ...

    def finalists(self) -> Iterator[Candidate]:
        """Yield the best candidate, and then ones with ever less error."""

    def closest(self) -> Candidate | None:
        """Return the candidate to speak of when there is no finalist."""

    def best_so_far(self, rejected: Container[Recipe]) -> Candidate | None:
        """Return the candidate to deliver after Ctrl-C."""

    def note_failure(self, recipe: Recipe, failure: TrialFailedError) -> None:
        """Rule out a finalist, so that the next best takes its place."""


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
        excess = 2.0 if self.objection else 0.0
        return Assessment(self.scores.error, estimates, self.scores.count, excess)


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

    @property
    def delivers(self) -> bool:
        """Say whether a model is to be written."""
        is_gross = self.spot_check is not None and self.verdict != "unchecked"
        return self.chosen is not None and self.verdict != "keep-float" and not is_gross


class Description(NamedTuple):
    """The part of a result that depends on the kind of model."""

    fields: Mapping[str, Any]
    notes: Sequence[str] = ()
    over_limits: str = ""
    """A sentence on the memory limits of a device that the model passes."""
    is_at_hand: bool = True
    """The machine on which the model will run was there to time and profile it."""


class Calibrator(Protocol):
    """One model and its samples. The methods are called in the order in which they stand."""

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

    def search(self) -> Searcher: ...

    def does_less_work(self, recipe: Recipe) -> bool:
        """Say whether it buys speed with accuracy by a structural move, such as pruning."""

    def finalist(self, recipe: Recipe) -> AbstractContextManager[Finalist]:
        """Load it for the holdout. A crash or a hang raises TrialFailedError."""

    def describe(self, decision: Decision) -> Description: ...

    def plan_json(self, recipe: Recipe) -> str: ...

    def write(self, recipe: Recipe, path: Path) -> None:
        """Write its model at `path`, which is a file or an existing folder."""
