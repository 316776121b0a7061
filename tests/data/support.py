"""Ports, images and a way to read everything."""

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

from narrowgauge.graph.tensor import Port
from tests.measure.helpers import identity_model
from tests.support.opening import open_samples


def port(*shape, name="x", dtype="float32", quantization=None):
    return Port(name, np.dtype(dtype), shape, quantization)


def read_all(data, ports=None, model=None, **options):
    with open_samples(data, ports or [port(None, 3, 8, 8)], model, **options) as samples:
        return list(samples.read(range(len(samples))))


def noise(height=12, width=20, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def save_images(folder, *names, height=12, width=20):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(noise(height, width, seed)).save(folder / name)
    return folder


def word_model(folder):
    """The path of a model that has a five-word tokenizer beside it."""
    words = ["[UNK]", "[PAD]", "good", "bad", "very"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return identity_model(folder / "model.onnx", [1])


def labels_of(data, ports=None, **options):
    return {each.name: each.label for each in read_all(data, ports, preprocess="raw", **options)}
