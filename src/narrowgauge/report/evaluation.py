"""Defines the results of `evaluate`, with their terminal views and their report page."""

from pathlib import PurePath

from narrowgauge.document import Document, Record
from narrowgauge.report import quantities as q
from narrowgauge.report.host import Hosted
from narrowgauge.report.layers import Evidence
from narrowgauge.report.pages.page import Cell, Page, Table, Tile
from narrowgauge.report.writing import Reportable
from narrowgauge.terminal import printable

_MOST_TILES = 8


class CheckedPipeline(Record):
    """One launcher with one dataset of a config, where all entries are supported."""

    model: str
    framework: str
    dataset: str
    metrics: tuple[str, ...]
    place: str


class ForeignLauncher(Record):
    """A launcher for a framework that narrowgauge does not run."""

    framework: str
    place: str


class ConfigCheck(Document):
    """What an Accuracy Checker config would run."""

    config: str
    definitions: str | None
    pipelines: tuple[CheckedPipeline, ...]
    foreign_launchers: tuple[ForeignLauncher, ...]


class ReferenceCheck(Record):
    """A score beside the config's reference for it. All three figures are percentages."""

    metric: str
    value: float
    reference: float
    tolerance: float
    met: bool
    place: str


class SkippedSample(Record):
    """A sample that could not be read, and why."""

    name: str
    reason: str


class EvaluationRun(Record):
    """The scores of one model on one set of samples."""

    model: str
    dataset: str
    runtime: str
    device: str
    samples: int
    metrics: dict[str, float]
    """The scores by name. Percentages run from 0 to 100."""
    skipped: tuple[SkippedSample, ...]
    references: tuple[ReferenceCheck, ...] = ()
    warnings: tuple[str, ...] = ()


class Evaluation(Reportable, Hosted):
    """The result of `evaluate`."""

    metrics: dict[str, float]
    """Every score. Where a config has several runs, each name starts with its run's number."""
    passed: bool
    """False where a score misses a config's `reference`."""
    runs: tuple[EvaluationRun, ...]

    def _page(self, evidence: Evidence) -> Page:
        runs = self.runs
        checks = [check for run in runs for check in run.references]
        headline = _sentence(runs[0]) if len(runs) == 1 else f"{len(runs)} runs were scored."
        if checks:
            headline += f" References met: {sum(check.met for check in checks)} of {len(checks)}."
        skipped = sum(len(run.skipped) for run in runs)
        scores = list(self.metrics.items())
        return Page(
            kind="evaluate",
            subject=", ".join(dict.fromkeys(PurePath(run.model).name for run in runs)),
            headline=headline,
            verdict=("met" if self.passed else "missed") if checks else "",
            tone=("good" if self.passed else "bad") if checks else "plain",
            tiles=[Tile(name, q.score(value)) for name, value in scores[:_MOST_TILES]],
            findings=[warning for run in runs for warning in run.warnings],
            tables=[
                *([_scores(runs)] if len(runs) > 1 or len(scores) > _MOST_TILES else []),
                *([_references(checks)] if checks else []),
            ],
            notes=[f"Samples skipped: {skipped:,}."] if skipped else [],
            setting={
                f"Run {number}": f"{run.model} on {run.dataset}; {run.runtime} on {run.device}"
                for number, run in enumerate(runs, 1)
            },
        )


def show_check(check: ConfigCheck) -> str:
    """Format what a config would run, and which of its launchers are not available."""
    lines = [f"{check.config} is supported."]
    if check.definitions:
        lines.append(f"Definitions: {check.definitions}")
    lines += [
        f"  {pipeline.model}: {pipeline.framework} on {pipeline.dataset} "
        f"({', '.join(pipeline.metrics)})"
        for pipeline in check.pipelines
    ]
    lines += [
        f"  Not available: the launcher for {launcher.framework}, at {launcher.place}"
        for launcher in check.foreign_launchers
    ]
    return "\n".join(map(printable, lines))


def show_evaluation(result: Evaluation) -> str:
    """Format each run's scores, and whether they match a config's references."""
    machine = [f"On {result.on}"] if result.on else []
    return "\n\n".join([*machine, *map(_show_run, result.runs)])


def _show_run(run: EvaluationRun) -> str:
    skipped = f", {len(run.skipped)} skipped" if run.skipped else ""
    width = max(map(len, run.metrics))
    lines = [
        f"{run.model} on {run.dataset}",
        f"{run.samples} samples{skipped}; {run.runtime} on {run.device}",
        *(f"  {name:<{width}}  {q.score(value)}" for name, value in run.metrics.items()),
    ]
    lines += [
        f"{reference.metric}: {reference.value:.2f} "
        f"{'matches' if reference.met else 'does not match'} the "
        f"reference {reference.reference:.2f} ± {reference.tolerance:.2g} "
        f"({reference.value - reference.reference:+.2f} points; {reference.place})"
        for reference in run.references
    ]
    return "\n".join(map(printable, lines))


def _sentence(run: EvaluationRun) -> str:
    scores = [f"{q.score(value)} in {name}" for name, value in list(run.metrics.items())[:2]]
    return f"The model scores {' and '.join(scores)} on {run.samples:,} samples."


def _scores(runs: tuple[EvaluationRun, ...]) -> Table:
    rows = [
        [*map(Cell, (run.model, run.dataset, run.runtime, name)), Cell(q.score(value), value)]
        for run in runs
        for name, value in run.metrics.items()
    ]
    return Table("Scores", ("Model", "Data", "Runtime", "Metric", "Score"), rows, text_columns=4)


def _references(checks: list[ReferenceCheck]) -> Table:
    rows = [
        [
            Cell(check.metric),
            Cell("met" if check.met else "missed"),
            *(
                Cell(q.score(value), value)
                for value in (check.value, check.reference, check.tolerance)
            ),
        ]
        for check in checks
    ]
    return Table("References", ("Metric", "Outcome", "Score", "Reference", "Tolerance"), rows, 2)
