"""What runs in Optimum's environment: exporting tiny models, and using the folders that result.

It answers one line of JSON with another, since its imports take longer than any of its jobs.
"""

import json
import os
import string
import sys
import traceback
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END, TURN = "<|endoftext|>", "<|turn|>"
WHISPER = ["<|startoftranscript|>", "<|en|>", "<|de|>", "<|transcribe|>"]
TEMPLATE = (
    "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}{{ eos_token }}\n"
    "{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
TASKS = {
    "llama": "text-generation",
    "gpt2": "text-generation",
    "t5": "text2text-generation",
    "whisper": "automatic-speech-recognition",
}


def _tokenizer(text, is_chat):
    trained, marks = Tokenizer(models.BPE()), [END, TURN, *WHISPER]
    trained.pre_tokenizer, trained.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    how = {"vocab_size": 400, "initial_alphabet": [*string.ascii_lowercase, "\n"]}
    trained.train_from_iterator([text], trainers.BpeTrainer(special_tokens=marks, **how))
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=trained,
        eos_token=END,
        pad_token=END,
        chat_template=TEMPLATE if is_chat else None,
    )


def _model(kind):
    marks = {"vocab_size": 400, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    if kind == "llama":
        sizes = {"hidden_size": 64, "intermediate_size": 128, "max_position_embeddings": 160}
        counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        rest = {"tie_word_embeddings": True, "initializer_range": 0.12}
        return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, **counts, **rest, **marks))
    if kind == "gpt2":
        sizes = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 160}
        return hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, initializer_range=0.12, **marks))
    if kind == "t5":
        sizes = {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
        rest = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
        config = hf.T5Config(**sizes, **rest, decoder_start_token_id=0, **marks)
        model = hf.T5ForConditionalGeneration(config)
        model.lm_head.weight.data *= 0.15
        return model
    sizes = {"layers": 1, "attention_heads": 4, "ffn_dim": 128}
    sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in sizes.items()}
    rest = {"max_target_positions": 40, "decoder_start_token_id": 2, "begin_suppress_tokens": None}
    config = hf.WhisperConfig(d_model=64, init_std=0.12, **sizes, **rest, **marks)
    model = hf.WhisperForConditionalGeneration(config)
    model.generation_config = hf.GenerationConfig(
        decoder_start_token_id=2,
        eos_token_id=0,
        pad_token_id=0,
        is_multilingual=True,
        lang_to_id={"<|en|>": 3, "<|de|>": 4},
        task_to_id={"transcribe": 5},
        no_timestamps_token_id=399,  # any later token would be a timestamp
        suppress_tokens=[1, 2, 3, 4, 5, 399],
        max_length=40,
    )
    return model


def export(kind, format, folder, text, cache=True):
    torch.manual_seed(0)
    model, task = _model(kind).eval(), TASKS[kind] + "-with-past" * cache
    # The others stay equal, as they do in some real models, and the exporter stores them once.
    for vector in [each for each in model.parameters() if each.ndim == 1][::3]:
        vector.data += 0.2 * torch.randn_like(vector)
    model.config.architectures = [type(model).__name__]
    if format == "onnx":
        from optimum.exporters.onnx import onnx_export_from_model

        onnx_export_from_model(model, folder, task=task, do_validation=False)
    else:
        from optimum.exporters.openvino import export_from_model
        from optimum.intel import OVConfig

        # Optimum cannot give T5 a state, so its decoder comes as two files.
        how = {"ov_config": OVConfig(dtype="fp32"), "stateful": cache and kind != "t5"}
        export_from_model(model, folder, task=task, **how)
    _tokenizer(text, kind == "llama").save_pretrained(folder)
    if kind == "whisper":
        hf.WhisperFeatureExtractor().save_pretrained(folder)


def _load(folder, **options):
    config = hf.AutoConfig.from_pretrained(folder)
    kind = {"t5": "Seq2SeqLM", "whisper": "SpeechSeq2Seq"}.get(config.model_type, "CausalLM")
    if any(Path(folder).glob("*.xml")):
        from optimum import intel

        options["ov_config"] = {"INFERENCE_PRECISION_HINT": "f32"}
        return getattr(intel, f"OVModelFor{kind}").from_pretrained(folder, **options)
    from optimum import onnxruntime

    return getattr(onnxruntime, f"ORTModelFor{kind}").from_pretrained(folder, **options)


def _tokenizer_in(folder):
    return hf.PreTrainedTokenizerFast.from_pretrained(folder, padding_side="left")


def generate(folder, inputs, tokens=6, **options):
    """From texts or from clips at 16 kHz, as one batch: greedy replies, and their first logits."""
    model, tokenizer = _load(folder, **options), _tokenizer_in(folder)
    if model.config.model_type == "whisper":
        import soundfile

        sounds = [soundfile.read(each, dtype="float32")[0] for each in inputs]
        extract = hf.WhisperFeatureExtractor.from_pretrained(folder)
        fed = extract(sounds, sampling_rate=16000, return_tensors="pt")
    else:
        fed = tokenizer(inputs, padding=True, return_tensors="pt", return_token_type_ids=False)
    how = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    found = model.generate(**fed, max_new_tokens=tokens, **how)
    replies = found.sequences[:, -len(found.logits) :]
    return {
        "texts": tokenizer.batch_decode(replies, skip_special_tokens=True),
        "logits": np.stack([each.numpy() for each in found.logits], axis=1).tolist(),
    }


def perplexity(folder, text, window):
    model, tokens = _load(folder), _tokenizer_in(folder)(text, return_tensors="pt").input_ids
    losses = []
    for each in (e for e in tokens.split(window, dim=1) if e.numel() > window // 2):
        positions = torch.arange(each.numel())[None]
        logits = model(each, torch.ones_like(each), position_ids=positions).logits
        losses += torch.nn.functional.cross_entropy(logits[0, :-1], each[0, 1:], reduction="none")
    return float(np.exp(np.mean(losses)))


def chat_tokens(folder, messages, awaits_reply):
    return _tokenizer_in(folder).apply_chat_template(messages, add_generation_prompt=awaits_reply)


def _bert(kind, folder, text, **settings):
    """Save a tiny BERT with a tokenizer, as transformers does."""
    torch.manual_seed(0)
    Path(folder).mkdir()
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted(set(text.split()))]
    (vocabulary := Path(folder, "vocab.txt")).write_text("\n".join(words))
    hf.BertTokenizerFast(vocabulary).save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    sizes |= {"num_hidden_layers": 2, "initializer_range": 0.1, "max_position_embeddings": 64}
    kind(hf.BertConfig(vocab_size=len(words), **sizes, **settings)).save_pretrained(folder)


def save_embedder(folder, text, pooling, backend):
    """Save a model with every usual module, a prompt and a short length."""
    from sentence_transformers import SentenceTransformer, models

    _bert(hf.BertModel, plain := f"{folder}-plain", text)
    modules = [
        models.Transformer(plain, max_seq_length=12),
        models.Pooling(64, pooling, include_prompt=False),
        models.Dense(64, 48),
        models.Normalize(),
    ]
    prompts = {"prompts": {"query": text[:9] + " "}, "default_prompt_name": "query"}
    SentenceTransformer(modules=modules, **prompts).save_pretrained(folder)
    if backend != "torch":
        SentenceTransformer(folder, backend=backend).save_pretrained(folder)


def embed(folder, texts, backend):
    from sentence_transformers import SentenceTransformer

    exact = {"ov_config": {"INFERENCE_PRECISION_HINT": "f32"}} if backend == "openvino" else {}
    options = {} if backend == "torch" else {"export": False, **exact}
    model = SentenceTransformer(folder, backend=backend, model_kwargs=options)
    return model.encode(texts, batch_size=1).tolist()


def save_reranker(folder, text):
    from sentence_transformers import CrossEncoder

    _bert(hf.BertForSequenceClassification, plain := f"{folder}-plain", text, num_labels=1)
    CrossEncoder(plain, backend="onnx").save_pretrained(folder)


def rerank(folder, pairs):
    from sentence_transformers import CrossEncoder

    model = CrossEncoder(folder, backend="onnx", model_kwargs={"export": False})
    return model.predict(pairs, batch_size=1).tolist()


def save_language_model(folder, text):
    torch.manual_seed(0)
    _model("llama").save_pretrained(folder)
    _tokenizer(text, is_chat=True).save_pretrained(folder)


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # libraries print too
    for line in sys.stdin:
        name, arguments, options = json.loads(line)
        try:
            answer = {"result": globals()[name](*arguments, **options)}
        except Exception:
            answer = {"error": traceback.format_exc()}
        print(json.dumps(answer), file=answers, flush=True)
