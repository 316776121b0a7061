"""The work that is done on a few samples at a time, alike on this machine and on a worker."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TypeVar

from threadpoolctl import threadpool_limits

from narrowgauge.data.samples import Sample
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import Outputs, Runnable, infer, resumed
from narrowgauge.measure.outputs import attention_mask
from narrowgauge.quantize.statistics import Observer, Statistics, accumulate
from narrowgauge.quantize.subgraphs import LOG_PORT, entries

T = TypeVar("T")


def in_groups(items: Iterable[T], size: int) -> Iterator[list[T]]:
    """Yield lists of `size` items. The last may be shorter."""
    remaining = iter(items)
    while group := list(islice(remaining, size)):
        yield group


def bare(sample: Sample) -> Sample:
    """Return the sample with only its inputs, since labels and metrics stay with the client."""
    second = sample.second and bare(sample.second)
    return Sample(sample.name, sample.inputs, second=second, stream=sample.stream)


@dataclass(frozen=True)
class Inference:
    batch_size: int

    def __call__(self, session: Runnable, samples: Iterable[Sample]) -> list[Outputs]:
        return [outputs for _, outputs in infer(session, samples, self.batch_size)]


@dataclass(frozen=True)
class Observation:
    """The work of collecting statistics of a probe's tensors."""

    ports: Mapping[str, str]
    observers: Mapping[str, Observer]

    def __call__(self, probe: Runnable, samples: Iterable[Sample]) -> Statistics:
        statistics: Statistics = {}

        def observe(inputs: Mapping[str, Array], outputs: Outputs) -> None:
            tensors = {
                tensor: entries(outputs[port]) if port.startswith(LOG_PORT) else [outputs[port]]
                for tensor, port in self.ports.items()
            }
            accumulate(statistics, tensors, self.observers, attention_mask(inputs))

        first = next(samples := iter(samples))
        # BLAS threads spin after each MatMul, on the cores that the runtime needs next.
        with threadpool_limits(limits=1, user_api="blas"):
            for _ in infer(_Watched(probe, first, watch=observe), chain([first], samples)):
                pass
            for seen in statistics.values():
                if seen.channels is not None:
                    seen.channels.products()  # so that groups add up alike wherever they were run
        return statistics


class _Watched:
    """Gives only the named outputs and a stream's state: a probe's others may have no batch axis.

    `watch` sees each run's inputs and all of its outputs.
    """

    def __init__(
        self,
        session: Runnable,
        sample: Sample,
        names: Sequence[str] = (),
        watch: Callable[[Mapping[str, Array], Outputs], None] = lambda *_: None,
    ) -> None:
        kept = {*names, *(sample.stream.state.values() if sample.stream else ())}
        self.inputs = session.inputs
        self.outputs = tuple(port for port in session.outputs if port.name in kept)
        self._session, self._watch = session, watch

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._seen(inputs, self._session.run(inputs))

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._seen(inputs, resumed(self._session)(inputs))

    def _seen(self, inputs: Mapping[str, Array], everything: Outputs) -> Outputs:
        self._watch(inputs, everything)
        return {port.name: everything[port.name] for port in self.outputs}


@dataclass(frozen=True)
class Control:
    """A sample, and what the user's machine made of it."""

    sample: Sample
    outputs: Outputs

    @classmethod
    def of(cls, session: Runnable, sample: Sample, names: Sequence[str] = ()) -> "Control":
        """Run a sample. With `names`, only those outputs are kept for comparing."""
        narrowed = _Watched(session, sample, names) if names else session
        return cls(sample, next(infer(narrowed, [sample]))[1])
