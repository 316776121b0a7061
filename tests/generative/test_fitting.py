"""The engine for folders beats plain rounding: GPTQ, AWQ, SmoothQuant and the search."""

import numpy as np
import onnxruntime
import pytest
from scipy.special import log_softmax

import narrowgauge
from narrowgauge.calibration.moves.encodings import ENCODINGS, Encodings, EncodingTable
from narrowgauge.platforms.encodings import (
    FLOAT,
    INT4_BLOCKS,
    INT8_BLOCKS,
    INT8_DYNAMIC,
    INT8_PER_TOKEN,
)
from narrowgauge.quantize.folder_plan import MatrixPlan, encode
from narrowgauge.quantize.matrix_fitting import InputMoments, MatrixFitter
from tests.calibrate.support import kernel, normal
from tests.support import toy_decoder

WIDTH = 128
WEIGHTS = kernel(96, WIDTH)


def correlated(seed):
    """Activations whose channels are equal in size, but lie near a plane of 16 dimensions."""
    signal = normal(32, 64, 16, seed=seed) @ normal(16, WIDTH, seed=9) / 4
    return signal + normal(32, 64, WIDTH, seed=seed + 1) / 10


def with_outliers(seed):
    """Independent channels, of which four are 30 times as large as the rest."""
    return normal(32, 64, WIDTH, seed=seed) * np.where(np.arange(WIDTH) % 32, 1, 30).astype("f")


def fitted(activations, encoding, quickly=False):
    moments = InputMoments(WIDTH)
    for sample in activations:
        moments.add(sample)
    (plan,), _ = MatrixFitter([WEIGHTS], moments).fit(encoding, quickly)
    return plan


def gain_over_rounding(plan, encoding, unseen):
    """Return the squared output error of rounding to nearest ÷ that of the plan."""

    def error(matrix_plan):
        encoded = encode(WEIGHTS, matrix_plan)
        inputs = unseen / (1 if encoded.smoothing is None else encoded.smoothing)
        if encoding.activations:
            axes = -1 if encoding.activations == "token" else (-2, -1)
            step = np.abs(inputs).max(axis=axes, keepdims=True) / 127
            inputs = np.rint(inputs / step) * step
        weights = encoded.integers * np.repeat(encoded.scales, matrix_plan.block, axis=1)
        return np.mean((inputs @ weights.T - unseen @ WEIGHTS.T) ** 2)

    return error(MatrixPlan(encoding=encoding.name, block=plan.block)) / error(plan)


def test_gptq_beats_rounding_to_nearest_on_unseen_inputs():
    with_gptq, without = (fitted(correlated(3), INT4_BLOCKS, quickly) for quickly in (False, True))
    assert gain_over_rounding(with_gptq, INT4_BLOCKS, correlated(5)) > 4
    assert gain_over_rounding(without, INT4_BLOCKS, correlated(5)) < 1.3


@pytest.mark.parametrize("encoding", [INT4_BLOCKS, INT8_PER_TOKEN, INT8_DYNAMIC])
def test_scaling_the_outlier_channels_beats_rounding_to_nearest(encoding):
    plan = fitted(with_outliers(3), encoding, quickly=True)
    assert plan.smoothing[::32].min() > 2 * np.median(plan.smoothing)
    assert gain_over_rounding(plan, encoding, with_outliers(5)) > 2.5


def test_the_first_mixture_is_the_cheapest_within_the_error():
    columns = [ENCODINGS.index(encoding) for encoding in (FLOAT, INT8_BLOCKS, INT4_BLOCKS)]
    cost, error = np.ones((3, len(ENCODINGS))), np.full((3, len(ENCODINGS)), np.inf)
    cost[:, columns] = np.array([1, 0.5, 0.25]) / 3
    error[:, columns] = [[0, 0.001, 0.002], [0, 0.001, 0.5], [0, 0.5, 5]]
    move = Encodings(EncodingTable(cost, error, np.zeros_like(cost)), first_guess=0.01)
    assert move.picks(move.start) == columns[::-1]
    assert move.error(move.start) == pytest.approx(0.003)


def test_the_search_finds_a_model_that_one_encoding_everywhere_cannot_match(tmp_path):
    """The side branch holds most of the weights, and hardly affects the logits."""
    body = """e = Gather(table, input_ids)  h = MatMul(e, up)  r = Relu(h)
        wide = MatMul(r, expand)  s = Relu(wide)  side = MatMul(s, shrink)  sum = Add(r, side)
        logits = MatMul(sum, down)"""
    side = {"expand": kernel(1024, 64).T.copy(), "shrink": kernel(64, 1024).T / 100}
    model = toy_decoder.write_decoder(tmp_path / "float", body=body, **side)
    (text := tmp_path / "text.txt").write_text(toy_decoder.prose(6000))
    options = {"objective": "size", "isolate": False, "timing_iterations": 1, **toy_decoder.SHORT}
    options |= {"metric": "kl", "threshold": 0.002}
    searched = narrowgauge.calibrate(model, text, output=tmp_path / "searched", **options)
    uniform = narrowgauge.calibrate(model, text, output=tmp_path / "int8", search=False, **options)
    assert searched.verdict == "met"
    assert searched.size < 0.9 * uniform.size

    def log_probabilities(folder):
        tokens = np.arange(64)[None]
        feed = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
        return log_softmax(
            onnxruntime.InferenceSession(folder / "model.onnx").run(None, feed)[0], -1
        )

    expected, quantized = log_probabilities(model), log_probabilities(searched.output)
    assert (np.exp(expected) * (expected - quantized)).sum(axis=-1).mean() < 0.002
    precisions = [layer.precision for layer in searched.layers]
    assert sum("int4" in precision for precision in precisions) == 2
