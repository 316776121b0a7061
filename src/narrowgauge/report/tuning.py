"""The result of `tune`, and its terminal view."""

from typing import Literal

from narrowgauge.document import Record
from narrowgauge.report.benchmark import Speedup, milliseconds, show_speedup
from narrowgauge.report.hints import HintOutcome, show_hints
from narrowgauge.report.host import Hosted
from narrowgauge.report.quantities import columns
from narrowgauge.terminal import printable


class Trial(Record):
    choice: str
    outcome: Literal["kept", "no gain", "outputs differ", "cannot run"]
    speedup: float | None = None
    """Against the best choices before it."""
    reason: str | None = None


class Tuning(Hosted):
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
    """For one inference; under `throughput`, the time between two finishing."""
    speedup: Speedup | None
    """From a last timing of its own, against the default."""
    trials: tuple[Trial, ...]
    hints: tuple[HintOutcome, ...]


def show_tuning(result: Tuning) -> str:
    """For the terminal: each choice that was tried, the hints, and the gain over the default."""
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
