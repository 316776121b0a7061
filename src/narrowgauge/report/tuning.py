"""Defines the result of `tune`, and its terminal view."""

from typing import Literal

from narrowgauge.document import Record
from narrowgauge.report.benchmark import Speedup, milliseconds, show_speedup
from narrowgauge.report.hints import HintOutcome, show_hints
from narrowgauge.report.host import Hosted
from narrowgauge.report.quantities import columns
from narrowgauge.terminal import printable


class Trial(Record):
    """One choice that `tune` tried."""

    choice: str
    outcome: Literal["kept", "no gain", "outputs differ", "cannot run"]
    speedup: float | None = None
    """The speed-up over the best choices before it."""
    reason: str | None = None


class Tuning(Hosted):
    """The result of `tune`."""

    model: str
    output: str
    objective: Literal["latency", "throughput"]
    improved: bool
    """False where the file holds the defaults, because nothing was clearly faster."""
    runtime: str
    threads: int | None
    streams: int | None
    default_ms: float
    tuned_ms: float
    """The time of one inference or, under `throughput`, the time between two that finish."""
    speedup: Speedup | None
    """The speed-up over the default, from a separate last timing."""
    trials: tuple[Trial, ...]
    hints: tuple[HintOutcome, ...]


def show_tuning(result: Tuning) -> str:
    """Format each choice that was tried, the hints, and the gain over the default."""
    rows = [
        (
            trial.choice,
            f"{trial.speedup:.2f}×" if trial.speedup else "",
            f"{trial.outcome}: {trial.reason}" if trial.reason else trial.outcome,
        )
        for trial in result.trials
    ]
    parts = [f"On {result.on}"] if result.on else []
    parts += [columns([("Tried", "Speed", "Outcome"), *rows], left=3)] if rows else []
    parts += [show_hints(result.hints)] if result.hints else []
    before, after = milliseconds(result.default_ms), milliseconds(result.tuned_ms)
    verdict = (
        f"From {before} ms to {after} ms on {result.runtime}: {show_speedup(result.speedup)}."
        if result.speedup
        else f"Nothing was clearly faster than the default, at {before} ms."
    )
    written = printable(f"Wrote {result.output}. Give it to `run` or `benchmark` with --hints.")
    return "\n\n".join([*parts, f"{verdict}\n{written}"])
