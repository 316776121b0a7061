"""The formats' code that a runtime's adapter is lent, since it may not import it.

Each function imports its format when it is first called, because that is slow.
"""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from narrowgauge import formats
from narrowgauge.graph import Graph
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Piece


def with_lent_code(format: str, options: LoadOptions) -> LoadOptions:
    """Return the options with the functions that an adapter may need for a model of this format."""
    options = replace(options, read_graph=read_graph)
    if format == "onnx":
        return replace(options, lacks_names=lacks_names, edit=edit_onnx, read_profile=read_profile)
    if format == "openvino":
        return options
    translate = translate_circle if format == "circle" else None
    return replace(options, open_pieces=open_pieces, translate=translate)


def read_graph(model: Path, weights: Path | None) -> Graph:
    """Read a model in any format."""
    return formats.load(model, weights)


def translate_circle(model: Path) -> bytes:
    """Return a circle model as TFLite."""
    from narrowgauge.formats.tflite import circle

    return circle.to_tflite(model)


def open_pieces(model: Path) -> tuple[Graph, Piece]:
    """Read a TFLite or circle model, so that its operators can be cut out one by one."""
    from narrowgauge.formats.tflite import cut

    return cut.open_pieces(model)


def lacks_names(model: Path) -> bool:
    """Say whether some of an ONNX model's nodes have no name of their own."""
    from narrowgauge.runtimes.onnxruntime import editing

    return editing.lacks_names(model)


def edit_onnx(
    model: Path,
    shapes: Mapping[str, tuple[int, ...]],
    devices: Mapping[str, str] | None,
    same_noise: bool,
) -> bytes:
    """Return an ONNX model with every node named, and with these shapes, devices and noise."""
    from narrowgauge.runtimes.onnxruntime import editing

    return editing.edited(model, shapes, devices, same_noise)


def read_profile(model: Path, trace: bytes, optimized: bytes) -> list[Kernel]:
    """Trace the kernels in ONNX Runtime's profile back to the model's nodes."""
    from narrowgauge.runtimes.onnxruntime import profile

    return profile.kernels(model, trace, optimized)
