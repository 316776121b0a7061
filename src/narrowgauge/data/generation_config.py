"""Reads how a generative model decodes from the configs in its folder."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from narrowgauge.data import pretrained
from narrowgauge.data.decoding import DETECTED, Decoding
from narrowgauge.data.limits import most_tokens
from narrowgauge.data.text_files import read_json
from narrowgauge.errors import ModelError

GENAI_CONFIG = "genai_config.json"

_POSITIONS = ("max_target_positions", "max_position_embeddings", "n_positions", "max_seq_len")
_HEADS = ("num_attention_heads", "n_head", "n_heads", "num_heads", "decoder_attention_heads")
_LARGE_VOCABULARY = 2**18
"""The vocabulary size that is assumed where a config names none."""


def read_settings(file: Path) -> Mapping[str, Any]:
    """Read a JSON file of settings, which are empty if the file is absent."""
    settings = read_json(file) if file.is_file() else {}
    if not isinstance(settings, dict):
        raise ModelError(f"{file} does not hold settings. Use the one saved with the model.")
    return {key: value for key, value in settings.items() if value is not None}


def read_decoding(folder: Path, has_encoder: bool) -> Decoding:
    """Read the settings as transformers does, where the generation config overrides the model's."""
    try:
        settings = {
            **_of_genai(read_settings(folder / GENAI_CONFIG)),
            **_with_class_defaults(read_settings(folder / "config.json")),
            **read_settings(folder / "generation_config.json"),
        }
        vocabulary = _first_number(settings, ["vocab_size"])
        own_positions = _first_number(settings, _POSITIONS) or Decoding.positions
        fitting = most_tokens(vocabulary or _LARGE_VOCABULARY, _first_number(settings, _HEADS))
        return Decoding(
            _start(settings) if has_encoder else (),
            _tokens(settings.get("eos_token_id")),
            _tokens(settings.get("suppress_tokens")),
            _tokens(settings.get("begin_suppress_tokens")),
            _tokens(list(settings.get("lang_to_id", {}).values())),
            min(own_positions, fitting),
            vocabulary,
            is_limited_by_memory=fitting < own_positions,
            head_size=_first_number(settings, ["head_size", "head_dim"]) or 0,
        )
    except (LookupError, TypeError, ValueError, AttributeError) as cause:
        raise ModelError(
            f"Cannot tell from the configs in {folder} how a reply starts and ends ({cause!r}). "
            "Use the config.json and generation_config.json that were exported with the model."
        ) from cause


def _with_class_defaults(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fill in what a config leaves to its class in transformers, or keeps in a nested one."""
    if not (kind := config.get("model_type")) or kind not in pretrained.library().CONFIG_MAPPING:
        return config
    with pretrained.following("config.json", "Use the one that was exported with the model."):
        whole = pretrained.library().CONFIG_MAPPING[kind].from_dict(dict(config))
        filled = {**whole.to_dict(), **whole.get_text_config(decoder=True).to_dict()}
    return {key: value for key, value in filled.items() if value is not None} | dict(config)


def _of_genai(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Translate the config of onnxruntime-genai into transformers' keys."""
    model = config.get("model", {})
    settings = {**model.get("decoder", {}), **model}
    if "context_length" in model:
        settings["max_position_embeddings"] = model["context_length"]
    return settings


def _language_token(named: str, tokens: Mapping[str, int]) -> int:
    """Find Whisper's token for a language, which is given by its code or by its name."""
    code = named.lower().strip("<|>")
    if f"<|{code}|>" not in tokens:
        code = pretrained.library().models.whisper.tokenization_whisper.TO_LANGUAGE_CODE[code]
    return tokens[f"<|{code}|>"]


def _first_number(settings: Mapping[str, Any], keys: Sequence[str]) -> int | None:
    return next((int(settings[key]) for key in keys if key in settings), None)


def _tokens(given: Any) -> tuple[int, ...]:
    return () if given is None else tuple(map(int, given if isinstance(given, list) else [given]))


def _start(settings: Mapping[str, Any]) -> tuple[int, ...]:
    """Build the prompt with which the decoder of an encoder-decoder model starts."""
    first = settings.get("decoder_start_token_id", settings.get("bos_token_id"))
    forced = dict(settings.get("forced_decoder_ids", ()))
    rest = list(_tokens(settings.get("forced_bos_token_id")))
    if "lang_to_id" in settings and settings.get("is_multilingual", True):
        named = settings.get("language")
        language = _language_token(named, settings["lang_to_id"]) if named else forced.get(1)
        asked = settings.get("task", "transcribe" if named else None)
        task = settings.get("task_to_id", {}).get(asked, forced.get(2))
        rest = [DETECTED if language is None else language, *_tokens(task)]
    rest += _tokens(settings.get("no_timestamps_token_id"))
    return tuple(map(int, [first, *(rest or [forced[position] for position in sorted(forced)])]))
