"""All that a device can make its client do: build a few records, and read the models sent."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge import errors, formats
from narrowgauge.execution.remote.wire import name_of
from narrowgauge.graph import Graph, Port, Quantization
from narrowgauge.graph.cut import Cut
from narrowgauge.measure.disturbance import Disturbance
from narrowgauge.measure.divergence import Divergence, Sketch
from narrowgauge.measure.generation import Phases
from narrowgauge.measure.timing import Timing, WarmUp
from narrowgauge.platforms.cpu import Cpu
from narrowgauge.runtimes.contract import Device, Kernel, Piece, Settings
from narrowgauge.runtimes.failures import RefusalError

RECORDS: Mapping[str, Callable[..., Any]] = {
    name_of(each): each
    for each in (
        *(Cpu, Cut, Device, Divergence, Kernel, Phases, Port, Quantization, Settings, Sketch),
        *(Disturbance, Timing, WarmUp, RefusalError, errors.DataError, errors.InternalError),
        *(errors.ModelError, errors.OptionError),
    )
}

_TFLITE = "narrowgauge.formats.tflite"


class Services:
    """The parts of the adapters that need a format's code, which a device lacks."""

    def __init__(self, as_file: Callable[[bytes], object]) -> None:
        """`as_file` gives what stands for a whole model's bytes, which the device may have."""
        self._as_file = as_file
        self._piece: Piece | None = None

    def perform(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """A model is always named by a Path, which can only be one that was sent."""
        if name == f"{__name__}:piece" and self._piece:
            return self._piece(*arguments)
        files = arguments if name == name_of(formats.load) else arguments[:1]
        if not (isinstance(files[0], Path) and all(isinstance(e, Path | None) for e in files)):
            raise LookupError(name)
        if name == name_of(formats.load):
            return _outline(formats.load(*arguments))
        if name.startswith(_TFLITE):
            return self._for_tflite(name.removeprefix(_TFLITE), *arguments)
        from narrowgauge.runtimes.onnxruntime import editing, profile

        if name == name_of(editing.edited):
            return self._as_file(editing.edited(*arguments))
        functions: list[Callable[..., Any]] = [editing.lacks_names, profile.kernels]
        return {name_of(each): each for each in functions}[name](*arguments)

    def _for_tflite(self, name: str, model: Path) -> Any:
        from narrowgauge.formats.tflite import circle, cut

        if name == ".circle:to_tflite":
            return self._as_file(circle.to_tflite(model))
        graph, self._piece = cut.open_pieces(model)
        return _outline(graph), piece


def piece() -> None:
    """Only its name is sent, by which a device asks for a piece of the model that it has open."""


def _outline(graph: Graph) -> Graph:
    """Without the weights and the options."""
    subgraphs = (
        replace(
            each,
            tensors=tuple(
                replace(e, buffer=np.zeros(0) if e.is_constant else None) for e in each.tensors
            ),
            operators=tuple(replace(operator, options={}) for operator in each.operators),
        )
        for each in graph.subgraphs
    )
    return replace(graph, subgraphs=tuple(subgraphs), metadata={})
