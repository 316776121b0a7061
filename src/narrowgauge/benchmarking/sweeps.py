"""The runtimes, thread counts and batch sizes that a benchmark goes through."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from narrowgauge import runtimes
from narrowgauge.errors import OptionError
from narrowgauge.execution.machine import Machine
from narrowgauge.models.contract import Model
from narrowgauge.options.benchmark import Sweep
from narrowgauge.options.parsing import positive
from narrowgauge.options.target import reads, runtimes_for


def runtimes_to_time(
    models: Sequence[Model], asked: str | Sequence[str] | None, machine: Machine
) -> list[Sequence[str | None]]:
    """List for each model those of the asked runtimes that read it."""
    names, formats = list(items_in(asked)), sorted({model.format for model in models})
    for name in names:
        if name != "all" and set(formats).isdisjoint(runtimes.entry(name).formats):
            able = dict.fromkeys(runtime for format in formats for runtime in runtimes_for(format))
            raise OptionError(
                f"{name} cannot run {Path(models[0].name).name}. Use --runtime {' or '.join(able)}."
            )

    def for_one(model: Model) -> Sequence[str | None]:
        able = runtimes_for(model.format)
        if "all" in names:
            return [name for name in able if machine.has_runtime(name)] or able[:1]
        if not names:
            return [model.options.runtime]
        return [name for name in names if reads(name, model.format)] or names[:1]  # to be refused

    return list(map(for_one, models))


def items_in(values: object) -> Iterator[str]:
    """Yield the items of a list, or of one text with commas, in lower case."""
    for value in values if isinstance(values, list | tuple | range) else [values]:
        if value is not None:
            yield from str(value).lower().replace(",", " ").split()


def counts_in(values: Sweep, flag: str) -> Sequence[int | None]:
    """Read whole numbers. With none given, return [None], which stands for the default."""
    try:
        return [positive(int(item), flag) for item in items_in(values)] or [None]
    except ValueError:
        raise OptionError(f"{flag} takes whole numbers such as 1,2,4, not {values!r}.") from None
