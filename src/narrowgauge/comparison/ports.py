"""Runs the other model as if it had the float model's inputs and outputs."""

from collections.abc import Mapping, Sequence

import numpy as np

from narrowgauge.comparison.alignment import Alignment, alignments, layout_orders, likeness
from narrowgauge.data.shapes import fits
from narrowgauge.errors import ModelError
from narrowgauge.graph import Port
from narrowgauge.graph.tensor import Array
from narrowgauge.measure.inference import resumed
from narrowgauge.measure.outputs import describe
from narrowgauge.runtimes.contract import Session

_ADVICE = "Compare two versions of the same model."


class AlignedModel:
    """The other model behind the float model's ports.

    Ports are paired by name, then by shape and order, and channels may be first or last.
    """

    def __init__(self, reference: Session, other: Session, example: Mapping[str, Array]) -> None:
        self.inputs, self.outputs = reference.inputs, reference.outputs
        self._other = other
        self._sources = _input_sources(other.inputs, example)
        expected = reference.run(example)
        self._results = _output_sources(other.run(self.feed(example)), expected, self.outputs)

    def feed(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Turn the float model's inputs into the other model's."""
        feed = {}
        for port in self._other.inputs:
            name, order = self._sources[port.name]
            array = inputs[name] if order is None else inputs[name].transpose(order)
            is_scaled = port.quantization is not None and array.dtype.kind == "f"
            feed[port.name] = np.asarray(array, array.dtype if is_scaled else port.dtype, order="C")
        return feed

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._as_expected(self._other.run(self.feed(inputs)))

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._as_expected(resumed(self._other)(self.feed(inputs)))

    def _as_expected(self, outputs: Mapping[str, Array]) -> dict[str, Array]:
        return {
            name: outputs[source] if order is None else outputs[source].transpose(order)
            for name, (source, order) in self._results.items()
        }


PortSource = tuple[str, tuple[int, ...] | None]


def _input_sources(ports: Sequence[Port], example: Mapping[str, Array]) -> dict[str, PortSource]:
    """Find for each of the other model's inputs the float model's input and its axis order."""
    spare = [name for name in example if name not in {port.name for port in ports}]
    sources = {}
    for port in ports:
        names = [port.name] if port.name in example else spare
        fitting = (
            (name, order)
            for name in names
            for order in layout_orders(example[name].ndim)
            if fits(
                (example[name] if order is None else example[name].transpose(order)).shape, port
            )
        )
        if (source := next(fitting, None)) is None:
            raise ModelError(
                f"The second model's input {port.name!r} has the shape {list(port.shape or ())}, "
                f"but the float model takes {describe(dict(example))}. {_ADVICE}"
            )
        sources[port.name] = source
        spare = [name for name in spare if name != source[0]]
    return sources


def _output_sources(
    actual: Mapping[str, Array], expected: Mapping[str, Array], ports: Sequence[Port]
) -> dict[str, PortSource]:
    """Find for each of the float model's outputs the other model's output and its axis order."""
    spare = [name for name in actual if name not in expected]
    sources: dict[str, PortSource] = {}
    # Generated sound, for one, is as long as each model makes it.
    ends_open = {port.name for port in ports if port.shape and port.shape[-1] is None}
    for name, array in expected.items():
        offers = [
            (_likeness(actual[source], array, way), source, way.order)
            for source in ([name] if name in actual else spare)
            for way in alignments(np.shape(actual[source]), np.shape(array))
            if way.fit == "whole" and np.ndim(actual[source]) == np.ndim(array)
        ]
        if offers:
            sources[name] = max(offers, key=lambda offer: offer[0])[1:]
        elif name in actual and np.shape(actual[name])[2:] == np.shape(array)[2:] != ():
            sources[name] = (name, None)  # a detector gives as many rows as it finds boxes
        elif (name in actual and np.shape(actual[name])[:1] != np.shape(array)[:1]) or (
            name in ends_open & actual.keys() and actual[name].shape[:-1] == array.shape[:-1]
        ):
            sources[name] = (name, None)
        else:
            raise ModelError(
                f"The float model gives {describe(dict(expected))}, but the second model gives "
                f"{describe(dict(actual))}. {_ADVICE}"
            )
        spare = [unused for unused in spare if unused != sources[name][0]]
    return sources


def _likeness(actual: Array, expected: Array, way: Alignment) -> float:
    is_numeric = isinstance(actual, np.ndarray) and actual.dtype.kind in "fiub"
    return likeness(actual, expected, way) if is_numeric else 0.0
