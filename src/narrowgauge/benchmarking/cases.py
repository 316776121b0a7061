"""From `benchmark`'s arguments to the cases that it times."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TypeAlias

from narrowgauge import formats, runtimes
from narrowgauge.data.samples import Samples
from narrowgauge.data.shapes import Shapes, ShapeSpec
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import machine_in
from narrowgauge.execution.timing_inputs import SampleOpener
from narrowgauge.files import PathLike, locate
from narrowgauge.graph import Port
from narrowgauge.options.declared import (
    DataOptions,
    RuntimeOptions,
    picked,
    positive,
    split_checker_options,
)
from narrowgauge.options.runtime import runtimes_for
from narrowgauge.options.samples import open_samples

Sweep: TypeAlias = int | str | Sequence[int] | None


@dataclass(frozen=True)
class Case:
    given: str
    model: Path
    options: RuntimeOptions
    shape: ShapeSpec | None = None
    batch: int | None = None
    opener: SampleOpener | None = None
    data_is_optional: bool = False
    """A config names a dataset for its accuracy, which timing can do without."""


def cases_of(
    models: Sequence[PathLike], data: Any, shape: ShapeSpec | None, keywords: Mapping[str, Any]
) -> list[Case]:
    """One for each model, or for each launcher of an Accuracy Checker config."""
    checker, keywords = split_checker_options(keywords)
    if checker:
        return _cases_of_config(models, data, shape, keywords, checker)
    if not models:
        raise OptionError("Name a model, or an Accuracy Checker config with -c.")
    given = picked(RuntimeOptions, keywords)
    return [
        Case(
            str(each),
            locate(each, "model"),
            given,
            shape,
            opener=sample_opener(data, each, keywords),
        )
        for each in models
    ]


def sample_opener(data: Any, model: PathLike, keywords: Mapping[str, Any]) -> SampleOpener | None:
    """Opens `data` later, once the model's inputs and their shapes are known."""
    if data is None:
        return None

    def opener(ports: Sequence[Port], shapes: Shapes) -> AbstractContextManager[Samples]:
        options = picked(DataOptions, keywords)
        is_stream = options.get("stream") or options.get("state")
        weights = keywords.get("weights")
        outputs = formats.load(locate(model, "model"), weights).outputs if is_stream else ()
        return open_samples(data, ports, model, shapes or None, outputs, **options)

    return opener


def _cases_of_config(
    models: Sequence[PathLike],
    data: Any,
    shape: ShapeSpec | None,
    keywords: Mapping[str, Any],
    checker: Mapping[str, Any],
) -> list[Case]:
    from narrowgauge.options.checker_job import launched_by, resolve_jobs

    given = picked(RuntimeOptions, keywords)
    cases: dict[tuple[object, ...], Case] = {}
    for position, model in enumerate(models or [None]):
        overrides: dict[str, Any] = {"weights": given.get("weights"), "device": given.get("device")}
        for job in resolve_jobs(model, **overrides, **checker):
            options = picked(RuntimeOptions, launched_by(job, given))
            opener = sample_opener(data, job.model, keywords) or partial(_job_samples, job)
            sizes = shape or job.shapes
            case = Case(str(job.model), job.model, options, sizes, job.batch, opener, data is None)
            cases.setdefault((position, job.model, job.runtime, job.device), case)
    return list(cases.values())


def swept(
    cases: Sequence[Case], runtime: str | Sequence[str] | None, threads: Sweep, batch: Sweep
) -> list[Case]:
    """Every case on every runtime that reads it, with every thread count and batch size."""
    names = [name.lower() for name in items_in(runtime)]
    found = {formats.detect(case.model) for case in cases}
    for name in (each for each in names if each != "all"):
        if found.isdisjoint(runtimes.entry(name).formats):
            able = dict.fromkeys(each for format in sorted(found) for each in runtimes_for(format))
            raise OptionError(
                f"{name} cannot run {cases[0].model.name}. Use --runtime {' or '.join(able)}."
            )
    return [
        replace(
            case,
            options={**case.options, "runtime": name, "threads": count},
            batch=size or case.batch,
        )
        for size, case in product(counts_in(batch, "--batch"), cases)
        for name in _runtimes(case, names)
        for count in counts_in(threads, "--threads")
    ]


def _job_samples(
    job: Any, ports: Sequence[Port], shapes: Shapes
) -> AbstractContextManager[Samples]:
    samples: AbstractContextManager[Samples] = job.open(ports).samples
    return samples


def _runtimes(case: Case, names: Sequence[str]) -> Sequence[str | None]:
    able = runtimes_for(formats.detect(case.model))
    if "all" in names:
        return [name for name in able if machine_in(case.options).has_runtime(name)] or able[:1]
    if not names:
        return [case.options.get("runtime")]
    return [name for name in names if name in able] or names[:1]  # which is then refused


def items_in(values: object) -> Iterator[str]:
    """Of a list, or of one text with commas."""
    for value in values if isinstance(values, list | tuple | range) else [values]:
        if value is not None:
            yield from str(value).replace(",", " ").split()


def counts_in(values: Sweep, flag: str) -> Sequence[int | None]:
    """With None alone for the default."""
    try:
        return [positive(int(each), flag) for each in items_in(values)] or [None]
    except ValueError:
        raise OptionError(f"{flag} takes whole numbers such as 1,2,4, not {values!r}.") from None
