"""Describes what is in a model, and what it costs."""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from narrowgauge import formats
from narrowgauge.data.shapes import parse_shapes
from narrowgauge.delivery import Delivery, Output
from narrowgauge.files import locate
from narrowgauge.graph import Graph, Operator, Port, Subgraph, Tensor
from narrowgauge.graph.cost import (
    is_marked_integer,
    peak_activation_bytes,
    stored_weights,
    weights_of,
)
from narrowgauge.graph.work import Gap, Work, WorkCounter
from narrowgauge.options.commands import InspectOptions
from narrowgauge.options.groups import Indices
from narrowgauge.options.indices import choose_subgraph, parse_indices
from narrowgauge.report.inspection import (
    Inspection,
    OperatorInfo,
    PortInfo,
    QuantizationInfo,
    SignatureInfo,
    SubgraphInfo,
    TensorInfo,
    Totals,
)
from narrowgauge.report.operator_settings import settings_files
from narrowgauge.report.writing import Report

_SHOWN_VALUES = 8
_LARGEST_UNPACKED = 2**24  # elements; sparse and packed values must be expanded to be shown


def describe(options: InspectOptions, delivery: Delivery, report: Report | None) -> Inspection:
    """Describe the chosen parts of a model, and write any settings files and report."""
    path, subgraph = locate(options.model, "model"), options.subgraph
    graph = formats.load(path, options.weights, partial(parse_shapes, options.shape))
    shown = graph.subgraphs if subgraph is None else (choose_subgraph(graph, subgraph),)
    place = f"subgraph {shown[0].index}" if len(shown) == 1 else "the largest subgraph"
    tensor_ids = _selection(options.tensors, "tensor", [part.tensors for part in shown], place)
    operator_ids = _selection(
        options.operators, "operator", [part.operators for part in shown], place
    )
    settings = (
        settings_files(shown, operator_ids, path.stem, options.prefix) if options.config else {}
    )
    for file, text in settings.items():
        delivery.deliver(Output(file), partial(Path.write_text, data=text, encoding="utf-8"))
    work = WorkCounter(graph)
    infos = tuple(_subgraph(part, work, tensor_ids, operator_ids, options.values) for part in shown)
    inputs, outputs = ends_of(graph)
    result = Inspection(
        model=path,
        format=graph.format,
        metadata=dict(graph.metadata),
        signatures=tuple(SignatureInfo(**vars(signature)) for signature in graph.signatures),
        inputs=inputs,
        outputs=outputs,
        assumes_batch_of_one=any(tensor.assumed_shape for sub in shown for tensor in sub.tensors),
        totals=infos[0].totals if len(shown) == 1 else _totals(shown, work.whole()),
        subgraphs=infos,
        config_files=tuple(settings),
    )
    if report:
        whole = tuple(
            _subgraph(part, work, range(len(part.tensors)), operator_ids, False) for part in shown
        )
        report.write(result.model_copy(update={"subgraphs": whole}))
    return result


def ends_of(graph: Graph) -> tuple[tuple[PortInfo, ...], tuple[PortInfo, ...]]:
    """Describe the model's inputs and outputs."""

    def described(ports: Iterable[Port], indices: Iterable[int]) -> tuple[PortInfo, ...]:
        tensors = (graph.main.tensors[index] for index in indices)
        return tuple(
            PortInfo(name=port.name, type=tensor.type_name, shape=tensor.shape)
            for port, tensor in zip(ports, tensors, strict=True)
        )

    return described(graph.inputs, graph.main.inputs), described(graph.outputs, graph.main.outputs)


def _selection(
    indices: Indices | None, what: str, lists: Sequence[Sequence[Any]], place: str
) -> Collection[int]:
    count = max(map(len, lists))
    return range(count) if indices is None else set(parse_indices(indices, what, count, place))


def _subgraph(
    subgraph: Subgraph,
    work: WorkCounter,
    tensors: Collection[int],
    operators: Collection[int],
    values: bool,
) -> SubgraphInfo:
    return SubgraphInfo(
        index=subgraph.index,
        name=subgraph.name,
        inputs=subgraph.inputs,
        outputs=subgraph.outputs,
        operators=tuple(
            _operator(subgraph, operator)
            for operator in subgraph.operators
            if operator.index in operators
        ),
        tensors=tuple(
            _tensor(tensor, values) for tensor in subgraph.tensors if tensor.index in tensors
        ),
        totals=_totals([subgraph], work.of_subgraph(subgraph.index)),
    )


def _operator(subgraph: Subgraph, operator: Operator) -> OperatorInfo:
    return OperatorInfo(
        **vars(operator),
        option_string=operator.option_string(),
        parameters=sum(tensor.element_count or 0 for tensor in weights_of(subgraph, operator)),
        is_quantized=is_marked_integer(subgraph, operator),
    )


def _tensor(tensor: Tensor, values: bool) -> TensorInfo:
    return TensorInfo(
        index=tensor.index,
        name=tensor.tensor_name,
        type=tensor.type_name,
        shape=tensor.shape,
        buffer_index=tensor.buffer_index,
        memory_size=tensor.memory_size,
        is_constant=tensor.is_constant,
        is_variable=tensor.is_variable,
        is_sparse=tensor.is_sparse,
        quantization=QuantizationInfo(**vars(tensor.quantization)) if tensor.quantization else None,
        first_values=_first_values(tensor) if values else None,
    )


def _first_values(tensor: Tensor) -> tuple[Any, ...] | None:
    count = tensor.element_count or 0
    if count > max(_LARGEST_UNPACKED, tensor.memory_size or 0) or (array := tensor.buffer) is None:
        return None
    first = array.flat[:_SHOWN_VALUES].tolist()
    return tuple(value if isinstance(value, int | float) else repr(value) for value in first)


def _totals(subgraphs: Sequence[Subgraph], work: Work) -> Totals:
    tensors = [tensor for subgraph in subgraphs for tensor in subgraph.tensors]
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    integer = [
        op for subgraph in subgraphs for op in subgraph.operators if is_marked_integer(subgraph, op)
    ]
    weights = stored_weights(subgraphs)
    peaks = [peak_activation_bytes(subgraph) for subgraph in subgraphs]
    is_sized = Gap.SIZE not in work.gaps
    return Totals(
        operators=len(operators),
        tensors=len(tensors),
        operator_counts=dict(Counter(operator.type for operator in operators).most_common()),
        parameters=sum(count for count, _ in weights),
        quantized_parameters=sum(count for count, is_quantized in weights if is_quantized),
        multiply_accumulates=work.total if is_sized else None,
        quantized_multiply_accumulates=work.marked_integer
        if is_sized or not work.marked_integer
        else None,
        work_is_whole=not work.gaps,
        quantized_operators=len(integer),
        total_memory=sum(tensor.working_size or 0 for tensor in tensors),
        filled_memory=sum(tensor.working_size or 0 for tensor in tensors if tensor.is_constant),
        peak_activation_memory=None if peaks[0] is None else max(peak or 0 for peak in peaks),
        tensors_of_unknown_size=sum(tensor.working_size is None for tensor in tensors),
    )
