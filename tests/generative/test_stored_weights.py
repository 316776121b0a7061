"""Weights in 16 bits are encoded, and a folder's files tell how their weights are held."""

from collections import Counter

import ml_dtypes
import numpy as np
import pytest

from narrowgauge.formats.folder_source import FolderSource, count_stored_weights
from narrowgauge.platforms.encodings import BY_NAME, INT4_BLOCKS
from tests.generative.handmade import (
    KERNELS,
    WORDS,
    logits,
    matrix,
    open_folder,
    relative_error,
    write_encoded,
    write_folder,
)
from tests.generative.support import smallest

FORMATS = ["onnx", "openvino"]
TOKENS = list(range(0, 64, 3))
# As in Optimum's export, one matrix is in float32. `gate` and `up` read one input, after a norm.
FLOAT16 = """g (int64[b,t] input_ids) => (float16[b,t,64] logits) {
    x = Gather(table, input_ids)
    wide = Cast<to=1>(x)  mixed = MatMul(wide, w_mixed)  narrow = Cast<to=10>(mixed)
    normed = LayerNormalization(narrow, scale)
    gate = MatMul(normed, w_gate)  up = MatMul(normed, w_up)  biased = Add(up, bias)
    opened = Sigmoid(gate)  hidden = Mul(opened, biased)
    logits = MatMul(hidden, w_head) }"""
FLOAT16_MATMUL_WEIGHTS = 64 * 64 + 3 * 64 * 96


def float16_folder(folder, format):
    shapes = {"table": (64, 64), "w_gate": (64, 96), "w_up": (64, 96), "w_head": (96, 64)}
    weights = {
        name: matrix(*shape, dtype=np.float16, seed=seed)
        for seed, (name, shape) in enumerate({**shapes, "bias": (96,)}.items())
    }
    weights |= {"w_mixed": matrix(64, 64, seed=9), "scale": np.ones(64, np.float16)}
    return write_folder(folder, FLOAT16, weights, format)


@pytest.mark.parametrize(("format", "encoding", "standard_operators"), KERNELS)
def test_each_kernel_replaces_float16_matrices(tmp_path, format, encoding, standard_operators):
    model = float16_folder(tmp_path / "model", format)
    source = open_folder(model)
    written = write_encoded(source, BY_NAME[encoding], tmp_path / "out", standard_operators, True)

    found, expected = logits(written, TOKENS), logits(model, TOKENS)
    assert found.dtype == expected.dtype == np.float16
    assert 0 < relative_error(found, expected) < (0.25 if "int4" in encoding else 0.05)
    counts = count_stored_weights(written, source.layout)
    assert counts.matmuls == {encoding: FLOAT16_MATMUL_WEIGHTS}
    assert counts.embeddings == {"int8-blocks": 64 * 64}
    obstacles = {stored.obstacle for stored in FolderSource(written, source.layout).stored_matrices}
    assert obstacles == {"it is already quantized"}


@pytest.mark.parametrize("format", FORMATS)
def test_a_float16_folder_is_searched(tmp_path, format):
    model = float16_folder(tmp_path / "model", format)
    text = " ".join(np.random.default_rng(0).choice(WORDS, 2000))
    result = smallest(model, [text], tmp_path / "out", metric="kl", threshold=100)
    counts = count_stored_weights(result.output, open_folder(model).layout)
    assert counts.matmuls == {"int4-blocks": FLOAT16_MATMUL_WEIGHTS}


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_weights_that_are_only_stored_in_16_bits_are_encoded_and_tied(tmp_path, dtype):
    graph = """g (int64[b,t] input_ids) => (float[b,t,64] logits) {
        wide = Cast<to=1>(table)  x = Gather(wide, input_ids)
        turned = Transpose(wide)  logits = MatMul(x, turned) }"""
    model = write_folder(tmp_path / "model", graph, {"table": matrix(64, 32, dtype=dtype)})
    source = open_folder(model)
    assert count_stored_weights(model, source.layout).matmuls == {np.dtype(dtype).name: 64 * 32}

    text = " ".join(np.random.default_rng(0).choice(WORDS, 2000))
    written = smallest(model, [text], tmp_path / "out", metric="kl", threshold=100).output
    counts = count_stored_weights(written, source.layout)
    assert (counts.matmuls, counts.embeddings) == ({"int4-blocks": 2048}, {"int4-tied": 2048})
    assert relative_error(logits(written, TOKENS), logits(model, TOKENS)) < 0.25


AWKWARD = """g (int64[b,t] input_ids) => (float[b,t,64] logits) {
    x = Gather(table, input_ids)
    narrow = MatMul(x, w_narrow)  widened = MatMul(narrow, w_widened)
    top = ReduceMax<keepdims=0>(input_ids)  which = Mod(top, two)
    expert = Gather(w_stack, which)  stacked = MatMul(widened, expert)
    decompressed = DequantizeLinear(w_integers, step)  quantized = MatMul(stacked, decompressed)
    is_odd = Cast<to=9>(which)
    chosen = If(is_odd) <
        then_branch = odd () => (float[b,t,64] inner) { inner = MatMul(quantized, w_inner) },
        else_branch = even () => (float[b,t,64] same) { same = Relu(quantized) }>
    logits = MatMul(chosen, w_head) }"""


@pytest.mark.parametrize("format", FORMATS)
def test_matrices_that_cannot_be_encoded_are_listed_and_counted(tmp_path, format):
    weights = {
        "table": matrix(64, 32),
        "w_narrow": matrix(32, 4),
        "w_widened": matrix(4, 48),
        "w_stack": matrix(2, 48, 16),
        "w_integers": np.arange(16 * 64).reshape(16, 64).astype(np.uint8),
        "w_inner": matrix(64, 64, seed=1),
        "w_head": matrix(64, 64),
        "two": np.int64(2),
        "step": np.float32(0.01),
    }
    source = open_folder(write_folder(tmp_path / "model", AWKWARD, weights, format))
    listed = [(stored.size, stored.storage, stored.obstacle) for stored in source.stored_matrices]
    expected = [
        (64 * 32, "float32", None),
        (32 * 4, "float32", "it is too narrow"),
        (4 * 48, "float32", "it is too narrow"),
        (2 * 48 * 16, "float32", "it is a stack of matrices"),
        (16 * 64, "uint8", "it is already quantized"),
        (64 * 64, "float32", "it is inside a branch or a loop"),
        (64 * 64, "float32", None),
    ]
    assert Counter(listed) == Counter(expected)

    text = " ".join(np.random.default_rng(0).choice(WORDS, 2000))
    written = smallest(source.root, [text], tmp_path / "out", metric="kl", threshold=100).output
    assert count_stored_weights(written, source.layout).matmuls == {
        "float32": 32 * 4 + 4 * 48 + 2 * 48 * 16 + 64 * 64,
        "uint8": 16 * 64,
        INT4_BLOCKS.name: 64 * 64,
    }


def test_a_product_in_bfloat16_is_listed_but_not_offered(tmp_path):
    graph = """g (int64[b,t] input_ids) => (bfloat16[b,t,64] logits) {
        x = Gather(table, input_ids)  logits = MatMul(x, head) }"""
    weights = {"table": matrix(64, 32), "head": matrix(32, 64)}
    weights = {name: values.astype(ml_dtypes.bfloat16) for name, values in weights.items()}
    source = open_folder(write_folder(tmp_path / "model", graph, weights))
    assert source.sites == []
    obstacles = [stored.obstacle for stored in source.stored_matrices]
    assert obstacles == ["there is no integer form of this use of bfloat16"] * 2


def test_an_embedding_inside_a_branch_is_encoded_without_a_probe(tmp_path):
    graph = """g (int64[b,t] input_ids) => (float[b,t,64] logits) {
        top = ReduceMax<keepdims=0>(input_ids)  is_any = Cast<to=9>(top)
        x = If(is_any) <
            then_branch = a () => (float[b,t,32] rows) { rows = Gather(table, input_ids) },
            else_branch = b () => (float[b,t,32] same) { same = Gather(table, input_ids) }>
        logits = MatMul(x, head) }"""
    weights = {"table": matrix(64, 32), "head": matrix(32, 64)}
    model = write_folder(tmp_path / "model", graph, weights)
    text = " ".join(np.random.default_rng(0).choice(WORDS, 2000))
    written = smallest(model, [text], tmp_path / "out", metric="kl", threshold=100).output
    counts = count_stored_weights(written, open_folder(model).layout)
    assert counts.embeddings == {"int4-blocks": 64 * 32}
