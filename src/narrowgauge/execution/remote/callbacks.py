"""All that a device can make its client do: build a few records, and read the models that it got.

A runtime's adapter needs a format's code for some jobs, and is lent those functions in its
LoadOptions. A device lacks that code, so there each of them is a callback to the client.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge import errors
from narrowgauge.device.cold_start import ColdStart
from narrowgauge.device.wire import name_of
from narrowgauge.execution import lending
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
    name_of(record): record
    for record in (
        *(ColdStart, Cpu, Cut, Device, Divergence, Kernel, Phases, Port, Quantization, Settings),
        *(Sketch, Disturbance, Timing, WarmUp, RefusalError, errors.DataError),
        *(errors.InternalError, errors.ModelError, errors.OptionError),
    )
}
"""The types that a device's answer may hold, beside plain data."""


class Callbacks:
    """The functions that a device may call here. Each takes only models that were sent to it."""

    def __init__(self, as_file: Callable[[bytes], object]) -> None:
        """`as_file` gives what stands for a whole model's bytes, which the device may have."""
        self._piece: Piece | None = None
        self._by_name: dict[str, Callable[..., Any]] = {
            "read_graph": lambda model, weights: _without_weights(
                lending.read_graph(model, weights)
            ),
            "translate_circle": lambda model: as_file(lending.translate_circle(model)),
            "open_pieces": self._open_pieces,
            "lacks_names": lending.lacks_names,
            "edit_onnx": lambda *arguments: as_file(lending.edit_onnx(*arguments)),
            "read_profile": lending.read_profile,
        }

    def name_of(self, function: object) -> str | None:
        """Return the name of the callback that stands for this function on a device, if any."""
        if function is self._piece:
            return "piece"
        return next((name for name in self._by_name if function is getattr(lending, name)), None)

    def call(self, name: str, arguments: tuple[Any, ...]) -> Any:
        """Run a callback. Raise LookupError for any other name, or for a file that was not sent."""
        if name == "piece" and self._piece:
            return self._piece(*arguments)
        # Only a path that was sent arrives as a Path. Any other would be a string.
        files = arguments if name == "read_graph" else arguments[:1]
        if not (
            isinstance(files[0], Path) and all(isinstance(file, Path | None) for file in files)
        ):
            raise LookupError(name)
        return self._by_name[name](*arguments)

    def _open_pieces(self, model: Path) -> tuple[Graph, Piece]:
        graph, self._piece = lending.open_pieces(model)
        return _without_weights(graph), self._piece


def _without_weights(graph: Graph) -> Graph:
    """Return the graph without its weights and its operators' options, which a device needs not."""
    subgraphs = (
        replace(
            subgraph,
            tensors=tuple(
                replace(tensor, buffer=np.zeros(0) if tensor.is_constant else None)
                for tensor in subgraph.tensors
            ),
            operators=tuple(replace(operator, options={}) for operator in subgraph.operators),
        )
        for subgraph in graph.subgraphs
    )
    return replace(graph, subgraphs=tuple(subgraphs), metadata={})
