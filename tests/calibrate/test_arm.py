"""The files that are written for Arm. `scripts/check_arm` shows what its kernels make of them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest

import narrowgauge
from narrowgauge.platforms import openvino
from narrowgauge.platforms.choice import choose_platform
from tests.calibrate.support import calibrated, decibels, normal, sqnr, write
from tests.conformance.test_residual import as_onnx
from tests.openvino.support import RESIDUAL, RESIDUAL_WEIGHTS
from tests.support import needs
from tests.support.bare_runtimes import run_bare
from tests.support.cpus import NEOVERSE


def after_each_convolution(model):
    """The types of the operators that read its result, past any bias."""
    found = {}
    for node in needs.module("openvino").Core().read_model(model).get_ordered_ops():
        if node.get_type_name() == "Convolution":
            readers = [each.get_node() for each in node.output(0).get_target_inputs()]
            if readers[0].input_value(1).get_node().get_type_name() == "Constant" and (
                readers[0].get_type_name() == "Add"
            ):
                readers = [each.get_node() for each in readers[0].output(0).get_target_inputs()]
            found[node.friendly_name.partition("/")[0]] = [e.get_type_name() for e in readers]
    return found


def test_openvino_gets_a_symmetric_fake_quantize_before_each_add_swish_and_relu(tmp_path):
    model = as_onnx(tmp_path)
    options = {"search": False, "platform": "arm64", "output": tmp_path / "out.xml"}
    result = calibrated(model, normal(32, 8, 13, 13), **options)
    assert list(after_each_convolution(result.output).values()) == [["FakeQuantize"]] * 4
    graph = narrowgauge.load(result.output)
    for each in (each for each in graph.operators if each.type == "FakeQuantize"):
        low, high = (graph.tensors[at].buffer.item() for at in each.inputs[1:3])
        assert low / high == pytest.approx(-128 / 127)
    x = {"x": normal(1, 8, 13, 13, seed=7)}
    assert decibels(run_bare(model, x)["y"], run_bare(result.output, x)["y"]) > 25
    again = narrowgauge.apply(model, result.plan, tmp_path / "again.xml").output
    assert again.with_suffix(".bin").read_bytes() == result.output.with_suffix(".bin").read_bytes()


@pytest.mark.parametrize(
    ("scheme", "in_integers"),
    [(0, {"stem", "wide", "shortcut", "dense"}), (1, {"shortcut", "dense"})],
)
def test_openvino_leaves_in_float_what_the_plug_in_has_no_integer_kernel_for(
    tmp_path, monkeypatch, scheme, in_integers
):
    needs.module("openvino")
    monkeypatch.setitem(openvino.ARM.schemes, "latency", openvino.ARM.schemes["latency"][scheme:])
    model = write(tmp_path, RESIDUAL, {k: normal(*v) / 4 for k, v in RESIDUAL_WEIGHTS.items()})
    options = {"search": False, "platform": "arm64", "output": tmp_path / "out.xml"}
    layers = calibrated(model, normal(16, 3, 16, 16), **options).layers
    found = {e.name.partition("/")[0] for e in layers if e.has_weights and e.precision == "int8"}
    assert found == in_integers


def test_onnx_runtime_gets_signed_activations_and_symmetric_weights(tmp_path):
    model, images = write(tmp_path), normal(32, 16, 8, 8)
    result = calibrated(model, images, search=False, platform="arm64")
    graph = onnx.load(result.output).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [constants[n.input[2]] for n in graph.node if n.op_type == "QuantizeLinear"]
    assert {each.dtype for each in zeros} == {np.dtype(np.int8)}
    assert -128 in zeros  # so a ReLU's result has all 8 bits
    assert sqnr(model, result.output, images) > 25


@pytest.mark.parametrize(("address", "name"), [(None, "host"), ("ssh://pi", "arm64")])
def test_an_arm_cpu_that_can_be_timed_is_offered_both_types(address, name):
    table = choose_platform(None, "onnxruntime", NEOVERSE, address=address)
    schemes = table.schemes["latency"]
    assert (table.name, table.is_this_machine) == (name, True)
    assert {table.for_scheme(each).activation_type for each in schemes} == {"int8", "uint8"}
    assert len({replace(each, name="") for each in schemes}) == len(schemes)
