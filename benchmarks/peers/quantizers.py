"""Each peer with its best documented settings. Run as a program, this quantizes one model."""

import json
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Job:
    model: str
    output: str
    samples: str
    """A folder with an .npz of inputs, and a label, for each run."""
    calibration: int
    transformer: bool
    saturates: bool
    """Without VNNI both ONNX Runtime and NNCF advise 7-bit weights."""
    threshold: float
    sparsity: float = 0
    """The share of the channels and heads that onnxsim removes first."""
    refit: str | None = None
    """What onnxsim then does to recover: its `ridge` refit, or fine-tuning by `blocks`."""

    def files(self):
        return sorted(Path(self.samples).glob("*.npz"))

    def feeds(self, names):
        return (_feed(names, file) for file in self.files()[: self.calibration])


def _feed(names, file):
    with np.load(file) as arrays:
        return {name: arrays[f"arr_{at}"] for at, name in enumerate(names)}


def _onnx_inputs(model):
    weights = {each.name for each in model.graph.initializer}
    return [each.name for each in model.graph.input if each.name not in weights]


def _reader(job):
    import onnx
    from onnxruntime.quantization import CalibrationDataReader

    class Reader(CalibrationDataReader):
        feeds = job.feeds(_onnx_inputs(onnx.load(job.model)))

        def get_next(self):
            return next(self.feeds, None)

    return Reader()


def _prepared(job):
    """Per-channel weights need opset 13."""
    import onnx
    from onnxruntime.quantization import quant_pre_process

    path = Path(job.output).with_name("prepared.onnx")
    onnx.save(_at_least_13(onnx.load(job.model)), path)
    quant_pre_process(path, path, skip_symbolic_shape=True)
    return path


def _at_least_13(model):
    from onnx import version_converter

    opset = next(each.version for each in model.opset_import if not each.domain)
    return model if opset >= 13 else version_converter.convert_version(model, 13)


def _pruned(job):
    import onnx
    import onnxsim

    model = onnx.load(job.model)
    if job.transformer:  # it follows channels only through a whole Gelu, and through no Reshape
        to_gemm = ["fuse_matmul_add_bias_into_gemm", "fuse_matmul_add_bias_into_gemm_batched"]
        model = onnx.version_converter.convert_version(model, 20)
        model, _ = onnxsim.simplify(model, skipped_optimizers=to_gemm)
    settings = {"calibration_data": list(job.feeds(_onnx_inputs(model)))[:32]}
    whole = onnx.load_from_string(model.SerializeToString())
    model = onnxsim.apply_structured_wanda_pruning(model, sparsity=job.sparsity, **settings)
    if job.transformer:
        model = onnxsim.apply_attention_head_wanda_pruning(model, sparsity=job.sparsity, **settings)
    if job.refit == "ridge":
        model = onnxsim.apply_pruning_finetune(whole, model, **settings)
    elif job.refit == "blocks":
        model, _ = onnxsim.apply_block_finetune_all_blocks(whole, model, **settings)
    onnx.save(model, path := Path(job.output).with_name("pruned.onnx"))
    return replace(job, model=str(path))


def ort_default(job):
    from onnxruntime.quantization import quantize_static

    quantize_static(job.model, job.output, _reader(job))


def ort_tuned(job):
    from onnxruntime.quantization import QuantType, quantize_static

    quantize_static(
        _prepared(job),
        job.output,
        _reader(job),
        per_channel=True,
        reduce_range=job.saturates,
        activation_type=QuantType.QUInt8,
        op_types_to_quantize=["MatMul", "Gemm"] if job.transformer else None,
    )


def ort_dynamic(job, more=()):
    from onnxruntime.quantization import quantize_dynamic

    types = ["MatMul", "Gemm", *more]
    quantize_dynamic(job.model, job.output, types, per_channel=True, reduce_range=job.saturates)


def _nncf_settings(job):
    import nncf

    settings = {"subset_size": job.calibration}
    if job.transformer:
        settings["model_type"] = nncf.ModelType.TRANSFORMER
    advanced = nncf.AdvancedQuantizationParameters(
        overflow_fix=nncf.OverflowFix.ENABLE if job.saturates else None
    )
    return settings, advanced


def nncf_onnx(job):
    import nncf
    import onnx

    model, (settings, advanced) = _at_least_13(onnx.load(job.model)), _nncf_settings(job)
    data = nncf.Dataset(job.files(), partial(_feed, _onnx_inputs(model)))
    onnx.save(nncf.quantize(model, data, advanced_parameters=advanced, **settings), job.output)


def nncf_openvino(job, control=False):
    import nncf
    import openvino

    model, (settings, advanced) = openvino.Core().read_model(job.model), _nncf_settings(job)
    feed = partial(_feed, [each.any_name for each in model.inputs])
    data = nncf.Dataset(job.files(), feed)

    def top1(compiled, files):
        right = [compiled(feed(file))[0].argmax() == np.load(file)["label"] for file in files]
        return float(np.mean(right)), list(map(float, right))

    if control:
        settings |= {"advanced_quantization_parameters": advanced, "max_drop": job.threshold / 100}
        result = nncf.quantize_with_accuracy_control(model, data, data, top1, **settings)
    else:
        result = nncf.quantize(model, data, advanced_parameters=advanced, **settings)
    openvino.save_model(result, job.output, compress_to_fp16=False)


def _with_signature(job):
    """ai-edge-quantizer calibrates only through a signature, which older files lack."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    model = schema.ModelT.InitFromPackedBuf(Path(job.model).read_bytes(), 0)
    first = model.subgraphs[0]
    inputs = [schema.TensorMapT(b"x", int(first.inputs[0]))]
    outputs = [schema.TensorMapT(b"y", int(first.outputs[0]))]
    model.signatureDefs = [schema.SignatureDefT(inputs, outputs, b"main", 0)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return builder.Output()


def ai_edge(job, static):
    from ai_edge_quantizer import Quantizer, recipe

    chosen = recipe.static_wi8_ai8() if static else recipe.dynamic_wi8_afp32()
    quantizer = Quantizer(_with_signature(job), chosen)
    statistics = quantizer.calibrate({"main": list(job.feeds(["x"]))}, num_threads=2)
    Path(job.output).write_bytes(quantizer.quantize(statistics).quantized_model)


CONTROL = "NNCF, accuracy control"
QUANTIZERS = {
    "ORT default": ort_default,
    "ORT tuned": ort_tuned,
    "ORT dynamic": ort_dynamic,
    "ORT dynamic, with tables": partial(ort_dynamic, more=["Gather"]),
    "NNCF for ONNX": nncf_onnx,
    "NNCF": nncf_openvino,
    CONTROL: partial(nncf_openvino, control=True),
    "ai-edge static": partial(ai_edge, static=True),
    "ai-edge dynamic": partial(ai_edge, static=False),
}


def peers_for(runtime, transformer):
    dynamic = ["ORT dynamic", "ORT dynamic, with tables"] if transformer else []
    return {
        "onnxruntime": ["ORT default", "ORT tuned", *dynamic, "NNCF for ONNX"],
        "openvino": ["NNCF"],
        "litert": ["ai-edge static", "ai-edge dynamic"],
    }[runtime]


if __name__ == "__main__":
    sys.modules["torch"] = None  # NNCF would import it where it is installed, and be charged for it
    asked = Job(**json.loads(sys.argv[2]))
    QUANTIZERS[sys.argv[1]](_pruned(asked) if asked.sparsity else asked)
