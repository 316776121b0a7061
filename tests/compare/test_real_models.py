"""One layer of a real model is given a bad scale, in each format."""

import flatbuffers
import pytest

import narrowgauge
from narrowgauge.comparison.structure import LayerGraph
from narrowgauge.graph import Kind
from narrowgauge.quantize.plan import read_plan
from tests.compare.support import with_bad_scale
from tests.support import needs
from tests.support.tiny_models import write_ir

RESNET = "models/mlperf-tiny/pretrainedResnet"


def some_images(folder, count):
    files = sorted(needs.shared(folder).rglob("*.jpg"))
    return files[:: len(files) // count][:count]


def real_model(format, folder):
    if format == "onnx":
        data = {"data": some_images("coco128", 4), "preprocess": "unit,bgr,opencv,area"}
        return needs.shared("models/FastestDet.onnx"), data
    needs.module("ai_edge_litert")
    model = needs.shared(f"{RESNET}.tflite")
    data = {"data": some_images("cifar10", 16), "preprocess": "raw"}
    return (model if format == "tflite" else write_ir(folder / "float.xml", model)), data


@pytest.mark.parametrize(
    ("format", "factor", "kind"),
    [("onnx", 0.05, "clipping"), ("tflite", 100, "coarse-range"), ("openvino", 0.05, "clipping")],
)
def test_the_layer_with_a_bad_scale_ranks_first(tmp_path, format, factor, kind):
    model, data = real_model(format, tmp_path)
    sound = narrowgauge.calibrate(model, **data, search=False, output_dir=tmp_path, threads=1)
    structure, scales = LayerGraph(narrowgauge.load(model)), read_plan(sound.plan).scales
    rounded = [
        (value.head.name, name)
        for value in structure.values.values()
        for name in value.names[:1]
        if name in scales and value.head and value.head.kind is Kind.CONVOLUTION
    ]
    layer, tensor = rounded[len(rounded) // 2]
    output = tmp_path / f"bad{sound.output.suffix}"
    broken = with_bad_scale(model, sound.plan, tensor, factor, output)
    result = narrowgauge.compare(model, broken, **data, layer_samples=2, threads=1)
    assert result.worst_layers[0] == layer
    assert (result.diagnosis[0].kind, result.diagnosis[0].layers[0]) == (kind, layer)


def test_also_in_a_file_from_tensorflows_converter(tmp_path):
    schema = needs.module("ai_edge_litert.schema_py_generated")
    model, data = real_model("tflite", tmp_path)
    content = bytearray(needs.shared(f"{RESNET}_quant.tflite").read_bytes())
    edited = schema.ModelT.InitFromPackedBuf(content, 0)
    main = edited.subgraphs[0]
    main.tensors[main.operators[5].outputs[0]].quantization.scale /= 20
    builder = flatbuffers.Builder()
    builder.Finish(edited.Pack(builder), b"TFL3")
    (tmp_path / "bad.tflite").write_bytes(builder.Output())
    result = narrowgauge.compare(model, tmp_path / "bad.tflite", **data)
    assert result.worst_layers[0] == narrowgauge.load(model).operators[5].name
    assert result.unmatched.float_model == ()
