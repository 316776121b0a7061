"""Attention becomes ONNX Runtime's own operator only where that changes no output."""

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.measure.timing import Ratio, Timings
from narrowgauge.quantize.source import FUSE_ATTENTION
from tests.restructuring.support import opened, transformer_for, written
from tests.restructuring.test_padded_batches import texts
from tests.support import transformer
from tests.support.bare_runtimes import run_bare


def fused_in(path):
    nodes = onnx.load(path, load_external_data=False).graph.node
    return sum(node.op_type == "MultiHeadAttention" for node in nodes)


@pytest.mark.parametrize(
    ("variant", "count"),
    [
        ({}, transformer.BLOCKS),
        ({"is_masked": True}, transformer.BLOCKS),
        ({"addends": ["for_each_head"] * transformer.BLOCKS}, transformer.BLOCKS),
        ({"is_fused": True}, 0),
        ({"is_masked": True, "is_sdpa": True}, 0),
    ],
)
@pytest.mark.parametrize("ending", ["first", "all"])
def test_outputs_stay_the_same(tmp_path, variant, count, ending):
    model = transformer_for(tmp_path, ".onnx", ending=ending, **variant)
    inputs = texts(5) if variant.get("is_masked") else {"x": transformer.samples(5)}

    path = written(opened(model, ".onnx", FUSE_ATTENTION, "select-query-early"), tmp_path, ".onnx")

    assert fused_in(path) == count
    expected, actual = (run_bare(file, inputs)["logits"] for file in (model, path))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("standard", [False, True])
def test_the_result_names_it_and_the_plan_repeats_it(tmp_path, monkeypatch, standard):
    monkeypatch.setattr(Timings, "ratio", lambda _, a, b: Ratio(*[1 if a == b else 2] * 3))
    model = transformer_for(tmp_path, ".onnx", is_masked=True)
    options = {"metric": "relative-error", "timing_iterations": 2, "isolate": False}

    result = narrowgauge.calibrate(
        model, texts(96), output=tmp_path / "out.onnx", standard_operators=standard, **options
    )

    assert bool(fused_in(result.output)) != standard
    assert result.runtime_operators == (() if standard else ("MultiHeadAttention",))
    again = narrowgauge.apply(model, result.plan, tmp_path / "again.onnx")
    assert again.output.read_bytes() == result.output.read_bytes()
