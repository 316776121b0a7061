"""For check_install: the named package makes a small model, and narrowgauge calibrates it."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import narrowgauge

os.environ.update(
    HF_HUB_OFFLINE="1", YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(Path.cwd())
)

RANDOM = np.random.default_rng(0)
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *(f"w{number}" for number in range(200))]
TEXTS = [" ".join(RANDOM.choice(WORDS[5:], 6)) for _ in range(40)]


def calibrate(model, data, **options):
    result = narrowgauge.calibrate(model, data, search=False, output="out.onnx", **options)
    assert result.integer_share > 0, result.summary


def exported(checkpoint):
    """Run the command that narrowgauge prints for it, and give that command's words."""
    try:
        narrowgauge.inspect(checkpoint)
    except narrowgauge.ModelError as error:
        command = shlex.split(str(error).splitlines()[-1])
    subprocess.run(command, check=True)
    return command


def save_tokenizer(folder):
    from transformers import BertTokenizerFast

    Path(folder).mkdir()
    Path(folder, "vocab.txt").write_text("\n".join(WORDS))
    BertTokenizerFast.from_pretrained(folder).save_pretrained(folder)


def save_bert(folder):
    from transformers import BertConfig, BertForSequenceClassification

    save_tokenizer(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(WORDS), num_hidden_layers=1, **sizes)
    BertForSequenceClassification(config).save_pretrained(folder)


def beside_transformers():
    save_tokenizer("words")
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 17]> '
        "g (int64[N, 8] input_ids) => (float[N, 256] y) "
        "{ e = Gather (table, input_ids)  f = Flatten (e)  y = MatMul (f, w) }"
    )
    for name, shape in {"table": (len(WORDS), 32), "w": (256, 256)}.items():
        weights = RANDOM.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(model, "words/model.onnx")
    calibrate("words/model.onnx", TEXTS)


def beside_optimum():
    save_bert("classifier")
    calibrate(f"{exported('classifier/model.safetensors')[-1]}/model.onnx", TEXTS, max_length=8)


def beside_sentence_transformers():
    from sentence_transformers import SentenceTransformer

    save_bert("encoder")
    encoder = SentenceTransformer("encoder")
    assert encoder.encode(TEXTS).shape == (len(TEXTS), 64)
    calibrate(encoder[0].auto_model, TEXTS, tokenizer="encoder", max_length=8)


def beside_ultralytics():
    from ultralytics import YOLO

    YOLO("yolo11n-cls.yaml").save("yolo.pt")
    exported("yolo.pt")
    images = [Image.fromarray(RANDOM.integers(0, 256, (48, 64, 3), np.uint8)) for _ in range(8)]
    calibrate("yolo.onnx", images, preprocess="yolo")


JOBS = {
    "transformers": beside_transformers,
    "optimum-onnx": beside_optimum,
    "sentence-transformers": beside_sentence_transformers,
    "ultralytics": beside_ultralytics,
}

if __name__ == "__main__":
    assert "site-packages" in narrowgauge.__file__
    JOBS[sys.argv[1]]()
