"""Tells a model's format from its first bytes."""

import re
from pathlib import Path
from typing import Literal, TypeAlias

from narrowgauge import checkpoints
from narrowgauge.errors import ModelError
from narrowgauge.files import PathLike, locate
from narrowgauge.formats.limits import check_file_size, reading

Format: TypeAlias = Literal["onnx", "tflite", "circle", "openvino"]

TITLES = {"onnx": "ONNX", "tflite": "TFLite", "circle": "circle", "openvino": "OpenVINO IR"}
SUFFIXES = {"onnx": ".onnx", "tflite": ".tflite", "circle": ".circle", "openvino": ".xml"}

_HEAD_BYTES = 4096
# A protobuf has no magic number, but writers begin with the lowest field, ir_version.
_ONNX_START = re.compile(rb"\x08[\x01-\x7f][\x12\x1a\x22\x28\x32\x3a\x42]")
_XML_START = re.compile(rb"(\xef\xbb\xbf)?\s*<|\xff\xfe<\x00|\xfe\xff\x00<")
_NOT_MODELS = {
    rb"(?is)\s*(<!doctype html|<html)": "a web page. Download the raw file, not its page",
    rb"PK\x03\x04|\x80[\x02-\x05]": (
        "an archive or a checkpoint. Unpack it, or export the model to ONNX or TFLite"
    ),
    rb"\x1f\x8b": "compressed with gzip. Unpack it first",
    rb"(?s).{4}ORTM": "in ONNX Runtime's own format. Use the ONNX file that it was made from",
}


def detect(path: PathLike) -> Format:
    """Detect the format from the content. A suffix that names another format is an error."""
    path = locate(path, "model")
    head = checked_head(path)
    detected = _recognise(head)
    if detected is None and head and checkpoints.is_checkpoint(path.name):
        raise ModelError(f"{path} is a PyTorch checkpoint. {checkpoints.export_steps(path)}")
    for pattern, what in _NOT_MODELS.items():
        if detected in (None, "openvino") and re.match(pattern, head):
            raise ModelError(f"{path} is not a model that can be read: it is {what}.")
    claimed = next((name for name, end in SUFFIXES.items() if end == path.suffix.lower()), None)
    if detected is None:
        raise ModelError(_unrecognised(path, claimed))
    if claimed not in (None, detected):
        raise ModelError(
            f"{path} is named like {TITLES[claimed]} but holds {TITLES[detected]}. "
            f"Rename it to {path.with_suffix(SUFFIXES[detected]).name}."
        )
    check_file_size(path, detected)
    return detected


def checked_head(path: Path) -> bytes:
    """Read a file's first bytes. Refuse a placeholder, such as a Git LFS pointer."""
    if not path.is_file():
        raise ModelError(f"{path} is not a regular file. Save the model to a file first.")
    with reading(path), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    if head.startswith(b"version https://git-lfs"):
        raise ModelError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull`.")
    return head


def _recognise(head: bytes) -> Format | None:
    """Name the format that starts with these bytes, or return None."""
    if head[4:8] == b"TFL3":
        return "tflite"
    if head[4:8] == b"CIR0":
        return "circle"
    if head[4:10] == b'\0\0\0\0{"':  # safetensors, which starts with a length of any value
        return None
    if _XML_START.match(head):
        return "openvino"
    return "onnx" if _ONNX_START.match(head) else None


def _unrecognised(path: Path, claimed: str | None) -> str:
    """Explain why a file is not a model, and what to do."""
    if path.stat().st_size == 0:
        return f"{path} is empty. Export or download it again."
    if claimed:
        return f"{path} is corrupt, or is not {TITLES[claimed]}. Export or download it again."
    if path.suffix.lower() == ".bin" and path.with_suffix(".xml").exists():
        return f"{path} holds only weights. Name {path.with_suffix('.xml')} instead."
    return f"{path} is not an ONNX, TFLite, circle or OpenVINO IR model. Export it to one of them."
