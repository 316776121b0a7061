"""A profile for LiteRT, which offers Python none: each operator is timed alone on real values."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

from ai_edge_litert import schema_py_generated as schema

from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Session, to_time
from narrowgauge.runtimes.failures import native_logs_muted
from narrowgauge.runtimes.litert.cpu import CpuSession, interpreter, method_of
from narrowgauge.runtimes.litert.pieces import Pieces

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_PRODUCTS = (*_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL", "TRANSPOSE_CONV")
_PRECISIONS = {code: name.lower() for name, code in vars(schema.TensorType).items()} | {
    schema.TensorType.UINT8: "int8",
    schema.TensorType.INT4: "int8",
}

LayerNames = Callable[[int], Sequence[str]]


def layer_names(model: Path, options: LoadOptions) -> LayerNames:
    """The operators' names in a subgraph."""
    graph = options.read_graph(model, None) if options.read_graph else None
    return lambda index: [op.name for op in graph.subgraphs[index].operators] if graph else []


def as_a_whole(
    session: Session, layers: LayerNames, inputs: Mapping[str, Array], runs: int
) -> Kernel:
    """The accelerator compiles the graph into one program."""
    device = session.settings.device
    time = _median_ms(lambda: to_time(session)(inputs), runs)
    return Kernel("graph", "DELEGATE", "GPU accelerator", tuple(layers(0)), "float32", device, time)


def by_operator(
    content: bytes,
    layers: LayerNames,
    options: LoadOptions,
    inputs: Mapping[str, Array],
    runs: int,
) -> list[Kernel]:
    built_in = replace(options, methods={"": "gemm"})  # a delegate hides its tensors
    traced = _traced(content, built_in, inputs)
    subgraph, delegated = _delegated(content, options, inputs)
    pieces = Pieces(content, subgraph)
    names = layers(subgraph) or [str(index) for index in range(len(pieces.operators))]
    is_extended = options.extensions or options.gpu_extensions
    extended = _delegated(content, built_in, inputs)[1] if is_extended else set()
    kernels = []
    for name, operator in zip(names, pieces.operators, strict=True):
        if len(operator.outputs) and pieces.is_fixed(operator.outputs[0]):
            continue
        type_ = pieces.type_of(operator)
        if extended.intersection(operator.outputs):
            implementation = "delegate"
        elif delegated.intersection(operator.outputs):
            implementation = "XNNPACK"
        else:
            implementation = "reference" if method_of(options) == "direct" else "built-in"
        kernels.append(
            Kernel(
                name=name,
                type=type_,
                implementation=implementation,
                layers=() if type_ in _CONVERSIONS else (name,),
                precision=_precision(pieces, operator),
                device=options.device if implementation == "delegate" else "cpu",
                milliseconds=_time_alone(pieces, operator, traced, options, runs),
                method=_method(type_, implementation),
            )
        )
    return kernels


def _traced(content: bytes, options: LoadOptions, inputs: Mapping[str, Array]) -> CpuSession | None:
    """A session that has run and kept every tensor. None where only XNNPACK has some operator."""
    try:
        with warnings.catch_warnings(action="ignore"):
            session = CpuSession(content, options, experimental_preserve_all_tensors=True)
    except RuntimeError:
        return None
    session.run(inputs)
    return session


def _delegated(
    content: bytes, options: LoadOptions, inputs: Mapping[str, Array]
) -> tuple[int, set[int]]:
    """The subgraph that runs, and the tensors that a delegate computes."""
    session = CpuSession(content, options, experimental_disable_delegate_node_fusion=True)
    session.run(inputs)
    wrapper = session.native._interpreter
    nodes = [each for each in range(wrapper.NumNodes()) if wrapper.NodeName(each) == "DELEGATE"]
    return session.subgraph, {int(tensor) for node in nodes for tensor in wrapper.NodeOutputs(node)}


def _method(type_: str, implementation: str) -> str | None:
    if type_ not in _CONVOLUTIONS or implementation == "delegate":
        return None
    return "direct" if implementation == "reference" or type_ == "DEPTHWISE_CONV_2D" else "gemm"


def _precision(pieces: Pieces, operator: Any) -> str:
    type_ = pieces.type_of(operator)
    if type_ in _CONVERSIONS or not len(operator.outputs):
        return "float32"
    result = _PRECISIONS[pieces.tensor(operator.outputs[0]).type]
    if type_ in _PRODUCTS and result == "float32":
        # With integer weights, the activations are quantized on the fly.
        return _PRECISIONS[pieces.tensor(operator.inputs[1]).type]
    return result


def _time_alone(
    pieces: Pieces, operator: Any, traced: CpuSession | None, options: LoadOptions, runs: int
) -> float:
    try:
        indices = pieces.varying_inputs(operator)
        values = {
            index: traced.native.get_tensor(index, traced.subgraph)
            if traced
            else pieces.zeros(index)
            for index in indices
        }
        alone = interpreter(pieces.alone(operator, values), options)
        with native_logs_muted():
            alone.allocate_tensors()
        for details, value in zip(alone.get_input_details(), values.values(), strict=True):
            alone.set_tensor(details["index"], value)
        return _median_ms(alone._interpreter.Invoke, runs)
    except (TypeError, ValueError, RuntimeError):  # control flow and resources cannot run alone
        return 0.0


def _median_ms(run: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs + 1):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return median(times[1:]) * 1000
