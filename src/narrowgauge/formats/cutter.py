"""Makes many cuts of one model, which is read only once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from narrowgauge.files import PathLike
from narrowgauge.formats.detection import SUFFIXES, detect
from narrowgauge.formats.limits import reading
from narrowgauge.graph import Graph
from narrowgauge.graph.cut import Cut


@dataclass(frozen=True)
class Cutter:
    """An open model. `cut` gives a part in the format's own terms, and `save` writes that."""

    graph: Graph
    suffix: str
    files: Collection[Path]
    cut: Callable[[Cut], Any]
    save: Callable[[Any, Path], None]

    def write(self, cut: Cut, file: Path) -> None:
        self.save(self.cut(cut), file)


def open_cutter(path: Path, weights: PathLike | None = None, external: bool = True) -> Cutter:
    """Open a model for cutting.

    An ONNX cut keeps its weights beside it if the model does, or if `external` is set.
    """
    format = detect(path)
    with reading(path):
        if format == "onnx":
            return _onnx(path, external)
        return _openvino(path, weights) if format == "openvino" else _tflite(path, SUFFIXES[format])


def _onnx(path: Path, external: bool) -> Cutter:
    from narrowgauge.formats.onnx import cut, read, save, weights

    model = read.load_model(path)
    read.infer_shapes(model)
    graph = read.graph_of(model)
    beside = weights.external_files(model)
    write = partial(save.save_model, external=external or bool(beside))
    files = {path, *map(Path, beside)}
    return Cutter(graph, ".onnx", files, cut.cutting(model, graph), write)


def _openvino(path: Path, weights: PathLike | None) -> Cutter:
    from narrowgauge.formats.openvino import cut, document, read

    source = document.load_document(path, weights)
    graph = read.graph_of(source)
    return Cutter(graph, ".xml", source.files, cut.cutting(source, graph), document.save_document)


def _tflite(path: Path, suffix: str) -> Cutter:
    from narrowgauge.formats.tflite import cut, document, read

    source = document.load_document(path)
    graph = read.graph_of(source)
    return Cutter(graph, suffix, source.files, cut.cutting(source, graph), document.save_document)
