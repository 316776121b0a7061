"""Reads a sentence-transformers folder: its modules, prompts and length, or a CrossEncoder's."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge.checkpoints import folder_around
from narrowgauge.data import pretrained
from narrowgauge.data.generation_config import read_settings
from narrowgauge.data.text_files import read_json
from narrowgauge.data.tokenizing import TextRules
from narrowgauge.errors import ModelError, NarrowgaugeError
from narrowgauge.layouts.conventions import Conventions
from narrowgauge.measure.pooling import ACTIVATIONS, MODES, Dense, Pooling
from narrowgauge.measure.roles import OutputRole

_ADVICE = "Load the model in sentence-transformers, and save it again with `save_pretrained`."
_MODE_FLAGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
"""Each mode's flag in older configs, in the order in which their results are joined."""
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}
_USUAL_BATCH = 32
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")


def read(model: Path) -> Conventions | None:
    """Read the folder around a model, if sentence-transformers saved it."""
    folder = folder_around(model)
    own = _settings(folder / "config_sentence_transformers.json")
    config = _settings(folder / "config.json")
    if own.get("model_type") == "CrossEncoder" or _CROSS_ENCODER_KEYS & set(config):
        is_one_score = len(config.get("id2label", ())) == 1
        return Conventions(
            text_rules=TextRules(_length(folder, config)),
            pairs="joined",
            first_role=OutputRole.SCORE if is_one_score else None,
        )
    if not (listing := folder / "modules.json").is_file():
        return None
    with pretrained.following(listing, _ADVICE):
        prompts = own.get("prompts", {})
        usual = prompts.get(own.get("default_prompt_name"), "")
        document = next(filter(None, map(prompts.get, _DOCUMENT_PROMPTS)), usual)
        transformer = read_settings(folder / "sentence_bert_config.json")
        rules = TextRules(
            int(transformer.get("max_seq_length") or _length(folder, config) or 0) or None,
            usual,
            (prompts.get("query") or usual, document),
            bool(transformer.get("do_lower_case")),
        )
        pooling = _pooling(folder, read_json(listing))
    return Conventions(
        text_rules=rules,
        pairs="separate",
        sorted_batch=_USUAL_BATCH,
        pooling=pooling,
        files=[listing],
    )


def _settings(file: Path) -> Mapping[str, Any]:
    """Read a config, which is empty if it is absent or some other program's."""
    try:
        return read_settings(file)
    except NarrowgaugeError:
        return {}


def _length(folder: Path, config: Mapping[str, Any]) -> int | None:
    """Return the most tokens that both the tokenizer and the model take."""
    limits = (
        _settings(folder / "tokenizer_config.json").get("model_max_length"),
        config.get("max_position_embeddings"),
    )
    return min((int(limit) for limit in limits if limit and limit > 0), default=None)


def _pooling(folder: Path, modules: list[dict[str, str]]) -> Pooling | None:
    """Build the modules that follow the transformer, or return None if one is unknown."""
    pooling: Mapping[str, Any] | None = None
    steps: list[Dense | None] = []
    for module in modules:
        kind, place = module["type"].rpartition(".")[2], folder / module["path"]
        if not place.resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"its module {module['path']} lies outside the folder")
        if kind == "Pooling":
            pooling = read_json(place / "config.json")
        elif kind in ("Dense", "Normalize"):
            steps.append(_dense(place) if kind == "Dense" else None)
        elif kind not in ("Transformer", "Dropout"):
            logging.getLogger(__name__).warning(
                "The module %s is not known, so every token's vector is guarded instead.", kind
            )
            return None
    if pooling is None:
        return None
    flagged = [mode for mode, flag in _MODE_FLAGS.items() if pooling.get(f"pooling_mode_{flag}")]
    modes = np.atleast_1d(pooling.get("pooling_mode") or flagged or "mean").tolist()
    if unknown := set(modes) - set(MODES):
        raise ValueError(f"the pooling mode {unknown.pop()!r} is not known")
    return Pooling(tuple(modes), tuple(steps), bool(pooling.get("include_prompt", True)))


def _dense(place: Path) -> Dense:
    from safetensors.numpy import load_file

    if not (file := place / "model.safetensors").is_file():
        raise ModelError(f"{file} is missing, and weights in a pickle are never read. {_ADVICE}")
    named = read_json(place / "config.json").get("activation_function", "Tanh")
    if (activation := named.rpartition(".")[2]) not in ACTIVATIONS:
        raise ValueError(f"the activation {activation} of {place.name} is not known")
    tensors = {name: value.astype(np.float32) for name, value in load_file(file).items()}
    return Dense(tensors["linear.weight"], tensors.get("linear.bias", np.zeros(1)), activation)
