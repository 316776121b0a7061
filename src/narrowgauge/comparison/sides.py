"""One of the two models, on its runtime, and the parts of it that can be run alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from narrowgauge.comparison.structure import LayerGraph, has_scale
from narrowgauge.formats.cutter import Cutter, open_cutter
from narrowgauge.graph import Tensor
from narrowgauge.graph.cut import Cut
from narrowgauge.graph.tensor import Array
from narrowgauge.options.target import Target
from narrowgauge.runtimes.contract import Session
from narrowgauge.runtimes.integer_ports import as_stored
from narrowgauge.scratch import writing_scratch

Arrays = dict[int, Array]


@dataclass
class Side:
    """One of the two models that are compared."""

    name: str
    path: Path
    target: Target

    @cached_property
    def session(self) -> Session:
        return self.target.runtime.load(self.path, self.target.load_options)

    @cached_property
    def cutter(self) -> Cutter:
        return open_cutter(self.path, self.target.load_options.weights)

    @cached_property
    def structure(self) -> LayerGraph:
        return LayerGraph(self.cutter.graph)

    @property
    def size(self) -> int:
        """Return its bytes, with any weights in other files."""
        return sum(file.stat().st_size for file in self.cutter.files)

    @property
    def output_names(self) -> dict[int, str]:
        """Return the runtime's name for each output tensor."""
        graph, own = self.cutter.graph, [port.name for port in self.session.outputs]
        names = [port.name for port in graph.outputs]
        return dict(zip(graph.main.outputs, names if set(names) == set(own) else own, strict=False))

    def by_tensor(self, feed: Mapping[str, Array]) -> Arrays:
        """Return the model's inputs as it stores them, by their tensors' indices."""
        graph, stored = self.cutter.graph, as_stored(self.session.inputs, feed)
        names = [port.name for port in graph.inputs]
        names = names if set(names) == stored.keys() else [p.name for p in self.session.inputs]
        return {index: stored[name] for index, name in zip(graph.main.inputs, names, strict=True)}


class LoadedCut:
    """A loaded part of a model. Its arrays go by the whole model's tensor indices."""

    def __init__(self, side: Side, cut: Cut, scratch: Path, threads: int | None = None) -> None:
        file = Path(mkdtemp(dir=scratch), f"piece{side.cutter.suffix}")
        with writing_scratch(scratch):
            side.cutter.write(cut, file)
        options = replace(side.target.load_options, weights=None, lean=True)
        self._session = side.target.runtime.load(
            file, replace(options, threads=threads or options.threads)
        )
        names = side.structure.names
        self._inputs = _ports(cut.inputs, names, [port.name for port in self._session.inputs])
        self._outputs = _ports(
            cut.outputs, names, [output.name for output in self._session.outputs]
        )

    def run(self, arrays: Mapping[int, Array]) -> Arrays:
        types = {port.name: port.dtype for port in self._session.inputs}
        feed = {
            name: np.asarray(arrays[index], types[name], order="C")
            for index, name in self._inputs.items()
        }
        outputs = self._session.run(feed)
        return {index: outputs[name] for index, name in self._outputs.items()}


class TensorProbe:
    """Runs the whole model, and gives chosen tensors as real numbers."""

    def __init__(self, side: Side, tensors: Sequence[int], scratch: Path) -> None:
        main, values = side.structure.main, side.structure.values
        self._side = side
        self._observed = {index: values[index].observed for index in tensors}
        # The model's own outputs stay, or the runtime would drop or fuse other operators.
        wanted = dict.fromkeys([*main.outputs, *self._observed.values()])
        outputs = tuple(index for index in wanted if index not in main.inputs)
        everything = tuple(range(len(main.operators)))
        self._piece = LoadedCut(side, Cut(main.index, everything, main.inputs, outputs), scratch)

    def run(self, feed: Mapping[str, Array]) -> Arrays:
        arrays = self._side.by_tensor(feed)
        arrays |= self._piece.run(arrays)
        tensors = self._side.structure.main.tensors
        real = {
            index: _real(arrays[position], tensors[position])
            for index, position in self._observed.items()
        }
        return {index: array for index, array in real.items() if array is not None}


def along(values: Sequence[float], axis: int | None, rank: int) -> Array:
    """Shape one number, or one for each channel, to broadcast along this axis."""
    shape = [1] * rank
    if len(values) > 1:
        shape[axis or 0] = -1
    return np.asarray(values, np.float32).reshape(shape)


def _real(array: object, tensor: Tensor) -> Array | None:
    """Dequantize an array, or return None if it holds no real numbers."""
    if not isinstance(array, np.ndarray) or not array.size:
        return None
    if array.dtype.kind == "f":
        return array.astype(np.float32, copy=False)
    if array.dtype.kind not in "iu" or tensor.quantization is None or not has_scale(tensor):
        return None
    quantization = tensor.quantization
    zero, scale = (
        along(values, quantization.axis, array.ndim)
        for values in (quantization.zero_points, quantization.scales)
    )
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray((array.astype(np.float32) - zero) * scale)


def _ports(tensors: Sequence[int], names: Sequence[str], ports: Sequence[str]) -> dict[int, str]:
    """Map tensors to ports: by name where the runtime kept them all, or else by position."""
    if {names[index] for index in tensors} <= set(ports):
        return {index: names[index] for index in tensors}
    return dict(zip(tensors, ports, strict=True))
