"""Early exits: a head after an inner block, and later stages that go on from that block."""

import numpy as np
import pytest

import narrowgauge
from narrowgauge.calibration.workbench.trials import MeasuredTrials
from narrowgauge.formats.cascades import join_stages
from narrowgauge.measure.timing import Ratio, Timings
from narrowgauge.passes.blocks import blocks_of
from narrowgauge.passes.exits import ExitHead, end_at
from narrowgauge.quantize.plan import Plan, Stage
from narrowgauge.search.cascading import exits_of, gaps_of
from narrowgauge.search.trials import Cost
from tests.restructuring.support import FORMATS, RUNTIMES, opened, transformer_for, written
from tests.support import needs, transformer
from tests.support.bare_runtimes import run_bare

SUFFIXES = [".onnx", ".xml"]


def head_after(source, block, mask):
    ends = [
        each.residual for each in blocks_of(source.view(), source.network) if not each.attention
    ]
    shape = 2, transformer.CHANNELS, transformer.CLASSES
    weights = np.random.default_rng(block).standard_normal(shape, np.float32) / 8
    return ExitHead(
        after=ends[block].name,
        mask=mask,
        weights=weights,
        bias=weights[0, 0],
        gives_probabilities=False,
    )


@pytest.mark.parametrize("is_masked", [False, True])
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_later_stages_go_on_from_the_block_that_the_exit_follows(tmp_path, suffix, is_masked):
    source = opened(transformer_for(tmp_path, suffix, is_masked=is_masked), suffix)
    heads = [head_after(source, block, "attention_mask" if is_masked else None) for block in (0, 1)]
    models = [*(source.edited(lambda editor, e=e: end_at(editor, e)) for e in heads), source]
    for number in range(3):
        (tmp_path / str(number)).mkdir()
    files = [written(model, tmp_path / str(n), suffix) for n, model in enumerate(models)]
    lengths = np.arange(30) % 8 + 9 if is_masked else np.full(30, 16)
    inputs = {
        "x": transformer.samples(30),
        "attention_mask": 1 * (np.arange(16) < lengths[:, None]),
    }
    answers = [run_bare(file, inputs)["logits"] for file in files]
    gaps = [float(np.median(gaps_of(each))) + 1e-3 for each in answers[:2]]
    empty = {"model_sha256": "", "platform": "", "rewrites": (), "layers": {}, "scales": {}}
    plan = Plan(format=FORMATS[suffix], activation_type="uint8", **empty)
    stages = tuple(
        Stage(plan=plan, output="logits", least_gap=gap, hands_over=head.after)
        for gap, head in zip(gaps, heads, strict=True)
    )

    join_stages(plan.model_copy(update={"stages": stages}), files, path := tmp_path / f"c{suffix}")

    exits = exits_of(list(map(gaps_of, answers)), gaps)
    assert set(exits) == {0, 1, 2}
    expected = np.array(answers)[exits, np.arange(30)]
    np.testing.assert_allclose(run_bare(path, inputs)["logits"], expected, atol=1e-3)
    attention = b"\x22\x07Softmax" if suffix == ".onnx" else b'"ScaledDotProductAttention"'
    assert path.read_bytes().count(attention) == transformer.BLOCKS  # no block runs twice
    if is_masked:  # padding has no part in a head's answer
        alone = {name: values[:1, :9] for name, values in inputs.items()}
        np.testing.assert_allclose(run_bare(files[0], alone)["logits"], answers[0][:1], atol=1e-3)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_calibrate_fits_the_heads_and_the_plan_replays_them(tmp_path, suffix, monkeypatch):
    needs.module(RUNTIMES[suffix])

    def costs(trials, recipes):
        """Stand in for the clock: INT8 halves the time, and an exit takes a third of that."""
        values = [0.17 if recipe.of("exit-early") else 0.5 for recipe in recipes]
        return [Cost(value, True, Ratio(*[1 / value] * 3)) for value in values]

    monkeypatch.setattr(MeasuredTrials, "costs", costs)
    monkeypatch.setattr(Timings, "ratio", lambda _, a, b: Ratio(*[1 if a == b else 4] * 3))
    weights = transformer.weights()
    for name in ("wo1", "wdown1", "wo2", "wdown2"):  # the first block all but settles the answer
        weights[name] *= 0.2
    model, output = transformer.as_onnx(tmp_path, weights), tmp_path / f"out{suffix}"
    options = {"timing_iterations": 2, "isolate": False, "progress": False, "threshold": 3}

    result = narrowgauge.calibrate(
        model, transformer.samples(1500), allow="exit-early", output=output, **options
    )

    assert result.exits[0].name.startswith("a head after block")
    assert result.exits[0].share > 0.3
    unseen = {"x": transformer.samples(500, seed=9)}
    whole, early = (run_bare(each, unseen)["logits"].argmax(axis=1) for each in (model, output))
    assert np.mean(whole == early) > 0.85
    again = narrowgauge.apply(model, result.plan, tmp_path / "again" / output.name)
    assert again.output.read_bytes() == output.read_bytes()
