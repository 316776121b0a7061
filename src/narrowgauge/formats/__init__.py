"""Reads and cuts each file format, and applies a Plan to it. It is internal.

A format's code is imported only when a file needs it.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from narrowgauge.delivery import Delivery, Origin, Output
from narrowgauge.errors import OptionError
from narrowgauge.files import PathLike, locate, sha256_of
from narrowgauge.formats.cutter import open_cutter
from narrowgauge.formats.detection import SUFFIXES, TITLES, Format, detect
from narrowgauge.formats.limits import reading
from narrowgauge.formats.sizing import InputShapes
from narrowgauge.graph import Graph
from narrowgauge.graph.cut import Cut

__all__ = ["SUFFIXES", "Format", "detect", "extract", "load"]


def load(
    path: PathLike, weights: PathLike | None = None, input_shapes: InputShapes = None
) -> Graph:
    """Read a model of any format as a Graph.

    `weights` is an IR's .bin. `input_shapes` settle the tensors' open dimensions.
    """
    path, format = _identify(path, weights)
    with reading(path):
        if format == "onnx":
            from narrowgauge.formats.onnx import read as onnx

            return onnx.read_graph(path, input_shapes)
        if format == "openvino":
            from narrowgauge.formats.openvino import document as ir_document
            from narrowgauge.formats.openvino import read as ir_read

            return ir_read.graph_of(ir_document.load_document(path, weights), input_shapes)
        from narrowgauge.formats.tflite import document, read

        return read.graph_of(document.load_document(path), input_shapes)


def extract(
    path: PathLike,
    choose: Callable[[Graph], Cut],
    output: Path,
    weights: PathLike | None = None,
    delivery: Delivery | None = None,
) -> Cut:
    """Write the part that `choose` picks from the model's Graph, in the model's own format.

    Without a `delivery` the output is a scratch file, which is simply written.
    """
    path, format = _identify(path, weights)
    suffix, wanted = output.suffix.lower(), SUFFIXES[format]
    if suffix != wanted and (suffix in SUFFIXES.values() or format == "openvino"):
        raise OptionError(
            f"A cut keeps the model's format, {TITLES[format]}. End the output's name in {wanted}."
        )
    cutter = open_cutter(path, weights, external=False)
    with reading(path):
        cut = choose(cutter.graph)
        part = cutter.cut(cut)
        if delivery is None:
            cutter.save(part, output)
        else:
            delivery.protect(cutter.files)
            origin = Origin("extract", sha256_of(*cutter.files))
            delivery.deliver(Output(output, origin), partial(cutter.save, part))
    return cut


def _identify(path: PathLike, weights: PathLike | None) -> tuple[Path, Format]:
    """Locate a model and detect its format. Refuse a weights file for any format but IR."""
    path = locate(path, "model")
    format = detect(path)
    if weights is not None and format != "openvino":
        raise OptionError(
            f"Only OpenVINO IR takes a weights file, and {path} is {TITLES[format]}. Leave it out."
        )
    return path, format


def onnx_metadata(path: Path) -> dict[str, str]:
    """Read an ONNX file's own metadata, without parsing its graph."""
    from narrowgauge.formats.onnx import wire

    with reading(path), path.open("rb") as file:
        return wire.metadata_in(file, path.stat().st_size)
