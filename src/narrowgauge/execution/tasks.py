"""The work that is done on a few samples at a time, alike on this machine and on a worker."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import TypeVar

from threadpoolctl import threadpool_limits

from narrowgauge.data.samples import Sample
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Runnable, infer, resumed
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.quantize.bodies import LOG_PORT, entries
from narrowgauge.quantize.statistics import Observer, Statistics, accumulate

T = TypeVar("T")


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Lists of `size` items; the last may be shorter."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def bare(sample: Sample) -> Sample:
    """Only its inputs go to a worker: labels and metrics stay with the client."""
    second = sample.second and bare(sample.second)
    return Sample(sample.name, sample.inputs, second=second, stream=sample.stream)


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
            for _ in infer(observer, map(observer.noting_state, samples)):
                pass
            for seen in observer.statistics.values():
                if seen.channels is not None:
                    seen.channels.products()  # so that groups add up alike wherever they were run
        return observer.statistics


class _ObservedProbe:
    outputs: tuple[Port, ...] = ()

    def __init__(self, probe: Runnable, wanted: Observation) -> None:
        self.statistics: Statistics = {}
        self.state: Iterable[str] = ()
        """The outputs that a stream's next step needs."""
        self.inputs = probe.inputs
        self._probe, self._wanted = probe, wanted

    def noting_state(self, sample: Sample) -> Sample:
        self.state = sample.stream.state.values() if sample.stream else ()
        return sample

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._observed(inputs, self._probe.run(inputs))

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._observed(inputs, resumed(self._probe)(inputs))

    def _observed(self, inputs: Mapping[str, Array], everything: Outputs) -> Outputs:
        tensors = {
            tensor: entries(everything[port]) if port.startswith(LOG_PORT) else [everything[port]]
            for tensor, port in self._wanted.ports.items()
        }
        accumulate(self.statistics, tensors, self._wanted.observers, attention_mask(inputs))
        return {name: everything[name] for name in self.state}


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
