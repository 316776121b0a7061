"""LiteRT's interpreter, with XNNPACK and any delegates."""

import ctypes
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType, load_delegate

from narrowgauge.graph import Port, Quantization
from narrowgauge.graph.naming import unique_names
from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import LoadOptions, Settings
from narrowgauge.runtimes.failures import (
    extending,
    first_misfit,
    native_logs_muted,
    run_failure,
)
from narrowgauge.runtimes.litert.state import state_of

NAME = "litert"

# The built-in convolution is im2col and a MatMul. The reference one is plain loops.
RESOLVERS = {
    "gemm": OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES,
    "direct": OpResolverType.BUILTIN_REF,
}
_ENTRY_POINT = "tflite_plugin_create_delegate"


class CpuSession:
    """Runs the first signature, or the main subgraph of a file without one."""

    def __init__(self, source: Path | bytes, options: LoadOptions, **switches: bool) -> None:
        self._source, self._options = source, options
        self.native = interpreter(source, options, **switches)
        self._wrapper = self.native._interpreter  # its public calls reach only subgraph 0
        # XNNPACK joins only when tensors are allocated, so a delegate's node here is the user's.
        device = options.device if "DELEGATE" in _node_names(self.native) else "cpu"
        self.settings = Settings(device, options.threads_per_stream(1), options.streams)
        self.signature, self.subgraph, inputs, outputs = _entry_point(self.native)
        declared = (_port(name, details) for name, details in inputs.items())
        self.inputs = tuple(replace(p, shape=options.shapes.get(p.name, p.shape)) for p in declared)
        self.outputs = tuple(_port(name, output) for name, output in outputs.items())
        self._input_indices = {name: details["index"] for name, details in inputs.items()}
        self._output_indices = {name: output["index"] for name, output in outputs.items()}
        self._shapes = {name: tuple(details["shape"]) for name, details in inputs.items()}
        self.file_shapes = dict(self._shapes)
        self.state = state_of(source)
        self._allocate()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._invoke(inputs, reset=True)

    def resume(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        return self._invoke(inputs, reset=False)

    def _invoke(self, inputs: Mapping[str, Array], reset: bool) -> dict[str, Array]:
        wrapper, subgraph = self._wrapper, self.subgraph
        try:
            if any(inputs[name].shape != shape for name, shape in self._shapes.items()):
                self._resize(inputs)
            if reset and self.state.in_tensors:
                wrapper.ResetVariableTensors()
            for initializer in self.state.initializers if reset else ():
                wrapper.AllocateTensors(initializer)  # CALL_ONCE frees its memory
                wrapper.Invoke(initializer)
            for name, index in self._input_indices.items():
                wrapper.SetTensor(index, inputs[name], subgraph)
            wrapper.Invoke(subgraph)
            return {
                name: wrapper.GetTensor(index, subgraph)
                for name, index in self._output_indices.items()
            }
        except Exception as cause:
            raise run_failure(NAME, self.inputs, inputs, cause) from cause

    def fork(self) -> "CpuSession":
        return CpuSession(self._source, self._options)

    def _resize(self, inputs: Mapping[str, Array]) -> None:
        if misfit := first_misfit(self.inputs, inputs):
            raise misfit
        self._shapes = dict.fromkeys(self._shapes, (-1,))  # so that a failure is tried again
        for name, index in self._input_indices.items():
            shape = np.array(inputs[name].shape, np.int32)
            self._wrapper.ResizeInputTensor(index, shape, False, self.subgraph)
        self._allocate()
        self._shapes = {name: inputs[name].shape for name in self._shapes}

    def _allocate(self) -> None:
        with native_logs_muted():
            self._wrapper.AllocateTensors(self.subgraph)


def method_of(options: LoadOptions) -> str:
    """Return the options' one convolution method. A graph is cut wherever the method changes."""
    return next(iter(options.methods.values()), "default")


def interpreter(source: Path | bytes, options: LoadOptions, **switches: bool) -> Any:
    """Make LiteRT's interpreter, with the options' delegates and kernels but nothing allocated."""
    delegates = [_delegate(path) for path in (*options.extensions, *options.gpu_extensions)]
    model = {"model_content": source} if isinstance(source, bytes) else {"model_path": str(source)}
    with native_logs_muted():
        return Interpreter(
            **model,
            num_threads=options.threads_per_stream(1),
            experimental_delegates=delegates,
            experimental_op_resolver_type=RESOLVERS.get(method_of(options), OpResolverType.AUTO),
            **switches,
        )


def _delegate(library: Path) -> Any:
    with extending(NAME, library, f"a delegate: a shared library that exports {_ENTRY_POINT}"):
        path = str(library.resolve())
        getattr(ctypes.CDLL(path), _ENTRY_POINT)  # load_delegate fails untidily without it
        return load_delegate(path)


def _entry_point(native: Any) -> tuple[str | None, int, dict[str, Any], dict[str, Any]]:
    """Return the signature's key and subgraph, and its ports' details in file order."""
    runners = {key: native.get_signature_runner(key) for key in native.get_signature_list()}
    inputs, outputs = native.get_input_details(), native.get_output_details()
    if not runners:
        return None, 0, _by_name(inputs), _by_name(outputs)
    key = min(runners, key=lambda signature: runners[signature]._subgraph_index)
    runner = runners[key]
    return (
        key,
        runner._subgraph_index,
        _ordered_like(inputs, runner.get_input_details()),
        _ordered_like(outputs, runner.get_output_details()),
    )


def _by_name(details: list[Any]) -> dict[str, Any]:
    names = unique_names([detail["name"] for detail in details], ["tensor"] * len(details))
    return dict(zip(names, details))


def _ordered_like(details: list[Any], named: dict[str, Any]) -> dict[str, Any]:
    position = {detail["index"]: place for place, detail in enumerate(details)}
    return dict(sorted(named.items(), key=lambda item: position.get(item[1]["index"], 0)))


def _port(name: str, details: Mapping[str, Any]) -> Port:
    scale, zero_point = details["quantization"]
    dtype = np.dtype(details["dtype"])
    return Port(
        name,
        dtype,
        tuple(None if size < 0 else int(size) for size in details["shape_signature"]),
        Quantization((scale,), (zero_point,)) if scale and dtype.kind in "iu" else None,
    )


def _node_names(native: Any) -> list[str]:
    wrapper = native._interpreter
    return [wrapper.NodeName(index) for index in range(wrapper.NumNodes())]
