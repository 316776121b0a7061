"""Every rewrite and change of opset keeps a model's outputs, by the bare runtime.

The suite takes one of ONNX's cases for each operator that we touch. For all of them, which
takes some minutes, set NARROWGAUGE_ALL_ONNX_CASES=1.
"""

import os
import re

import numpy as np
import onnx
import pytest

from narrowgauge import ModelError
from narrowgauge.formats.onnx.quantizing.source import OnnxSource
from tests.calibrate import backend_cases
from tests.calibrate.backend_cases import check, variants
from tests.calibrate.support import kernel, normal, write
from tests.support.tiny_models import onnx_model

EVERYTHING = bool(os.environ.get("NARROWGAUGE_ALL_ONNX_CASES"))
TOUCHED = re.compile("batch.*|clip|conv|dropout|gemm|pad|resize|slice|softmax|split|upsample")
MODULES = [each for each in backend_cases.modules() if EVERYTHING or TOUCHED.fullmatch(each)]


def assert_same_in_all(forms, folder):
    outcomes = []
    for name, model, feed in forms:
        try:
            outcomes.append(check(model, feed, folder))
        except Exception as error:
            error.add_note(name)
            raise
    return outcomes


@pytest.mark.parametrize("module", MODULES)
def test_onnxs_own_cases(tmp_path, module):
    cases = backend_cases.cases(module)
    if not EVERYTHING:
        cases = [case for case in cases if "expanded" not in case.name][-1:]
    forms = (form for case in cases for form in backend_cases.forms(case))
    assert "same" in assert_same_in_all(forms, tmp_path) or EVERYTHING


def same_in_all_variants(folder, body, constants, opset, x):
    model = onnx_model(f"net (float{list(x.shape)} x) => (float[] y) {{ {body} }}", {}, opset)
    for name, array in constants.items():
        element = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element, array.shape))
    outcomes = assert_same_in_all(variants(model, {"x": x, **constants}), folder)
    assert outcomes[0] == "same"
    assert "refused" not in outcomes


@pytest.mark.parametrize("scales", [(0.7, 0.7), (0.6, 1.7), (2.5, 1), (1, 0.3)])
def test_nearest_resizing_in_opset_10(tmp_path, scales):
    scales = {"scales": np.float32([1, 1, *scales])}
    same_in_all_variants(tmp_path, "y = Resize (x, scales)", scales, 10, normal(1, 2, 9, 7))


def test_group_normalization_in_opset_18(tmp_path):
    body, rows = "y = GroupNormalization <num_groups = 2> (x, g, b)", normal(2, 2)
    same_in_all_variants(tmp_path, body, {"g": rows[0], "b": rows[1]}, 18, normal(2, 6, 3))


@pytest.mark.parametrize("start", [-100, -6, -1, 100])
@pytest.mark.parametrize("end", [-(2**63), -100, 1, 2**31 - 1, 2**63 - 1])
def test_slicing_backward(tmp_path, start, end):
    bounds = {"from": [start], "to": [end], "axes": [-1], "steps": [-2]}
    constants = {"w": normal(2, 5)} | {name: np.int64(each) for name, each in bounds.items()}
    text = "net () => (float[A, B] y) { a = Slice (w, from, to, axes, steps)  y = Neg (a) }"
    assert check(onnx_model(text, constants, 21), {}, tmp_path) == "same"


def test_a_batch_norm_that_trains_is_not_folded(tmp_path):
    text = """net (float[2, 2, 3, 3] x) => (float[2, 2, 3, 3] y) {
        y, mean, variance, saved, spread = BatchNormalization (x, g, b, m, v) }"""
    model = onnx_model(text, dict(zip("gbmv", 1 + normal(4, 2) ** 2, strict=True)), 13)
    assert check(model, {"x": normal(2, 2, 3, 3)}, tmp_path) == "refused"  # to be raised to 21


def test_integers_divide_toward_zero(tmp_path):
    constants = {"a": np.int64([-7, 7, 9]), "b": np.int64([2, -2, 1])}
    text = "net () => (int64[3] y) { c = Div (a, b)  y = Neg (c) }"
    assert check(onnx_model(text, constants, 21), {}, tmp_path) == "same"


@pytest.mark.parametrize("imports", [[("ai.onnx", 11)], [("", 13), ("ai.onnx", 11)]])
def test_the_default_domain_by_its_other_name(tmp_path, imports):
    text = """net (float[2, 3, 4] x) => (float[2, 3, 4] y) {
        a = MatMul (x, w)  y = Softmax <axis = 1> (a) }"""
    model = onnx_model(text, {"w": kernel(4, 4)}, 11)
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*each) for each in imports)
    assert check(model, {"x": normal(2, 3, 4)}, tmp_path) == "same"


def test_an_opset_that_cannot_be_raised_exactly_is_refused(tmp_path):
    text = """net (float[1, 2] first, float[1, 3, 2] x) => (float[1, 2] y) {
        y = Scan <num_scan_inputs = 1, body = step (float[2] a, float[2] b) => (float[2] c) {
            c = Add (a, b) }> (, first, x) }"""
    with pytest.raises(ModelError, match=r"opset 8 and could not be raised.*Scan"):
        OnnxSource(write(tmp_path, text, {}, opset=8), ())
