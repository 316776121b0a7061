"""Exports a tiny float16 Llama and a tiny Qwen3-MoE in both formats, in Optimum's environment.

The arguments are the folder to write them into, and a text file to train their tokenizer on.
"""

import sys
from pathlib import Path

import torch
import transformers as hf
from in_optimum import _model, _tokenizer
from optimum.exporters.onnx import onnx_export_from_model
from optimum.exporters.openvino import export_from_model
from optimum.intel import OVConfig

TASK = "text-generation-with-past"


def mixture_of_experts():
    sizes = {"hidden_size": 64, "head_dim": 16, "moe_intermediate_size": 32, "vocab_size": 400}
    counts = {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    experts = {"num_experts": 8, "num_experts_per_tok": 2}
    rest = {"max_position_embeddings": 160, "initializer_range": 0.12, "eos_token_id": 0}
    return hf.Qwen3MoeForCausalLM(hf.Qwen3MoeConfig(**sizes, **counts, **experts, **rest))


def export(variant, format, folder, text):
    torch.manual_seed(0)
    is_float16 = variant == "float16"
    model = (_model("llama") if is_float16 else mixture_of_experts()).eval()
    model.config.architectures = [type(model).__name__]
    if format == "onnx":
        model = model.half() if is_float16 else model
        onnx_export_from_model(model, folder, task=TASK, do_validation=False)
    else:
        config = OVConfig(dtype="fp16" if is_float16 else "fp32")
        export_from_model(model, folder, task=TASK, ov_config=config)
    _tokenizer(text, False).save_pretrained(folder)


if __name__ == "__main__":
    root, text_file = map(Path, sys.argv[1:])
    for variant in ("float16", "experts"):
        for format in ("onnx", "openvino"):
            export(variant, format, root / f"{variant}-{format}", text_file.read_text())
