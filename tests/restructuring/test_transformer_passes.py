"""Each change to a transformer, in each format, against the same change in NumPy."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.moves.catalogue import restructured
from narrowgauge.errors import ModelError
from narrowgauge.passes.blocks import blocks_of
from narrowgauge.passes.merging import merging_sites
from narrowgauge.passes.pruning import Pruning
from tests.restructuring.support import assert_true_shapes, opened, run, transformer_for, written
from tests.support import transformer
from tests.support.bare_runtimes import run_bare
from tests.support.transformer import BLOCKS, CHANNELS, HEADS, NEURONS, WIDTH

X = transformer.samples(3)
VARIANTS = [(".onnx", {}), (".xml", {}), (".tflite", {})]
VARIANTS += [(e, {kind: True}) for kind in ("is_fused", "is_sdpa") for e in (".onnx", ".xml")]
EARLY = ("select-token-early", "select-query-early")


def blocks(source):
    return blocks_of(source.view(), source.network)


def pruned(source, kept):
    """The Prunings, by a block's place, and the weights with zeros to the same effect."""
    w, found = transformer.weights(), {}
    for place, units in kept.items():
        name, width = (f"down{place // 2}", 1) if place % 2 else (f"o{place // 2}", WIDTH)
        rows = [unit * width + each for unit in units for each in range(width)]
        narrow, bias = w[f"w{name}"][rows].T.astype(np.float16), w[f"b{name}"] + 1
        w[f"w{name}"][:], w[f"b{name}"] = 0, bias
        w[f"w{name}"][rows] = narrow.T
        pruning = Pruning(kept=units, weights=narrow if units else None, bias=bias)
        found[blocks(source)[place].name] = pruning
    return found, w


def assert_like_numpy(path, w, tokens=None):
    expected = [transformer.reference(each, w, tokens) for each in X]
    np.testing.assert_allclose(run(path, X), expected, atol=2e-3)
    assert_true_shapes(path)


@pytest.mark.parametrize(("suffix", "variant"), VARIANTS)
def test_neurons_heads_and_whole_blocks_are_removed(tmp_path, suffix, variant):
    source = opened(transformer_for(tmp_path, suffix, **variant), suffix, *EARLY)
    assert [each.units for each in blocks(source)] == [HEADS, NEURONS] * BLOCKS
    kept = {0: (0, 2, 3), 1: tuple(range(1, 90, 2)), 2: (), 3: (), 4: (1,), 5: (5, 7)}
    prunings, w = pruned(source, kept)
    path = written(restructured(source, {"pruned": prunings}), tmp_path, suffix)
    assert_like_numpy(path, w)
    assert (
        sum(
            "softmax" in e.type.lower() or "Attention" in e.type
            for e in narrowgauge.load(path).operators
        )
        == 2
    )


@pytest.mark.parametrize(("suffix", "variant"), VARIANTS)
def test_tokens_are_merged_in_a_batch_and_beside_pruning(tmp_path, suffix, variant):
    source = opened(transformer_for(tmp_path, suffix, **variant), suffix, *EARLY)
    sites = merging_sites(source.view(), blocks(source))
    assert sites == blocks(source)[:-2:2]
    prunings, w = pruned(source, {1: tuple(range(40)), 4: (0, 1)})
    structure = {"pruned": prunings, "tokens": {sites[0].name: 11, sites[1].name: 4}}
    path = written(restructured(source, structure), tmp_path, suffix)
    assert_like_numpy(path, w, {0: 11, 1: 4})


@pytest.mark.parametrize("variant", [{"ending": "all"}, {"ending": "mean"}, {"is_masked": True}])
def test_tokens_stay_where_each_counts_or_has_a_place_in_a_mask(tmp_path, variant):
    source = opened(transformer_for(tmp_path, ".onnx", **variant), ".onnx")
    assert len(blocks(source)) == 2 * BLOCKS
    assert merging_sites(source.view(), blocks(source)) == []


def test_a_pruning_of_another_shape_is_refused(tmp_path):
    source = opened(transformer_for(tmp_path, ".onnx"), ".onnx")
    wrong = Pruning(kept=(HEADS,), weights=np.zeros((CHANNELS, WIDTH)), bias=np.zeros(CHANNELS))
    with pytest.raises(ModelError, match="no block 'o0'"):
        restructured(source, {"pruned": {"o0": wrong}})


@pytest.mark.parametrize(("suffix", "variant"), [e for e in VARIANTS if "is_fused" not in e[1]])
def test_the_last_attention_asks_one_query(tmp_path, suffix, variant):
    source = opened(transformer_for(tmp_path, suffix, **variant), suffix, *EARLY)
    assert source.rewrites[-1] == "select-query-early"
    assert source.view().shape(blocks(source)[-2].attention.query.outputs[0])[1:] == (1, CHANNELS)
    assert_like_numpy(written(source, tmp_path, suffix), transformer.weights())


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize("ending", ["first", "all"])
def test_padding_on_either_side_is_skipped_and_changes_no_real_token(tmp_path, suffix, ending):
    model = transformer_for(tmp_path, suffix, is_masked=True, ending=ending)
    source = opened(model, suffix, *EARLY, "skip-padding")
    assert source.rewrites[-1] == "skip-padding"
    mask = (np.arange(X.shape[1]) < np.array([[5], [16], [9]])).astype(np.int64)
    mask[0] = mask[0, ::-1] if ending == "all" else mask[0]
    inputs, (hidden,) = {"x": X, "attention_mask": mask}, blocks(source)[1].last.inputs
    source.write_probe([hidden], path := tmp_path / f"probe{suffix}")
    found, expected = run_bare(path, inputs), run_bare(model, inputs)["logits"]
    assert [*found.values()][-1].shape == (1, mask.sum(), NEURONS)
    real = mask > 0 if ending == "all" else ...
    np.testing.assert_allclose(found["logits"][real], expected[real], atol=1e-3)


@pytest.mark.parametrize("suffix", [".onnx", ".xml"])
@pytest.mark.parametrize("ending", ["first", "all"])
@pytest.mark.parametrize(
    ("spans", "kept"),
    [([(0, 5)], 5), ([(0, 5), (0, 9), (2, 7)], 9), ([(0, 3), (11, 16)], 16), ([(0, 0)], 16)],
)
def test_trimmed_padding_changes_no_real_token_and_no_shape(tmp_path, suffix, ending, spans, kept):
    model = transformer_for(tmp_path, suffix, is_masked=True, ending=ending)
    source = opened(model, suffix, *EARLY, "trim-padding")
    mask = np.array([[start <= n < stop for n in range(X.shape[1])] for start, stop in spans])
    inputs = {"x": X[: len(mask)], "attention_mask": mask.astype(np.int64)}
    source.write_probe(blocks(source)[1].last.inputs, path := tmp_path / f"probe{suffix}")
    found, expected = run_bare(path, inputs), run_bare(model, inputs)["logits"]
    kept += -kept % 8 if suffix == ".xml" else 0
    assert [*found.values()][-1].shape == (len(mask), kept, NEURONS)
    assert found["logits"].shape == expected.shape
    real = mask if ending == "all" else mask.any(axis=1)
    np.testing.assert_allclose(found["logits"][real], expected[real], atol=1e-3)


@pytest.mark.parametrize("rewrite", ["skip-padding", "trim-padding"])
def test_padding_stays_where_an_attention_is_not_under_the_mask(tmp_path, rewrite):
    """As in a decoder, whose tokens are others."""
    model = transformer_for(tmp_path, ".onnx", is_masked=True, addends=("bias", "", "bias"))
    assert rewrite not in opened(model, ".onnx", rewrite).rewrites
