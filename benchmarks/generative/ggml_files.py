"""Writes a checkpoint for llama.cpp or whisper.cpp, whose packages lack their converters."""

import json
import re
import struct
from pathlib import Path

import gguf
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from transformers import WhisperFeatureExtractor

_WHISPER_NAMES = {
    "^model\\.": "",
    "layers": "blocks",
    "self_attn_layer_norm": "attn_ln",
    "encoder_attn_layer_norm": "cross_attn_ln",
    "self_attn": "attn",
    "encoder_attn": "cross_attn",
    **{f"{short}_proj": name for short, name in zip("qkv", ("query", "key", "value"), strict=True)},
    "out_proj": "out",
    "fc1": "mlp.0",
    "fc2": "mlp.2",
    "final_layer_norm": "mlp_ln",
    "encoder.layer_norm": "encoder.ln_post",
    "decoder.layer_norm": "decoder.ln",
    "embed_positions.weight": "positional_embedding",
    "embed_tokens": "token_embedding",
}
_WHISPER_SIZES = (
    *("vocab_size", "max_source_positions", "d_model", "encoder_attention_heads", "encoder_layers"),
    *("max_target_positions", "d_model", "decoder_attention_heads", "decoder_layers"),
    "num_mel_bins",
)
_FILE_TYPES = {"F16": 1, "Q4_0": 2002, "Q8_0": 2007}


def _checkpoint(repository):
    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    tensors = load_file(hf_hub_download(repository, "model.safetensors"))
    return config, {name: tensor.float().numpy() for name, tensor in tensors.items()}


def write_llama(repository, path):
    """Write float32 weights and no vocabulary, since the benchmark gives tokens."""
    config, tensors = _checkpoint(repository)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, weights in tensors.items():
        if count := heads.get(name.split(".")[-2]):  # it rotates neighbours, and not halves
            halves = weights.reshape(count, 2, -1, weights.shape[1])
            weights = halves.swapaxes(1, 2).reshape(weights.shape)
        writer.add_tensor(names.get_name(name, try_suffixes=[".weight"]), weights)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_whisper(repository, path, kind):
    """Write the matrices in this type. The tokens' texts are only placeholders."""
    config, tensors = _checkpoint(repository)
    filters = WhisperFeatureExtractor.from_pretrained(repository).mel_filters.T.astype("f")
    words = [b" " if number == 220 else b"t%d" % number for number in range(50257)]

    def integers(*numbers):
        return struct.pack(f"{len(numbers)}i", *numbers)

    parts = [b"lmgg", integers(*map(config.get, _WHISPER_SIZES), _FILE_TYPES[kind])]
    parts += [integers(*filters.shape), filters.tobytes(), integers(len(words))]
    parts += [integers(len(word)) + word for word in words]
    for name, weights in tensors.items():
        for pattern, other in _WHISPER_NAMES.items():
            name = re.sub(pattern, other, name)
        own = {2: kind, 3: "F16"}.get(weights.ndim if name.endswith("weight") else 1, "F32")
        weights = weights[:, None] if re.search("conv..bias", name) else weights
        stored = gguf.GGMLQuantizationType[own]
        parts += [integers(weights.ndim, len(name), stored, *weights.shape[::-1]), name.encode()]
        parts.append(gguf.quantize(weights, stored).tobytes())
    path.write_bytes(b"".join(parts))
