"""A profile for LiteRT, which offers Python none: each operator is timed alone on real values."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from statistics import median
from time import perf_counter

import numpy as np

from narrowgauge.graph import Graph, Operator, Subgraph, Tensor
from narrowgauge.graph.cut import Cut
from narrowgauge.graph.tensor import Array
from narrowgauge.runtimes.contract import Kernel, LoadOptions, Piece, Session, to_time
from narrowgauge.runtimes.failures import native_logs_muted
from narrowgauge.runtimes.litert.cpu import CpuSession, interpreter, method_of

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")
_PRODUCTS = (*_CONVOLUTIONS, "FULLY_CONNECTED", "BATCH_MATMUL", "TRANSPOSE_CONV")
_UNPACKERS = ("DEQUANTIZE", "DENSIFY")
"""A delegate runs these on the weights once, while loading."""


def as_a_whole(session: Session, graph: Graph, inputs: Mapping[str, Array], runs: int) -> Kernel:
    """Return one kernel for the whole graph, which the accelerator compiles into one program."""
    device = session.settings.device
    layers = tuple(operator.name for operator in graph.subgraphs[0].operators)
    time = _median_ms(lambda: to_time(session)(inputs), runs)
    return Kernel("graph", "DELEGATE", "GPU accelerator", layers, "float32", device, time)


def by_operator(
    content: bytes,
    graph: Graph,
    piece: Piece,
    options: LoadOptions,
    inputs: Mapping[str, Array],
    runs: int,
) -> list[Kernel]:
    """Return a kernel for each operator, with the delegate or the built-in code that runs it."""
    built_in = replace(options, methods={"": "gemm"})  # a delegate hides its tensors
    traced = _traced(content, built_in, inputs)
    index, delegated = _delegated(content, options, inputs)
    subgraph = graph.subgraphs[index]
    is_extended = options.extensions or options.gpu_extensions
    extended = _delegated(content, built_in, inputs)[1] if is_extended else set()
    kernels = []
    for operator in subgraph.operators:
        if operator.outputs and _is_weight(subgraph, operator.outputs[0]):
            continue
        type_ = "CUSTOM" if operator.is_custom else operator.type
        if extended.intersection(operator.outputs):
            implementation = "delegate"
        elif delegated.intersection(operator.outputs):
            implementation = "XNNPACK"
        else:
            implementation = "reference" if method_of(options) == "direct" else "built-in"
        kernels.append(
            Kernel(
                name=operator.name,
                type=type_,
                implementation=implementation,
                layers=() if type_ in _CONVERSIONS else (operator.name,),
                precision=_precision(subgraph, operator),
                device=options.device if implementation == "delegate" else "cpu",
                milliseconds=_time_alone(piece, subgraph, operator, traced, options, runs),
                method=_method(type_, implementation),
            )
        )
    return kernels


def _traced(content: bytes, options: LoadOptions, inputs: Mapping[str, Array]) -> CpuSession | None:
    """Run a session that keeps every tensor, or return None if only XNNPACK has some operator."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            session = CpuSession(content, options, experimental_preserve_all_tensors=True)
    except RuntimeError:
        return None
    session.run(inputs)
    return session


def _delegated(
    content: bytes, options: LoadOptions, inputs: Mapping[str, Array]
) -> tuple[int, set[int]]:
    """Return the subgraph that runs, and the tensors that a delegate computes."""
    session = CpuSession(content, options, experimental_disable_delegate_node_fusion=True)
    session.run(inputs)
    wrapper = session.native._interpreter
    nodes = [index for index in range(wrapper.NumNodes()) if wrapper.NodeName(index) == "DELEGATE"]
    return session.subgraph, {int(tensor) for node in nodes for tensor in wrapper.NodeOutputs(node)}


def _method(type_: str, implementation: str) -> str | None:
    if type_ not in _CONVOLUTIONS or implementation == "delegate":
        return None
    return "direct" if implementation == "reference" or type_ == "DEPTHWISE_CONV_2D" else "gemm"


def _precision(subgraph: Subgraph, operator: Operator) -> str:
    if operator.type in _CONVERSIONS or not operator.outputs:
        return "float32"
    name = subgraph.tensors[operator.outputs[0]].type_name
    if operator.type in _PRODUCTS and name == "FLOAT32":
        # With integer weights, the activations are quantized on the fly.
        name = subgraph.tensors[operator.inputs[1]].type_name
    elif operator.type.endswith(("LSTM", "RNN", "SVDF")) and name == "FLOAT32":
        name = subgraph.tensors[operator.inputs[2]].type_name  # an LSTM may lack its first
    return "int8" if name in ("UINT8", "INT4") else name.lower()


def _is_weight(subgraph: Subgraph, index: int) -> bool:
    producer = subgraph.producers.get(index)
    if producer is not None and producer.type in _UNPACKERS:
        return index in subgraph.fixed and _is_weight(subgraph, producer.inputs[0])
    return subgraph.tensors[index].is_constant


def _alone(subgraph: Subgraph, operator: Operator) -> Cut:
    """Cut out the operator, with those that unpack its weights."""
    kept = [operator]
    for member in kept:
        weights = (
            position for position in subgraph.reads(member) if _is_weight(subgraph, position)
        )
        kept += [
            subgraph.producers[position] for position in weights if position in subgraph.producers
        ]
    varying = (
        position for position in subgraph.reads(operator) if not _is_weight(subgraph, position)
    )
    inputs = tuple(
        position
        for position in dict.fromkeys(varying)
        if not subgraph.tensors[position].is_variable
    )
    operators = tuple(sorted({member.index for member in kept}))
    return Cut(subgraph.index, operators, inputs, operator.outputs)


def _value(tensor: Tensor, traced: CpuSession | None) -> Array:
    """Return a tensor's value in the traced run, or zeros without one."""
    if traced:
        return np.asarray(traced.native.get_tensor(tensor.index, traced.subgraph))
    return np.zeros([size or 0 for size in tensor.working_shape or ()], tensor.type_name.lower())


def _time_alone(
    piece: Piece,
    subgraph: Subgraph,
    operator: Operator,
    traced: CpuSession | None,
    options: LoadOptions,
    runs: int,
) -> float:
    cut = _alone(subgraph, operator)
    try:
        values = [_value(subgraph.tensors[index], traced) for index in cut.inputs]
        alone = interpreter(piece(cut, [given.shape for given in values]), options)
        with native_logs_muted():
            alone.allocate_tensors()
        for details, value in zip(alone.get_input_details(), values):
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
