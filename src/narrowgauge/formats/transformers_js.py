"""Keeps a folder loadable in transformers.js, which reads from config.json which files to fetch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

_KEY = "transformers.js_config"
QUANTIZED = "_quantized"
"""In a browser, transformers.js loads the files with this suffix unless it is told otherwise."""


def default_name(file: str) -> str:
    """Return the path within a folder from which a browser loads this model file."""
    return f"onnx/{Path(file).stem.removesuffix(QUANTIZED)}{QUANTIZED}.onnx"


def update_config(folder: Path) -> None:
    """Make the settings for transformers.js name the files that this folder holds."""
    config = _config(folder)
    before, has_suffix = json.dumps(config), any(folder.glob(f"onnx/*{QUANTIZED}.onnx"))
    if has_suffix and config:  # under Node and on WebGPU, the default is another
        config[_KEY] = {**config.get(_KEY, {}), "dtype": "q8"}
    if not isinstance(settings := config.get(_KEY), dict):
        return
    models = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    chunks = {model.name: 1 for model in models if model.with_suffix(".onnx_data").exists()}
    by_device = settings.get("device_config")
    levels = settings, *(by_device.values() if isinstance(by_device, dict) else ())
    for own in (level for level in levels if isinstance(level, dict)):
        if "use_external_data_format" in own:
            own["use_external_data_format"] = chunks or False
        if "dtype" in own:
            own["dtype"] = "q8" if has_suffix else "fp32"  # these only name the files' suffix
    if json.dumps(config) != before:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _config(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(config := json.loads((folder / "config.json").read_bytes()), dict):
            return config
    return {}
