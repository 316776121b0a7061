"""The files that trip quantizers: each must come out valid, on integer kernels, and near float."""

import numpy as np
import onnx
import pytest
from onnxruntime.transformers.float16 import convert_float_to_float16

import narrowgauge
from narrowgauge import ModelError
from narrowgauge.platforms.choice import choose_platform
from narrowgauge.platforms.cpu import this_cpu
from tests.calibrate import support
from tests.calibrate.support import CLASSIFIER, calibrated, executed, kernel, normal, sqnr, write

IMAGES, FRESH = normal(40, 16, 8, 8), normal(8, 16, 8, 8, seed=9)


def check(path, data=IMAGES, fresh=FRESH, convolutions=2, **options):
    result = calibrated(path, data, search=False, **options)
    onnx.checker.check_model(result.output, full_check=True)
    assert executed(result.output).count("QLinearConv") == convolutions
    assert sqnr(path, result.output, fresh) > 22
    before, after = (support.session(each) for each in (path, result.output))
    for side in ("get_inputs", "get_outputs"):
        ports = ([(p.name, p.type, p.shape) for p in getattr(s, side)()] for s in (before, after))
        assert next(ports) == next(ports)
    return result


def edited(path, edit):
    model = onnx.load(path)
    edit(model)
    onnx.save(model, path)
    return path


@pytest.mark.parametrize("opset", [7, 9, 11, 13, 17, 21])
def test_any_opset(tmp_path, opset):
    assert check(write(tmp_path, opset=opset)).integer_share == pytest.approx(1)


@pytest.mark.parametrize(("opset", "operator"), [(9, "Upsample"), (10, "Resize")])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_resizing_keeps_its_meaning(tmp_path, opset, operator, mode):
    text = f"""net (float[1, 16, 8, 8] x) => (float[1, 8, 24, 24] y) {{
        a = Conv (x, w1)  b = {operator} <mode = "{mode}"> (a, scales)  y = Conv (b, w2) }}"""
    weights = {"w1": kernel(8, 16, 1, 1), "w2": kernel(8, 8, 1, 1)}
    check(write(tmp_path, text, weights | {"scales": np.float32([1, 1, 3, 3])}, opset))


def test_weights_listed_as_inputs(tmp_path):
    def list_them(model):
        for each in model.graph.initializer:
            model.graph.input.append(onnx.helper.make_tensor_value_info(each.name, 1, each.dims))

    check(edited(write(tmp_path), list_them))


def test_a_fixed_batch_of_one(tmp_path):
    check(write(tmp_path, CLASSIFIER.replace("[N,", "[1,")), batch_size=4)


def test_dynamic_axes_survive(tmp_path):
    text = """net (float[N, 16, H, W] x) => (float[N, 8, H, W] y) {
        a = Conv (x, w1)  b = Relu (a)  y = Conv (b, w2) }"""
    path = write(tmp_path, text, {"w1": kernel(8, 16, 1, 1), "w2": kernel(8, 8, 1, 1)})
    check(path, fresh=normal(3, 16, 5, 11), shape="2,16,8,8")


def test_several_inputs_and_outputs(tmp_path):
    text = """net (float[N, 16, 8, 8] x, float[N, 8, 8, 8] z)
            => (float[N, 8, 8, 8] a, float[N, 8, 8, 8] y, float[N, 8, 8, 8] same) {
        a = Conv (x, w1)  b = Add (a, z)  y = Conv (b, w2)  same = Identity (z) }"""
    path = write(tmp_path, text, {"w1": kernel(8, 16, 1, 1), "w2": kernel(8, 8, 1, 1)})
    check(path, {"x": IMAGES, "z": normal(40, 8, 8, 8)}, {"x": FRESH, "z": normal(8, 8, 8, 8)})


def test_unnamed_nodes(tmp_path):
    check(edited(write(tmp_path), lambda model: [n.ClearField("name") for n in model.graph.node]))


def test_nodes_of_one_name(tmp_path):
    sound = write(tmp_path).rename(tmp_path / "sound.onnx")
    path = edited(
        write(tmp_path), lambda model: [setattr(n, "name", "n") for n in model.graph.node]
    )
    result = calibrated(path, IMAGES, search=False)
    assert executed(result.output).count("QLinearConv") == 2
    assert sqnr(sound, result.output, FRESH) > 22


def test_shared_weights(tmp_path):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
        a = Conv (x, w, b)  r = Relu (a)  big = Mul (r, ten)  y = Conv (big, w, b) }"""
    weights = {"w": kernel(16, 16, 1, 1), "b": normal(16), "ten": np.float32(10)}
    check(write(tmp_path, text, weights))


def test_if_and_loop_read_quantized_tensors(tmp_path):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 8, 8, 8] y) {
        a = Conv (x, w1)
        total = ReduceSum <keepdims = 0> (x)
        flag = Greater (total, zero)
        b = If (flag) <
            then_branch = yes () => (float[N, 8, 8, 8] p) { p = Conv (a, w2) },
            else_branch = no () => (float[N, 8, 8, 8] q) { q = Neg (a) }>
        c = Loop (turns, , b) <body = again (int64 i, bool go, float[N, 8, 8, 8] s)
            => (bool on, float[N, 8, 8, 8] t) { on = Identity (go)  t = Add (s, a) }>
        y = Conv (c, w2) }"""
    weights = {"w1": kernel(8, 16, 1, 1), "w2": kernel(8, 8, 1, 1)}
    check(write(tmp_path, text, weights | {"zero": np.float32(0), "turns": np.int64(3)}))


def test_float16_throughout(tmp_path):
    halves = {name: each.astype(np.float16) for name, each in support.classifier_weights().items()}
    path = write(tmp_path, CLASSIFIER.replace("float[", "float16["), halves)
    check(path, IMAGES.astype(np.float16), FRESH.astype(np.float16))


def test_float16_weights_behind_casts(tmp_path):
    text = CLASSIFIER.replace("[stem]", "w1 = Cast <to = 1> (half) [stem]")
    weights = support.classifier_weights()
    weights["half"] = weights.pop("w1").astype(np.float16)
    check(write(tmp_path, text, weights))


def test_external_data(tmp_path):
    path = write(tmp_path, save_as_external_data=True, location="weights", size_threshold=64)
    result = check(path)
    assert result.float_size > (tmp_path / "weights").stat().st_size > 2 * result.size
    (tmp_path / "weights").unlink()
    assert support.outputs(result.output, FRESH)[0].shape == (8, 10)


def test_an_unknown_operator_stays_in_float(tmp_path):
    result = check(write(tmp_path, CLASSIFIER.replace("Relu (a)", "com.microsoft.Gelu (a)")))
    gelu = next(layer for layer in result.layers if layer.type == "Gelu")
    assert (gelu.precision, gelu.reason) == ("float", "has no integer form")


def test_a_detector_neck(tmp_path):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 8, 16, 16] y) {
        a = Conv (x, w1)  s = Sigmoid (a)  b = Mul (a, s)
        left, right = Split <axis = 1> (b)
        padded = Pad (left, pads)
        pooled = MaxPool <kernel_shape = [3, 3]> (padded)
        c = Conv <group = 8, pads = [1, 1, 1, 1]> (right, w2)  d = LeakyRelu (c)
        joined = Concat <axis = 1> (pooled, d)
        up = Resize (joined, , scales)
        y = Conv (up, w3) }"""
    weights = {"w1": kernel(16, 16, 1, 1), "w2": kernel(8, 1, 3, 3), "w3": kernel(8, 16, 1, 1)}
    weights |= {"pads": np.int64([0, 0, 1, 1] * 2), "scales": np.float32([1, 1, 2, 2])}
    result = check(write(tmp_path, text, weights), convolutions=3)
    assert executed(result.output).count("DequantizeLinear") == 1


def test_a_quantized_model_is_refused(tmp_path):
    done = calibrated(write(tmp_path), IMAGES, search=False).output
    with pytest.raises(ModelError, match=r"already quantized.*float model"):
        calibrated(done, IMAGES, output=tmp_path / "again.onnx")


RESIDUAL = """net (float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y) {
    a = Conv (x, w1)  [plain] b = Add (x, a)
    c = Conv (b, w2)  d = Relu (c)  e = Conv (d, w3)  s = Conv (b, w4)  [projected] y = Add (e, s)
}"""


def test_tensorrt_gets_each_skip_rounded_and_the_main_branch_in_float(tmp_path):
    path = write(tmp_path, RESIDUAL, {f"w{n}": kernel(16, 16, 1, 1, seed=n) for n in range(1, 5)})

    def operands(**options):
        result = calibrated(path, IMAGES, search=False, platform="tensorrt", **options)
        again = narrowgauge.apply(path, result.plan, tmp_path / "again.onnx").output
        assert again.read_bytes() == result.output.read_bytes()
        assert sqnr(path, again, IMAGES) > 25
        nodes = onnx.load(again).graph.node
        makers = {each.output[0]: each.op_type for each in nodes}
        for node in nodes:  # in float16, casts and each bias are operators of their own
            if node.op_type == "Cast" or node.name.endswith("/biased"):
                makers[node.output[0]] = makers.get(node.input[0])
        sums = (node for node in nodes if node.op_type == "Add" and "/biased" not in node.name)
        return [[makers.get(e) for e in node.input] for node in sums]

    assert operands() == [["DequantizeLinear", "Conv"], ["Conv", "DequantizeLinear"]]
    assert operands(exclude="plain")[0] == [None, "Conv"]


@pytest.mark.parametrize("ports", [np.float16, np.float32])
def test_for_tensorrt_a_float16_model_stays_so_but_for_its_own_float32_layers(tmp_path, ports):
    values = support.classifier_weights()
    values["w1"][0] /= 1000  # its bias, counted in its sums' steps, is then beyond float16
    values["b1"][0] = 2
    halved = convert_float_to_float16(
        onnx.load(write(tmp_path, weights=values)),
        keep_io_types=ports is np.float32,
        node_block_list=["join"],
    )
    onnx.save(halved, path := tmp_path / "half.onnx")
    result = calibrated(path, IMAGES.astype(ports), search=False, platform="tensorrt")
    onnx.checker.check_model(result.output, full_check=True)
    graph = onnx.shape_inference.infer_shapes(onnx.load(result.output)).graph
    types = {
        each.name: each.type.tensor_type.elem_type for each in (*graph.value_info, *graph.output)
    }
    single = [e for e in graph.node if types[e.output[0]] == onnx.TensorProto.FLOAT]
    assert [e.name for e in single if e.op_type not in ("Cast", "DequantizeLinear")] == ["join"]
    assert sum(each.op_type == "QuantizeLinear" for each in graph.node) >= 3
    assert sqnr(path, result.output, FRESH.astype(ports)) > 25
    again = narrowgauge.apply(path, result.plan, tmp_path / "again.onnx").output
    assert again.read_bytes() == result.output.read_bytes()


def test_the_device_tensorrt_gets_its_platforms_integers():
    table = choose_platform(None, "onnxruntime", this_cpu(), "tensorrt")
    assert (table.activation_type, table.symmetric_activations) == ("int8", True)
    assert table.is_this_machine


def test_tensorrt_gets_symmetric_int8_and_float_biases(tmp_path):
    path = write(tmp_path)
    result = calibrated(path, IMAGES, search=False, platform="tensorrt")
    graph = onnx.load(result.output).graph
    constants = {each.name: onnx.numpy_helper.to_array(each) for each in graph.initializer}
    zeros = [constants[n.input[2]] for n in graph.node if n.op_type.endswith("uantizeLinear")]
    assert len(zeros) >= 9
    assert all(each.dtype == np.int8 and not each.any() for each in zeros)
    assert not any(each.dtype == np.int32 for each in constants.values())


@pytest.mark.parametrize("search", [True, False])
def test_an_output_that_is_a_sequence_is_refused(tmp_path, search):
    text = """net (float[N, 16, 8, 8] x) => (float[N, 16, 8, 8] y, seq(float[N, 16, 8, 8]) z) {
        y = Conv (x, w)  z = SequenceConstruct (y) }"""
    with pytest.raises(ModelError, match="'z' is a sequence or a map"):
        calibrated(write(tmp_path, text, {"w": kernel(16, 16, 1, 1)}), IMAGES, search=search)
