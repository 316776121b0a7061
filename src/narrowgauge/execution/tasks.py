"""The work that is done on a few samples at a time, alike on this machine and on a worker."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from threadpoolctl import threadpool_limits

from narrowgauge.data.samples import Sample
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Runnable, infer
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.quantize.statistics import Observer, Statistics, accumulate

T = TypeVar("T")


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items; the last may be shorter."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def bare(sample: Sample) -> Sample:
    """Only its inputs go to a worker: labels and metrics stay with the client."""
    return Sample(sample.name, sample.inputs, second=sample.second and bare(sample.second))


@dataclass(frozen=True)
class Inference:
    batch_size: int

    def __call__(self, session: Runnable, samples: Iterable[Sample]) -> list[Outputs]:
        return [outputs for _, outputs in infer(session, samples, self.batch_size)]


@dataclass(frozen=True)
class Observation:
    """Statistics of a probe's tensors."""

    ports: Mapping[str, str]
    observers: Mapping[str, Observer]

    def __call__(self, probe: Runnable, samples: Iterable[Sample]) -> Statistics:
        observer = _ObservedProbe(probe, self)
        # BLAS threads spin after each product, on the cores that the runtime needs next.
        with threadpool_limits(limits=1, user_api="blas"):
            for _ in infer(observer, samples):
                pass
            for seen in observer.statistics.values():
                if seen.channels is not None:
                    seen.channels.products()  # so that groups add up alike wherever they were run
        return observer.statistics


class _ObservedProbe:
    outputs: tuple[Port, ...] = ()

    def __init__(self, probe: Runnable, wanted: Observation) -> None:
        self.statistics: Statistics = {}
        self.inputs = probe.inputs
        self._probe, self._wanted = probe, wanted

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        everything = self._probe.run(inputs)
        tensors = {tensor: everything[port] for tensor, port in self._wanted.ports.items()}
        accumulate(self.statistics, tensors, self._wanted.observers, attention_mask(inputs))
        return {}


@dataclass(frozen=True)
class Control:
    """A sample, and what the user's machine made of it."""

    sample: Sample
    outputs: Outputs

    @classmethod
    def of(cls, session: Runnable, sample: Sample, names: Sequence[str] = ()) -> "Control":
        """With `names`, only those outputs are compared."""
        _, outputs = next(infer(session, [sample]))
        return cls(sample, {name: outputs[name] for name in names or outputs})
