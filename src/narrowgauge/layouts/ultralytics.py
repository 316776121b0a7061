"""Reads the metadata of an Ultralytics export: in ONNX, in TFLite, or beside OpenVINO IR."""

import ast
import zipfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import yaml

from narrowgauge import formats
from narrowgauge.data.text_files import MOST_YAML_BYTES, parse_json, read_yaml
from narrowgauge.errors import ModelError
from narrowgauge.layouts.conventions import Conventions
from narrowgauge.measure.roles import OutputRole
from narrowgauge.measure.yolo_heads import TASKS, YoloHead

_OLDER_ATTACHMENTS = ("temp_meta.txt", "TFLITE_ULTRALYTICS_METADATA.json")


def read(model: Path) -> Conventions | None:
    """Read a model's metadata, if Ultralytics exported it."""
    metadata = _metadata(model)
    if metadata.get("author") != "Ultralytics" and metadata.get("task") not in TASKS:
        return None
    conventions = _conventions(metadata, model)
    return replace(conventions, beside_ir={"metadata.yaml": yaml.safe_dump(dict(metadata))})


def _conventions(metadata: Mapping[str, Any], model: Path) -> Conventions:
    task = metadata.get("task")
    try:
        names, size = _value(metadata.get("names")) or {}, _value(metadata.get("imgsz"))
        class_names = tuple(map(str, names.values() if isinstance(names, dict) else names))
        height, width = (size, size) if isinstance(size, int) else size or (0, 0)
        count, numbers = _value(metadata.get("kpt_shape")) or (0, 0)
        has_nms = (_value(metadata.get("args")) or {}).get("nms")
        is_listed = bool(_value(metadata.get("end2end")) or has_nms)
        head = YoloHead(str(task), len(class_names), is_listed, (int(count), int(numbers)))
        image_size = (int(height), int(width)) if height else None
    except (ValueError, TypeError, SyntaxError, AttributeError) as cause:
        raise ModelError(
            f"The Ultralytics metadata of {model} is damaged ({cause}). Export the model again."
        ) from cause
    if task == "classify":
        return Conventions("crop,scale=255", image_size, class_names, first_role=OutputRole.CLASSES)
    if metadata.get("head") == "RTDETRDecoder":  # it has no letterbox, and a head of its own
        return Conventions("unit,opencv", image_size, class_names)
    return Conventions("yolo", image_size, class_names, head=head if task in TASKS else None)


def _metadata(model: Path) -> Mapping[str, Any]:
    """Read the metadata from where this format keeps it."""
    format = formats.detect(model)
    if format == "onnx":
        return formats.onnx_metadata(model)
    if format == "openvino":
        file = model.with_name("metadata.yaml")
        metadata = read_yaml(file) if file.is_file() else {}
    else:
        metadata = _attached(model)
    return metadata if isinstance(metadata, dict) else {}


def _attached(model: Path) -> Any:
    """Read the metadata in the zip archive at the end of a TFLite file."""
    with suppress(zipfile.BadZipFile, ValueError, SyntaxError), zipfile.ZipFile(model) as archive:
        for name in {"metadata.json", *_OLDER_ATTACHMENTS}.intersection(archive.namelist()):
            with archive.open(name) as member:
                text = member.read(MOST_YAML_BYTES).decode()
            return ast.literal_eval(text) if text.startswith("{'") else parse_json(text, model)
    return None


def _value(stored: Any) -> Any:
    """Parse a value that ONNX's metadata holds as the text of a Python literal."""
    return ast.literal_eval(stored) if isinstance(stored, str) else stored
