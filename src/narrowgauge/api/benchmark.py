"""`benchmark`: time models side by side."""

import inspect
from collections.abc import Sequence
from typing import Any

from narrowgauge.api.command import options_from, signature_of
from narrowgauge.benchmarking import course
from narrowgauge.configuration import BenchmarkConfiguration
from narrowgauge.files import PathLike
from narrowgauge.models.opening import models_to_time
from narrowgauge.options.benchmark import BenchmarkOptions
from narrowgauge.options.context import open_context
from narrowgauge.report.benchmark import Benchmark


def benchmark(
    model: PathLike | Sequence[PathLike] | BenchmarkConfiguration | None = None,
    *others: PathLike,
    **keywords: Any,
) -> Benchmark:
    """Time one or several models, taking turns, and compare each with the first.

    `runtime`, `threads` and `batch` each take several values; every combination is timed, for
    `seconds` or for `benchmark_iterations_count` runs. Without `data` the inputs are generated.
    """
    options = options_from("benchmark", BenchmarkOptions, (model,), keywords).unpacked(others)
    with open_context("benchmark", options) as context:
        return course.benchmark(models_to_time(options, context.machine), options, context)


# A dataclass cannot take `*others`, so its keywords are joined to the function's own arguments.
_MODELS = list(inspect.signature(benchmark).parameters.values())[:2]
_KEYWORDS = list(signature_of(BenchmarkOptions).parameters.values())[1:]
benchmark.__signature__ = inspect.Signature([*_MODELS, *_KEYWORDS], return_annotation=Benchmark)  # type: ignore[attr-defined]
