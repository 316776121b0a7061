"""LiteRT's GPU accelerator."""

import ctypes
import math
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import compiled_model as litert
from ai_edge_litert import schema_py_generated as schema

from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import LoadOptions, Settings
from narrowgauge.runtimes.failures import first_misfit, native_logs_muted, run_failure
from narrowgauge.runtimes.litert.cpu import NAME, CpuSession


class GpuSession:
    """A model on the GPU accelerator. Its device is "gpu" only if that took every operator."""

    def __init__(self, source: Path | bytes, options: LoadOptions) -> None:
        self._source, self._options = source, options
        described = CpuSession(source, replace(options, methods={"": "gemm"}))  # packs no weights
        self.inputs, self.outputs = described.inputs, described.outputs
        self._model, device = _compile(source, options)
        self._is_stateful, self._has_run = bool(described.state), False
        self.settings = Settings(device, None if device == "gpu" else options.threads or 1)
        self._key = described.signature or self._model.get_signature_by_index(0)["key"]
        self._shapes = described.file_shapes
        with native_logs_muted():
            self._make_buffers()
            for port in self.inputs:  # the first write to a buffer sets up more, loudly
                self._inputs[port.name].write(np.zeros(self._shapes[port.name], port.dtype))

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self._is_stateful and self._has_run:  # a compiled model cannot be reset
            return self.fork().resume(inputs)
        return self.resume(inputs)

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        self._has_run = True
        if misfit := first_misfit(self.inputs, inputs):
            raise misfit
        try:
            self._resize(inputs)
            for name, buffer in self._inputs.items():
                buffer.write(np.ascontiguousarray(inputs[name]))
            self._model.run_by_name(self._key, self._inputs, self._outputs)
            return {port.name: _read(self._outputs[port.name], port.dtype) for port in self.outputs}
        except Exception as cause:
            raise run_failure(NAME, self.inputs, inputs, cause) from cause

    def fork(self) -> "GpuSession":
        return GpuSession(self._source, self._options)

    def _resize(self, inputs: Mapping[str, Array]) -> None:
        shapes = {name: inputs[name].shape for name in self._shapes}
        if shapes != self._shapes:
            with native_logs_muted():
                for name, shape in shapes.items():
                    self._model.resize_input_tensor_by_name(self._key, name, shape, strict=False)
                self._make_buffers()
            self._shapes = shapes

    def _make_buffers(self) -> None:
        model, key = self._model, self._key
        self._inputs = {p.name: model.create_input_buffer_by_name(key, p.name) for p in self.inputs}
        self._outputs = {
            p.name: model.create_output_buffer_by_name(key, p.name) for p in self.outputs
        }


def find_gpu() -> str | None:
    """Describe the GPU, if there is one.

    LiteRT lists no devices, so this compiles a model for it.
    """
    with native_logs_muted() as log:
        try:
            _compiled(_smallest_model(), litert.HardwareAccelerator.GPU, LoadOptions())
        except RuntimeError:
            return None
        adapter = re.search("Selected adapter: (.*)", log())
    return adapter[1] if adapter else "GPU accelerator"


def _smallest_model() -> bytes:
    tensors = [schema.TensorT(shape=[1, 2, 2, 4], name=name) for name in ("in", "out")]
    relu = schema.BuiltinOperator.RELU
    codes = [schema.OperatorCodeT(deprecatedBuiltinCode=relu, builtinCode=relu)]
    operators = [schema.OperatorT(inputs=[0], outputs=[1])]
    graph = schema.SubGraphT(tensors=tensors, inputs=[0], outputs=[1], operators=operators)
    model = schema.ModelT(
        version=3, operatorCodes=codes, subgraphs=[graph], buffers=[schema.BufferT()]
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def _compile(source: Path | bytes, options: LoadOptions) -> tuple[Any, str]:
    gpu, cpu = litert.HardwareAccelerator.GPU, litert.HardwareAccelerator.CPU
    with native_logs_muted() as log:
        try:
            model = _compiled(source, gpu, options)
            if model.is_fully_accelerated():
                return model, "gpu"
        except RuntimeError:
            pass  # some operators need the CPU
        model = _compiled(source, gpu | cpu, options)
        return model, "cpu" if "No operations will run on the GPU" in log() else "gpu+cpu"


def _compiled(source: Path | bytes, accelerators: Any, options: LoadOptions) -> Any:
    settings = litert.Options(
        accelerators,
        litert.CpuOptions(num_threads=options.threads or 1),
        litert.GpuOptions(enforce_f32=not options.default_precision),
    )
    if isinstance(source, bytes):
        return litert.CompiledModel.from_buffer(source, None, _environment(), settings)
    return litert.CompiledModel.from_file(str(source), None, _environment(), settings)


@cache
def _environment() -> Any:
    environment = litert.Environment.create()
    # Never freed: models must not outlive it, and freeing it at exit prints to stderr.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(environment.capsule))
    return environment


def _read(buffer: Any, dtype: np.dtype[Any]) -> Array:
    shape = buffer.get_tensor_details()["shape"]
    return np.asarray(buffer.read(math.prod(shape), dtype.type)).reshape(shape)
