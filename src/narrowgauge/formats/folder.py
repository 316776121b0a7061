"""Finds the files that make up a generative model, by the names that Optimum gives them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from narrowgauge.formats.companions import is_companion
from narrowgauge.formats.transformers_js import QUANTIZED
from narrowgauge.measure.generation import DECODER, ENCODER, WITH_PAST

_MERGED, _ALSO_MERGED = "merged", "also-merged"
_CONFIGS = {"config.json", "genai_config.json"}
_NAMES = {
    "onnx": {
        "encoder_model.onnx": ENCODER,
        "decoder_model_merged.onnx": _MERGED,
        "decoder_model.onnx": DECODER,
        "decoder_with_past_model.onnx": WITH_PAST,
        "model.onnx": _MERGED,
    },
    "openvino": {
        "openvino_encoder_model.xml": ENCODER,
        "openvino_decoder_model.xml": DECODER,
        "openvino_decoder_with_past_model.xml": WITH_PAST,
        "openvino_model.xml": _MERGED,
    },
}


@dataclass(frozen=True)
class Layout:
    """The files of a generative model's folder."""

    format: str
    parts: Mapping[str, str]
    """The path of each model file within the folder, by its role."""
    companions: tuple[str, ...]
    """The configs, the tokenizer and the licence."""

    @property
    def routes(self) -> list[dict[str, str]]:
        """List each way to load the model, as the file for each step. Optimum takes the first."""
        encoder = {role: name for role, name in self.parts.items() if role == ENCODER}
        roles = [role for role in (_MERGED, _ALSO_MERGED) if role in self.parts]
        merged = [{**encoder, DECODER: self.parts[role]} for role in roles]
        split = {role: name for role, name in self.parts.items() if role not in roles}
        return [*merged, split] if DECODER in split else merged

    def with_one_merged_decoder(self) -> "Layout":
        """Leave out a model.onnx that lies beside decoder_model_merged.onnx."""
        parts = {role: name for role, name in self.parts.items() if role != _ALSO_MERGED}
        return replace(self, parts=parts)


def find_layout(names: Collection[str], wanted: str | None = None) -> Layout | None:
    """Find a model among a folder's file names. Of two formats, take the `wanted` one."""
    for format in sorted(_NAMES, key=lambda candidate: candidate != wanted):
        for place, suffix in (("", ""), (f"{format}/", ""), (f"{format}/", QUANTIZED)):
            parts: dict[str, str] = {}
            for name, role in _NAMES[format].items():
                if (path := place + name.replace(".", f"{suffix}.")) in names:
                    parts[_ALSO_MERGED if role in parts else role] = path
            if _CONFIGS.intersection(names) and parts.keys() & {DECODER, _MERGED}:
                return Layout(format, parts, tuple(sorted(filter(is_companion, names))))
    return None


def lacking(names: Collection[str]) -> str | None:
    """Name the file that an incomplete export lacks, or return None if this is no export."""
    for known in _NAMES.values():
        if known.keys() & set(names):
            decoder = next(name for name, role in known.items() if role == DECODER)
            return decoder if _CONFIGS.intersection(names) else "config.json"
    return None


def names_in(folder: Path) -> list[str]:
    """List the relative paths of a folder's files, and of those one level down."""
    files = (path for pattern in ("*", "*/*") for path in folder.glob(pattern) if path.is_file())
    return [file.relative_to(folder).as_posix() for file in files]
