"""In a mixture of experts, an expert may get few tokens or none."""

import numpy as np
import pytest

from narrowgauge.calibration.generative.fitting import Choices, Fitting
from narrowgauge.calibration.generative.offers import Sites
from narrowgauge.formats.folder_source import Site
from narrowgauge.formats.generative import Matrix
from narrowgauge.measure.generation import DECODER, TimedRequest
from narrowgauge.platforms.encodings import BY_NAME, INT4_BLOCKS, INT8_CHANNELS, INT8_PER_TOKEN
from narrowgauge.quantize.folder_plan import MatrixPlan, encode
from narrowgauge.quantize.matrix_fitting import InputMoments, MatrixFitter, output_error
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

ROUTED = 7
"""The expert gets this token, and no other."""
# `gate` and `up` read one input, so they are written as one product and a split.
EXPERT = """g (int64[b,t] input_ids) => (float[b,t,64] logits) {
    x = Gather(table, input_ids)
    is_routed = Equal(input_ids, routed)  found = NonZero(is_routed)  places = Transpose(found)
    rows = GatherND(x, places)
    gate = MatMul(rows, w_gate)  up = MatMul(rows, w_up)  answers = Add(gate, up)
    hidden = ScatterND(x, places, answers)
    logits = MatMul(hidden, w_head) }"""


def expert_folder(folder, format="onnx"):
    names = ("table", "w_gate", "w_up", "w_head")
    weights = {name: matrix(64, 64, seed=seed) for seed, name in enumerate(names)}
    return write_folder(folder, EXPERT, {**weights, "routed": np.int64(ROUTED)}, format)


def text_of(words):
    return [" ".join(np.random.default_rng(0).choice(words, 3000))]


@pytest.mark.parametrize("format", ["onnx", "openvino"])
@pytest.mark.parametrize("search", [True, False])
@pytest.mark.parametrize("is_reached", [True, False])
def test_an_expert_is_quantized_only_if_a_sample_reaches_it(tmp_path, format, search, is_reached):
    words = WORDS if is_reached else WORDS[ROUTED + 1 :]
    model = expert_folder(tmp_path / "model", format)
    result = smallest(model, text_of(words), tmp_path / "out", threshold=100, search=search)
    in_float = {layer.name for layer in result.layers if layer.precision == "float"}
    assert in_float == (set() if is_reached else {"gate", "up"})


def test_an_expert_that_the_probes_miss_does_not_count_as_free(tmp_path, monkeypatch):
    estimate, estimates = Fitting.errors, []

    def without_the_experts_token(fitting, passages, stop):
        others = [passage for passage in passages if ROUTED not in passage.tokens]
        estimates.extend(estimate(fitting, others, stop))
        return estimates

    monkeypatch.setattr(Fitting, "errors", without_the_experts_token)
    smallest(expert_folder(tmp_path / "model"), text_of(WORDS), tmp_path / "out", threshold=100)
    embedding, expert, head = (errors[INT4_BLOCKS] for errors in estimates)
    assert 0 < min(embedding, head) <= expert <= max(embedding, head)


@pytest.mark.parametrize(("format", "encoding", "standard_operators"), KERNELS)
def test_each_kernel_runs_with_and_without_tokens(tmp_path, format, encoding, standard_operators):
    model = expert_folder(tmp_path / "model", format)
    source = open_folder(model)
    written = write_encoded(source, BY_NAME[encoding], tmp_path / "out", standard_operators, True)
    for tokens in ([1, 2, 3], [ROUTED, 2, ROUTED]):
        assert 0 < relative_error(logits(written, tokens), logits(model, tokens)) < 0.25


@pytest.mark.parametrize("encoding", [INT4_BLOCKS, INT8_CHANNELS, INT8_PER_TOKEN])
def test_a_fit_to_two_rows_is_no_worse_on_others_than_plain_rounding(encoding):
    inputs = np.random.default_rng(0).laplace(size=(514, 128)).astype(np.float32)
    seen, unseen, weights = inputs[:2], inputs[2:], matrix(96, 128)
    moments = InputMoments(128)
    for sample in (seen[:0], seen, np.zeros((100, 128), np.float32)):
        moments.add(sample)
    assert (moments.rows, moments.rows_read) == (2, 102)

    (fitted,), _ = MatrixFitter([weights], moments).fit(encoding)
    assert fitted.smoothing is None
    # Both get the same scales, which keep pairs of 8-bit weights from saturating.
    plain = MatrixPlan(encoding=encoding.name, block=fitted.block, scales=fitted.scales)
    fitted_error, plain_error = (
        np.mean(output_error(unseen, weights, encode(weights, plan)) ** 2)
        for plan in (fitted, plain)
    )
    assert fitted_error < 1.01 * plain_error


def test_an_expert_works_on_its_share_of_the_tokens_and_cross_attention_only_once():
    def site(reads_encoder_states=False):
        return Site(DECODER, (Matrix("", "", matrix(16, 16), 0, False, reads_encoder_states),))

    # The encoder's input is as long as the decoder's, so the rows alone do not tell them apart.
    sites = [site(), site(), site(reads_encoder_states=True)]
    choices = [Choices({}, {}, rows) for rows in (1, 0.25, 1)]
    work = Sites(sites, choices).work(TimedRequest(None, (1,) * 100, 100))
    np.testing.assert_allclose(work[:, 1], np.array([100, 25, 100]) / 225)
    np.testing.assert_allclose(work[:, 2], [0.8, 0.2, 0])
