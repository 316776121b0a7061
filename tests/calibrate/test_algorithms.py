"""Ranges, rounding and statistics, against brute force."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from narrowgauge.platforms.onnxruntime import CPU
from narrowgauge.platforms.table import Precision
from narrowgauge.quantize import integers, ranges, weights
from narrowgauge.quantize.network import Layer, Role, Weights
from narrowgauge.quantize.statistics import Observer, accumulate, describe
from narrowgauge.quantize.weights import WeightJob, plan_weights
from tests.calibrate.support import kernel, normal


def gathered(samples, watch=None, mask=None):
    statistics = {}
    for sample in samples:
        accumulate(statistics, {"t": [sample]}, {"t": watch or Observer()}, mask)
    return statistics["t"]


def rounding_error(values, span):
    chosen = ranges.scale_for(span, CPU)
    stored = np.clip(np.rint(values / chosen.scale) + chosen.zero_point, 0, 255)
    return np.mean(((stored - chosen.zero_point) * chosen.scale - values) ** 2)


def test_least_error_is_near_the_best_range_by_brute_force():
    values = np.abs(np.random.default_rng(0).laplace(size=(100, 4000))).astype(np.float32)
    best = min(rounding_error(values, (0, high)) for high in np.linspace(6, values.max(), 20))
    seen = gathered(values)
    assert rounding_error(values, ranges.least_error(seen)) < 1.05 * best
    assert ranges.min_max(seen) == (0, values.max())


def test_least_error_leaves_room_where_few_samples_differ_much():
    sizes = np.exp(0.5 * normal(400, 1))
    values = np.abs(normal(400, 2000, seed=3)) * sizes
    errors = [
        [rounding_error(values, method(gathered(few))) for few in values.reshape(20, 20, -1)]
        for method in (ranges.least_error, ranges.min_max)
    ]
    assert np.mean(errors[0]) < 0.8 * np.mean(errors[1])


def test_percentiles_agree_with_numpy():
    values = normal(100, 4000)
    expected = np.percentile(values, [0.1, 99.9])
    np.testing.assert_allclose(ranges.percentile(gathered(values), 99.9), expected, rtol=0.07)


@given(st.floats(-1e30, 1e30), st.floats(0, 1e30))
def test_every_range_gets_a_scale_that_holds_zero(low, width):
    chosen = ranges.scale_for((low, low + width), CPU)
    assert 0 < chosen.scale < np.inf
    assert 0 <= chosen.zero_point <= 255


def test_statistics_do_not_depend_on_the_order():
    samples, watch = normal(12, 1, 6, 5, 5), Observer(1, covariance=True)
    forward, backward = gathered(samples, watch), gathered(samples[::-1], watch)
    rows = np.moveaxis(samples, 2, -1).reshape(-1, 6)
    np.testing.assert_array_equal(forward.counts, backward.counts)
    for seen in (forward.channels, backward.channels):
        np.testing.assert_array_equal(seen.high, rows.max(axis=0))
        np.testing.assert_allclose(seen.mean, rows.mean(axis=0), atol=1e-6)
        np.testing.assert_allclose(seen.products()[0], rows.T @ rows, atol=1e-3)


def test_padding_counts_toward_the_extremes_alone():
    tokens = normal(1, 6, 4)
    tokens[:, 2:] = 50
    seen = gathered([tokens], Observer(-1), np.array([[1, 1, 0, 0, 0, 0]]))
    assert seen.high == 50
    np.testing.assert_allclose(seen.channels.mean, tokens[0, :2].mean(axis=0), atol=1e-6)


def product_error(inputs, precision, **recovery):
    matrix = kernel(48, 64)
    weights = Weights("w", matrix.shape, 0, 1, lambda: matrix)
    bias = np.zeros(48, np.float32)
    layer = Layer("fc", "Gemm", Role.WEIGHTED, ("x",), ("y",), weights=weights, bias=bias)
    job = WeightJob(
        precision, False, None, False, **{"correct_bias": False, "compensate": False} | recovery
    )
    channels = gathered(inputs[:2000].reshape(10, -1, 64), Observer(-1, covariance=True)).channels
    chosen = plan_weights(layer, job, {}, channels)
    stored = integers.nearest(matrix[:, None], chosen.weight_scales, precision)
    stored = stored + (0 if chosen.rounding_offsets is None else chosen.rounding_offsets)
    restored = (stored * integers.weight_steps(chosen.weight_scales, 64))[:, 0]
    return np.mean((inputs[2000:] @ (restored - matrix).T + chosen.bias) ** 2)


@pytest.mark.parametrize("precision", [Precision.INT8_WEIGHTS, Precision.INT4_WEIGHTS])
def test_compensated_rounding_halves_the_error_on_correlated_inputs(precision):
    inputs = normal(3000, 8) @ normal(8, 64, seed=4) + 0.3 * normal(3000, 64, seed=5)
    plain = product_error(inputs, precision)
    assert product_error(inputs, precision, compensate=True) < plain / 2


def test_bias_correction_removes_the_error_of_an_offset():
    inputs = normal(3000, 64) + 5
    plain = product_error(inputs, Precision.INT8_WEIGHTS)
    assert product_error(inputs, Precision.INT8_WEIGHTS, correct_bias=True) < plain / 10


@pytest.mark.parametrize("inputs", [3, 8])
def test_limited_pairs_cannot_saturate_16_bits(inputs):
    stored = np.random.default_rng(0).integers(-127, 128, (20, 4, inputs)).astype(np.int8)
    rows = weights.within_pair_limit(stored).reshape(20, -1).astype(int)
    sums = (rows[:, :-1] + rows[:, 1:])[:, :: 1 if inputs % 2 else 2]
    assert 30_000 < 255 * np.abs(sums).max() < 2**15


def test_a_wide_activation_is_not_taken_for_a_mask():
    assert not ranges.is_masked(describe(-np.abs(normal(4000)) * 5000))
    assert ranges.is_masked(describe(np.where(normal(4000) > 0, normal(4000, seed=2), -1e4)))


def test_the_runner_up_is_each_channels_second_largest_peak():
    samples = normal(9, 1, 5, 6)
    expected = np.sort(np.abs(samples).max(axis=2)[:, 0], axis=0)[-2]
    np.testing.assert_array_equal(gathered(samples, Observer(-1)).channels.runner_up, expected)


def test_bias_correction_removes_the_drift_of_values_that_crowd_within_a_step():
    inputs, matrix = 0.3 + 0.05 * normal(600, 64), kernel(48, 64)
    weights = Weights("w", matrix.shape, 0, 1, lambda: matrix)
    bias = np.zeros(48, np.float32)
    layer = Layer("fc", "Gemm", Role.WEIGHTED, ("x",), ("y",), weights=weights, bias=bias)
    channels = gathered(inputs[:400].reshape(20, -1, 64), Observer(-1)).channels
    job = WeightJob(Precision.INT8, False, 1.0, False, correct_bias=True, compensate=False)
    error = (np.rint(inputs[400:]) - inputs[400:]) @ matrix.T
    corrected = error + plan_weights(layer, job, {}, channels).bias
    assert np.mean(corrected**2) < np.mean(error**2) / 10
