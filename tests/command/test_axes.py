"""Inputs that are made up, or resized for timing, agree on the axes that they share."""

from types import SimpleNamespace

import numpy as np
import pytest

import narrowgauge
from narrowgauge.data.generated import complete_shapes
from narrowgauge.data.samples import Sample
from narrowgauge.data.shapes import parse_shapes
from narrowgauge.execution.timing_inputs import batches, inputs_to_time, shapes_of
from narrowgauge.graph import Port
from tests.support import needs
from tests.support.tiny_models import write_ir, write_onnx


def ports(**inputs):
    return [
        Port(
            name,
            np.dtype("f"),
            tuple(size if isinstance(size, int) else None for size in axes),
            axis_names=tuple(size if isinstance(size, str) else None for size in axes),
        )
        for name, axes in inputs.items()
    ]


RECURRENT = ports(h=[2, "n", 32], x=["n", "steps", 16], mask=["n", "steps"])
CACHED = ports(mask=["batch", "past + new"], ids=["batch", "new"], key=["batch", "past", 8])


@pytest.mark.parametrize(
    ("inputs", "given", "batch", "expected"),
    [
        (RECURRENT, {}, None, [(2, 1, 32), (1, 64, 16), (1, 64)]),
        (RECURRENT, {}, 4, [(2, 4, 32), (4, 64, 16), (4, 64)]),
        (RECURRENT, {"mask": (3, 7)}, None, [(2, 3, 32), (3, 7, 16), (3, 7)]),
        (CACHED, {"ids": (2, 1)}, None, [(2, 65), (2, 1), (2, 64, 8)]),
        (ports(x=["steps", "batch", 16], h=[1, "batch", 32]), {}, 4, [(64, 4, 16), (1, 4, 32)]),
        (ports(x=[None, 5, 16], h=[1, None, 32]), {}, 4, [(4, 5, 16), (1, 4, 32)]),
        (ports(x=["?", 3, "?", "?"]), {}, None, [(1, 3, 224, 224)]),
    ],
)
def test_made_up_shapes_agree(inputs, given, batch, expected):
    assert list(complete_shapes(inputs, given, batch).values()) == expected


def test_one_shape_settles_those_that_share_its_names():
    assert parse_shapes("mask[3,7]", RECURRENT) == {
        "mask": (3, 7),
        "h": (2, 3, 32),
        "x": (3, 7, 16),
    }


class OneSample:
    def __len__(self):
        return 1

    def read(self, indices):
        shapes = complete_shapes(RECURRENT, {"mask": (1, 5)})
        yield Sample("only", {name: np.zeros(shape) for name, shape in shapes.items()})


def test_real_samples_grow_along_the_same_axes():
    expected = {"h": (2, 3, 32), "x": (3, 5, 16), "mask": (3, 5)}
    assert shapes_of(batches(OneSample(), RECURRENT, 3)[0]) == expected
    assert batches(OneSample(), RECURRENT)[0]["x"].shape == (1, 5, 16)
    session = SimpleNamespace(inputs=RECURRENT)
    assert shapes_of(inputs_to_time(session, OneSample(), {"mask": (3, 5)})) == expected


@pytest.mark.parametrize("format", ["onnx", "openvino"])
def test_a_recurrent_model_is_timed_at_any_batch(tmp_path, format):
    text = """g (float[batch,5,16] x, float[1,batch,32] h) => (float[1,batch,32] last) {
        t = Transpose<perm=[1,0,2]>(x)  steps, last = GRU<hidden_size=32>(t, w, r, , , h) }"""
    weights = {"w": np.ones((1, 96, 16), "f"), "r": np.ones((1, 96, 32), "f")}
    model = write_onnx(tmp_path / "m.onnx", text, weights)
    if format == "openvino":
        needs.module("openvino")
        model = write_ir(tmp_path / "m.xml", model)
    (timed,) = narrowgauge.benchmark(model, batch=3, threads=1, benchmark_iterations_count=2).models
    assert (timed.batch, timed.shapes) == (3, {"x": (3, 5, 16), "h": (1, 3, 32)})
