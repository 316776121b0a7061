"""Times the two models in turns, and shares a profile's kernels out among the layers."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from narrowgauge.comparison.ports import AlignedModel
from narrowgauge.comparison.sides import Side
from narrowgauge.comparison.structure import HEAVY_KINDS, LayerGraph
from narrowgauge.device.timed_work import runner_of_all
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.timing import TimingMethod, Timings, time_interleaved, time_once
from narrowgauge.models.contract import FLOAT, OTHER
from narrowgauge.runtimes.contract import Kernel
from narrowgauge.runtimes.integer_ports import as_stored

_RUNS, _LEAST_SECONDS, _MOST_SECONDS = 400, 0.1, 2.0

_COPY = re.compile(r"(/duplicated|_token_\d+)+$")
_BOOKKEEPING = ("int32", "int64", "bool")


def timed_side_by_side(
    reference: Side, other: Side, aligned: AlignedModel, feeds: Sequence[Mapping[str, Array]]
) -> Timings:
    """Time both models' mean run over the feeds, under the names FLOAT and OTHER."""
    stored = [as_stored(other.session.inputs, aligned.feed(inputs)) for inputs in feeds]
    machine = reference.target.machine
    runners = {
        FLOAT: machine.make(runner_of_all, reference.session, feeds),
        OTHER: machine.make(runner_of_all, other.session, stored),
    }
    seconds = _RUNS * machine.call(time_once, runners[FLOAT]) / 1000
    method = TimingMethod(min(max(seconds, _LEAST_SECONDS), _MOST_SECONDS))
    timings = machine.call(time_interleaved, runners, method)
    return Timings({name: timing.per_run(len(feeds)) for name, timing in timings.items()})


@dataclass
class Spent:
    """The time and the precision of one layer's kernels."""

    ms: float = 0.0
    conversion_ms: float = 0.0
    precision: str | None = None
    _weight: tuple[bool, bool, float] = field(default=(False, False, -1.0), repr=False)

    def ran_in(self, kernel: Kernel, is_heavy: bool) -> None:
        """Note a kernel.

        A layer's precision is its MatMul's or convolution's, or else its slowest's.
        """
        weight = (is_heavy, kernel.precision not in _BOOKKEEPING, kernel.milliseconds)
        if weight > self._weight:
            self._weight, self.precision = weight, kernel.precision


def spent_by_layer(
    kernels: Sequence[Kernel], structure: LayerGraph, owners: Mapping[str, int]
) -> dict[int, Spent]:
    """Sum the kernels by layer. One that spans layers counts for its convolution or MatMul."""
    heavy = {operator.name for operator in structure.main.operators if operator.kind in HEAVY_KINDS}
    spent: dict[int, Spent] = defaultdict(Spent)
    for kernel in kernels:
        names = [name for name in kernel.layers if name in owners]
        for name in names:
            spent[owners[name]].ran_in(kernel, name in heavy)
        if names:
            main = next((name for name in names if name in heavy), names[-1])
            spent[owners[main]].ms += kernel.milliseconds
            continue
        name = kernel.name if kernel.name in owners else _COPY.sub("", kernel.name)
        if name in owners:
            spent[owners[name]].ms += kernel.milliseconds
            spent[owners[name]].conversion_ms += kernel.milliseconds
    return spent


def conversion_ms(kernels: Sequence[Kernel]) -> float:
    """Return the time of the kernels that belong to no layer, and change a type or a layout."""
    return sum(kernel.milliseconds for kernel in kernels if not kernel.layers)
