"""Each peer's recipes for a folder. Run as a program, this writes one."""

import shutil
import sys
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.generative.tasks import windows

_SAMPLES = 48


def _onnx_files(source, output):
    """Its quantizers see only a MatMul of a constant, so Gemms and tied weights become that."""
    import onnx
    from onnx import numpy_helper
    from onnxruntime.quantization.onnx_model import ONNXModel

    for file in source.glob("*.onnx"):
        if file.stem in ("decoder_model", "decoder_with_past_model"):
            continue
        model = ONNXModel(onnx.load(file))
        model.replace_gemm_with_matmul()
        stored = {each.name: each for each in model.initializer()}
        bodies = [a.g for node in model.nodes() for a in node.attribute if a.HasField("g")]
        for graph in (model.graph(), *bodies):
            turns = [e for e in graph.node if e.op_type == "Transpose" and e.input[0] in stored]
            for node in turns:
                turned = numpy_helper.to_array(stored[node.input[0]]).T
                graph.initializer.append(numpy_helper.from_array(turned, node.output[0]))
                graph.node.remove(node)
            read = {name for node in graph.node for name in node.input} & stored.keys()
            for node in graph.node if graph is not model.graph() else ():
                if node.op_type == "MatMul" and (name := node.input[1]) in read:
                    node.input[1] = f"{name}/{graph.name}/{len(graph.initializer)}"
                    weights = numpy_helper.to_array(stored[name])
                    graph.initializer.append(numpy_helper.from_array(weights, node.input[1]))
        yield model.model, output / file.name


def ort_dynamic(source, output, text, but_output_layer=False):
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    from narrowgauge.platforms.cpu import this_cpu

    options = {"EnableSubgraph": True, "DefaultTensorType": onnx.TensorProto.FLOAT}
    for model, file in _onnx_files(source, output):
        quantize_dynamic(
            model,
            file,
            ["MatMul"],
            per_channel=True,
            reduce_range="vnni" not in this_cpu().features,
            nodes_to_exclude=["/lm_head/MatMul", "/proj_out/MatMul"] * but_output_layer,
            extra_options=options,
        )


def ort_blocks(source, output, text, bits, block, types=("MatMul",)):
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    how = {"is_symmetric": True, "accuracy_level": 4, "op_types_to_quantize": types}
    for model, file in _onnx_files(source, output):
        quantizer = MatMulNBitsQuantizer(model, bits, block, **how)
        quantizer.process()
        quantizer.model.save_model_to_file(str(file))


def nncf_weights(source, output, text, mode, fitted=False, **options):
    import nncf
    import openvino

    for file in source.glob("openvino_*model.xml"):
        if fitted:
            samples = np.random.default_rng(0).permutation(windows(source, text))[:_SAMPLES, None]
            rest = {"position_ids": np.arange(samples.shape[2])[None], "beam_idx": np.zeros(1, "i")}
            fed = [{"input_ids": e, "attention_mask": np.ones_like(e), **rest} for e in samples]
            options |= {"dataset": nncf.Dataset(fed), "awq": True, "scale_estimation": True}
        model = openvino.Core().read_model(file)
        model = nncf.compress_weights(model, mode=nncf.CompressWeightsMode(mode), **options)
        openvino.save_model(model, output / file.name, compress_to_fp16=False)


_ALL_4_BIT = {"mode": "int4_sym", "group_size": 32, "all_layers": True}
RECIPES = {
    "onnxruntime": {
        "ORT dynamic": ort_dynamic,
        "ORT dynamic, float output layer": partial(ort_dynamic, but_output_layer=True),
        "ORT 8-bit blocks of 32": partial(ort_blocks, bits=8, block=32),
        "ORT 8-bit blocks of 64": partial(ort_blocks, bits=8, block=64),
        "ORT 4-bit blocks of 32": partial(ort_blocks, bits=4, block=32),
        "ORT all 4-bit": partial(ort_blocks, bits=4, block=32, types=("MatMul", "Gather")),
    },
    "openvino": {
        "NNCF int8": partial(nncf_weights, mode="int8_asym"),
        "NNCF int8, symmetric": partial(nncf_weights, mode="int8_sym"),
        "NNCF a fifth 4-bit, AWQ and scale estimation": partial(
            nncf_weights, mode="int4_asym", group_size=64, ratio=0.2, fitted=True
        ),
        "NNCF all 4-bit": partial(nncf_weights, **_ALL_4_BIT),
        "NNCF all 4-bit, AWQ and scale estimation": partial(
            nncf_weights, fitted=True, **_ALL_4_BIT
        ),
        "NNCF all 4-bit, asymmetric, the same and GPTQ": partial(
            nncf_weights, fitted=True, gptq=True, **_ALL_4_BIT | {"mode": "int4_asym"}
        ),
    },
}

if __name__ == "__main__":
    runtime, recipe, source, output, text = *sys.argv[1:3], *map(Path, sys.argv[3:])
    weights = shutil.ignore_patterns("*.onnx", "*.xml", "*.bin")
    shutil.copytree(source, output, ignore=weights, dirs_exist_ok=True)
    RECIPES[runtime][recipe](source, output, text)
