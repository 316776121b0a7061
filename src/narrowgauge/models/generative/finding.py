"""Recognises a generative model's folder, on disk or on the Hugging Face Hub."""

import os
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from narrowgauge import checkpoints, hub
from narrowgauge.data.generation_config import GENAI_CONFIG, read_settings
from narrowgauge.errors import ModelError
from narrowgauge.files import PathLike
from narrowgauge.formats.folder import Layout, find_layout, lacking, names_in
from narrowgauge.formats.folder_source import FolderSource
from narrowgauge.measure.generation import DECODER, ENCODER

_CAUSAL = ("ForCausalLM", "LMHeadModel")


def find_folder(model: PathLike, runtime: str | None, as_file: bool = False) -> FolderSource | None:
    """Open the generative model that a folder or a repository holds, if that is what was named.

    `as_file` says that the call treats it as one file, as a repository's only model can be.
    """
    root: Path | None = Path(model).expanduser()
    wanted = "openvino" if runtime == "openvino" else "onnx"
    if (address := os.fspath(model)).startswith(hub.PREFIX):
        root = None if as_file else _fetched(address.rstrip("/"), wanted)
    names = names_in(root) if root and root.is_dir() else []
    if root is None or (layout := find_layout(names, wanted)) is None:
        if missing := lacking(names):
            raise ModelError(
                f"The folder {model} lacks {missing}. Export the whole model again, or name one "
                "model file inside it."
            )
        return None
    source = FolderSource(root, layout)
    ports = source.parts[layout.routes[0][DECODER]].port_names
    has_kv_cache = "beam_idx" in ports or any(port.startswith("past_key_values") for port in ports)
    is_decoder = "logits" in ports and (
        has_kv_cache or _may_generate(layout, lambda: root / "config.json")
    )
    return source if is_decoder else None


def _may_generate(layout: Layout, config: Callable[[], Path]) -> bool:
    if GENAI_CONFIG in layout.companions:
        return True
    kinds = read_settings(config()).get("architectures", ())
    return ENCODER in layout.parts or any(str(kind).endswith(_CAUSAL) for kind in kinds)


def _fetched(address: str, wanted: str) -> Path | None:
    """Download a repository's generative model, or return None if it holds none."""

    def choose(names: list[str]) -> list[str]:
        layout = find_layout(names, wanted)
        if not layout or not _may_generate(
            layout, lambda: hub.fetch_file(f"{address}/config.json")
        ):
            return []
        weights = (name.removesuffix(".xml") + ".bin" for name in layout.parts.values())
        own = (name for name in layout.companions if "/" not in name)
        return [*layout.parts.values(), *(weight for weight in weights if weight in names), *own]

    if PurePosixPath(address).suffix.lower() in checkpoints.MODEL_SUFFIXES:
        return None
    return hub.fetch_chosen(address, choose)
