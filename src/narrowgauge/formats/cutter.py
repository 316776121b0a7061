"""Many cuts of one model, which is read only once."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

from narrowgauge.formats.detection import SUFFIXES, detect
from narrowgauge.formats.limits import reading
from narrowgauge.graph import Graph
from narrowgauge.graph.cut import Cut


@dataclass(frozen=True)
class Cutter:
    graph: Graph
    suffix: str
    files: Collection[Path]
    write: Callable[[Cut, Path], None]


def open_cutter(path: Path, weights: Path | None = None) -> Cutter:
    found = detect(path)
    with reading(path):
        if found == "onnx":
            return _onnx(path)
        return _openvino(path, weights) if found == "openvino" else _tflite(path, SUFFIXES[found])


def _onnx(path: Path) -> Cutter:
    from narrowgauge.formats.onnx import cut, read, save, weights

    model = read.load_model(path)
    read.infer_shapes(model)
    graph = read.graph_of(model)

    def write(part: Cut, file: Path) -> None:
        save.save_model(cut.cut_model(model, graph, part), file, external=True)

    return Cutter(graph, ".onnx", {path, *map(Path, weights.external_files(model))}, write)


def _openvino(path: Path, weights: Path | None) -> Cutter:
    from narrowgauge.formats.openvino import cut, document, read

    source = document.load_document(path, weights)
    graph = read.graph_of(source)

    def write(part: Cut, file: Path) -> None:
        document.save_document(cut.cut_document(source, graph, part), file)

    return Cutter(graph, ".xml", source.files, write)


def _tflite(path: Path, suffix: str) -> Cutter:
    from narrowgauge.formats.tflite import cut, document, read

    source = document.load_document(path)
    graph = read.graph_of(source)

    def write(part: Cut, file: Path) -> None:
        document.save_document(cut.cut_document(source, graph, part), file)

    return Cutter(graph, suffix, source.files, write)
