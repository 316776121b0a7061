"""A language model's folder that needs no exporter: it looks at its last token only."""

import json

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers

from tests.support.tiny_models import onnx_model

WORDS = [f"w{number}" for number in range(64)]
SHORT = {"max_length": 32, "prompt_length": 8, "reply_length": 2, "threads": 1}
PLAIN = "e = Gather(table, input_ids)  h = MatMul(e, up)  r = Relu(h)  logits = MatMul(r, down)"


def write_decoder(folder, seed=0, body=PLAIN, width=64, edit=lambda weights: None, **more):
    random = np.random.default_rng(seed)
    weights = {
        "table": random.normal(size=(64, width)),
        "up": random.normal(size=(width, width)) / width**0.5,
        "down": 2 * random.normal(size=(width, 64)) / width**0.5,
    }
    edit(weights)
    weights = {name: values.astype("f") for name, values in weights.items()} | more
    ports = "(int64[b,t] input_ids, int64[b,t] attention_mask) => (float[b,t,64] logits)"
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(onnx_model(f"g {ports} {{ {body} }}", weights), folder / "model.onnx")
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": 64, "eos_token_id": 0}
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({w: n for n, w in enumerate(WORDS)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))
    return folder


def prose(count=3000, seed=0, words=slice(1, None)):
    return " ".join(np.random.default_rng(seed).choice(WORDS[words], count))
