"""Writes ONNX files."""

from pathlib import Path

import onnx_ir as ir

from narrowgauge.formats.onnx.weights import external_files, stored_tensors

_INSIDE_LIMIT = 2**31 - 2**26  # bytes of weights; a protobuf cannot pass 2 GB
_SMALLEST_EXTERNAL = 1024  # runtimes infer shapes only from constants inside the file


def save_model(model: ir.Model, path: Path, external: bool = False, data: str = "") -> None:
    """Save a model. Weights go to `data` or `<name>.data` if asked, or if they are too large."""
    external = (
        external
        or sum(tensor_protocol.nbytes for tensor_protocol in stored_tensors(model)) > _INSIDE_LIMIT
    )
    if not external and external_files(model):
        ir.external_data.load_to_model(model)
        external = bool(external_files(model))
    ir.save(
        model,
        path,
        format="protobuf",
        external_data=(data or f"{path.name}.data") if external else None,
        size_threshold_bytes=_SMALLEST_EXTERNAL,
        convert_attributes=True,
    )
