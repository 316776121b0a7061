"""Builds generative folders from a few lines of ONNX, with a vocabulary of 64 words."""

import json

import numpy as np
import onnx
from tokenizers import Tokenizer, models, pre_tokenizers

from narrowgauge.formats.folder import find_layout, names_in
from narrowgauge.formats.folder_source import FolderSource
from narrowgauge.platforms.encodings import INT8_BLOCKS
from narrowgauge.quantize.folder_plan import FolderPlan, MatrixPlan
from tests.support import needs

WORDS = [f"w{number}" for number in range(64)]


def matrix(*shape, dtype=np.float32, seed=0):
    return (np.random.default_rng([seed, *shape]).normal(size=shape) / 8).astype(dtype)


def write_folder(folder, graph, weights, format="onnx"):
    """Write a folder whose nodes are named after their outputs. An IR keeps its float types."""
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}')
    for name, values in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(values), name))
    for node in model.graph.node:
        node.name = node.output[0]
    folder.mkdir()
    if format == "onnx":
        onnx.save(model, folder / "model.onnx")
    else:
        openvino = needs.module("openvino")
        converted = openvino.Core().read_model(model.SerializeToString())
        openvino.save_model(converted, folder / "openvino_model.xml", compress_to_fp16=False)
    tokenizer = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, WORDS[0]))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"architectures": ["LlamaForCausalLM"], "vocab_size": len(WORDS)}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def open_folder(folder):
    return FolderSource(folder, find_layout(names_in(folder)))


def write_encoded(source, encoding, folder, standard_operators=False, smooths=False):
    """Write the model with every MatMul in one encoding, and its embeddings in 8 bits."""
    layers = {}
    for site in source.sites:
        own = INT8_BLOCKS if site.is_embedding else encoding
        smoothing = np.linspace(0.5, 2, site.width, dtype=np.float32) if smooths else None
        plan = MatrixPlan(encoding=own.name, block=own.block_for(site.width), smoothing=smoothing)
        layers |= {member.name: plan for member in site.matrices}
    plan = FolderPlan(
        folder_sha256=source.sha256,
        rewrites=(),
        standard_operators=standard_operators,
        layers=layers,
    )
    source.write(plan, folder)
    return folder


def logits(folder, tokens):
    """Run a folder's model in its stock runtime."""
    inputs = {"input_ids": np.array([tokens], np.int64)}
    if (folder / "model.onnx").exists():
        session = needs.module("onnxruntime").InferenceSession(folder / "model.onnx")
        return session.run(["logits"], inputs)[0]
    settings = {"INFERENCE_PRECISION_HINT": "f32"}
    core = needs.module("openvino").Core()
    return core.compile_model(folder / "openvino_model.xml", "CPU", settings)(inputs)["logits"]


def relative_error(found, expected):
    difference = found.astype(np.float32) - expected
    return np.linalg.norm(difference) / np.linalg.norm(expected.astype(np.float32))


# The format, the encoding and whether only standard operators are allowed.
KERNELS = [
    ("onnx", "int4-blocks", False),
    ("onnx", "int8-blocks", False),
    ("onnx", "int8-dynamic", False),
    ("onnx", "int8-dynamic", True),
    ("onnx", "int8-per-token", False),
    ("onnx", "int8-per-token", True),
    ("openvino", "int4-blocks", False),
    ("openvino", "int8-channels", False),
]
