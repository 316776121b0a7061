"""Keeps a folder loadable in transformers.js, which reads from config.json which files to fetch."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

_KEY = "transformers.js_config"


def has_own_settings(folder: Path) -> bool:
    """Say whether a folder's config.json has settings for transformers.js."""
    return _KEY in _config(folder)


def update_config(folder: Path) -> None:
    """Make the settings for transformers.js name the files that this folder holds."""
    config = _config(folder)
    if not isinstance(settings := config.get(_KEY), dict):
        return
    models = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    chunks = {model.name: 1 for model in models if model.with_suffix(".onnx_data").exists()}
    before = json.dumps(settings)
    by_device = settings.get("device_config")
    levels = settings, *(by_device.values() if isinstance(by_device, dict) else ())
    for own in (level for level in levels if isinstance(level, dict)):
        if "use_external_data_format" in own:
            own["use_external_data_format"] = chunks or False
        if "dtype" in own:
            own["dtype"] = "fp32"  # to transformers.js, this means the files without a suffix
    if json.dumps(settings) != before:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def _config(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        if isinstance(config := json.loads((folder / "config.json").read_bytes()), dict):
            return config
    return {}
