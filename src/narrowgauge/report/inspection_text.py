"""Shows the result of `inspect` in a terminal."""

from collections.abc import Iterable, Iterator, Sequence

from narrowgauge.graph.elements import element_count
from narrowgauge.graph.operator import options_text
from narrowgauge.graph.tensor import shape_text
from narrowgauge.report.inspection import (
    Inspection,
    OperatorInfo,
    PortInfo,
    QuantizationInfo,
    SubgraphInfo,
    TensorInfo,
    Totals,
)
from narrowgauge.report.quantities import clipped
from narrowgauge.terminal import printable

_LABEL_WIDTH = 12
_ROWS = 3  # for each list in the summary
_SHOWN_SCALES = 4


def port_text(port: PortInfo) -> str:
    """Format a port's type, shape and name on one line, for `inspect` and `extract` alike."""
    return f"{port.type} {shape_text(port.shape)}  {port.name}"


def summary(result: Inspection, width: int) -> list[str]:
    """Summarize a model in at most 23 lines of `width` characters, however large it is."""
    totals, room = result.totals, width - _LABEL_WIDTH
    operators = [(sub, operator) for sub in result.subgraphs for operator in sub.operators]
    costly = sorted(operators, key=lambda pair: -(pair[1].multiply_accumulates or 0))[:_ROWS]
    counts = [f"{printable(name)} {count}" for name, count in totals.operator_counts.items()]
    sections = {
        "Metadata": _flowed([f"{k}: {v}" for k, v in result.metadata.items()], room, 1),
        "Signatures": _flowed([signature.name for signature in result.signatures], room, 1),
        "Inputs": _first(list(map(port_text, result.inputs))),
        "Outputs": _first(list(map(port_text, result.outputs))),
        "Operators": _flowed(counts, room, _ROWS),
        "Costliest": [_costly(*pair, result) for pair in costly if pair[1].multiply_accumulates],
    }
    lines = [
        _title(result),
        *(line for label, rows in sections.items() for line in _labelled(label, rows)),
        *_costs(totals),
        *_notes(result),
        "Use -v 1 to list operators and tensors, or -o and -t to pick some.",
    ]
    return [clipped(printable(line), width) for line in lines]


def listing(result: Inspection, verbose: int) -> Iterator[str]:
    """Yield the lines for every operator and tensor, and then the counts and the totals."""
    yield _title(result)
    yield from _labelled("Metadata", [f"{k}: {v}" for k, v in result.metadata.items()])
    for signature in result.signatures:
        ends = f"inputs {signature.inputs}, outputs {signature.outputs}"
        yield from _labelled(
            "Signature", [f"{signature.name} (subgraph {signature.subgraph}): {ends}"]
        )
    for subgraph in result.subgraphs:
        yield from ("", _heading(subgraph))
        tensors = {tensor.index: tensor for tensor in subgraph.tensors}
        for operator in subgraph.operators:
            yield from _operator(operator, tensors if verbose > 1 else {}, verbose)
        yield ""
        yield from (line for tensor in subgraph.tensors for line in _tensor(tensor, verbose))
    yield ""
    counts = result.totals.operator_counts
    yield from _labelled("Operators", [f"{count:>6}  {name}" for name, count in counts.items()])
    yield from (*_costs(result.totals), *_notes(result))


def selection(result: Inspection, verbose: int, operators: bool, tensors: bool) -> Iterator[str]:
    """Yield the lines for what -o and -t picked. Without -t, an operator's tensors follow it."""
    for subgraph in result.subgraphs:
        picked = subgraph.operators if operators else ()
        if picked or (tensors and subgraph.tensors):
            yield _heading(subgraph)
        by_index = (
            {} if tensors else {tensor_info.index: tensor_info for tensor_info in subgraph.tensors}
        )
        for operator in picked:
            yield from _operator(operator, by_index, max(verbose, 2))
        for tensor in subgraph.tensors if tensors else ():
            yield from _tensor(tensor, verbose)


def _title(result: Inspection) -> str:
    """Name the model and its format, and count its subgraphs, operators and tensors."""
    totals = result.totals
    counts = {
        "subgraph": len(result.subgraphs),
        "operator": totals.operators,
        "tensor": totals.tensors,
    }
    counted = (f"{count:,} {what}{'' if count == 1 else 's'}" for what, count in counts.items())
    return f"{result.model.name}: {result.format}, {', '.join(counted)}"


def _heading(subgraph: SubgraphInfo) -> str:
    name = f" ({subgraph.name})" if subgraph.name else ""
    ends = f"inputs {list(subgraph.inputs)}, outputs {list(subgraph.outputs)}"
    return f"Subgraph {subgraph.index}{name}: {ends}"


def _operator(
    operator: OperatorInfo, tensors: dict[int, TensorInfo], verbose: int
) -> Iterator[str]:
    """Yield the lines that describe one operator."""
    traits = [] if operator.version is None else [f"version {operator.version}"]
    if operator.is_custom:
        traits.append("custom")
    if operator.is_quantized:
        traits.append("quantized")
    noted = f" ({', '.join(traits)})" if traits else ""
    yield f"Operator {operator.index}: {operator.type}{noted}  {operator.name}"
    facts = [f"Inputs {list(operator.inputs)}", f"outputs {list(operator.outputs)}"]
    if operator.subgraphs:
        facts.append(f"subgraphs {list(operator.subgraphs)}")
    if operator.parameters:
        facts.append(f"{operator.parameters:,} parameters")
    if operator.multiply_accumulates != 0:
        facts.append(f"{_count(operator.multiply_accumulates)} MACs")
    yield f"    {', '.join(facts)}"
    if operator.option_string:
        yield f"    {operator.option_string}"
    everything = options_text(operator.options)
    if everything != operator.option_string:  # the line above gave only the window
        activation = operator.options.get("fused_activation_function", "NONE")
        if verbose > 1 and everything:
            yield f"    {everything}"
        elif activation != "NONE":
            yield f"    Fused activation = {activation}"
    for index in (*operator.inputs, *operator.outputs):
        if index in tensors:
            yield from (f"    {line}" for line in _tensor(tensors[index], verbose))


def _tensor(tensor: TensorInfo, verbose: int) -> Iterator[str]:
    """Yield the lines that describe one tensor."""
    state = "Variable" if tensor.is_variable else "Filled" if tensor.is_constant else "Empty"
    buffer = "-" if tensor.buffer_index is None else tensor.buffer_index
    yield (
        f"Tensor {tensor.index:>4}: buffer {buffer:>4} | {state:<6} | {tensor.type:<7} | "
        f"{_bytes(tensor.memory_size):>9} | {'sparse ' if tensor.is_sparse else ''}"
        f"{shape_text(tensor.shape)}  {tensor.name}"
    )
    if tensor.quantization is not None:
        yield f"    {_quantization(tensor.quantization, verbose)}"
    if tensor.first_values is not None:
        more = ", ..." if (element_count(tensor.shape) or 0) > len(tensor.first_values) else ""
        yield f"    Values {_numbers(tensor.first_values)}{more}"


def _quantization(quantization: QuantizationInfo, verbose: int) -> str:
    """Describe a tensor's scales and zero points. Long lists are cut unless `verbose` is over 1."""
    scales, zeros = quantization.scales, quantization.zero_points
    if len(scales) == 1:
        return f"Scale {_numbers(scales)}, zero point {_numbers(zeros)}"
    shown = len(scales) if verbose > 1 else _SHOWN_SCALES
    more = ", ..." if len(scales) > shown else ""
    return (
        f"{len(scales)} scales on axis {quantization.axis}: {_numbers(scales[:shown])}{more}; "
        f"zero points {_numbers(zeros[:shown])}{more}"
    )


def _numbers(values: Iterable[object]) -> str:
    return ", ".join(f"{value:.7g}" if isinstance(value, float) else str(value) for value in values)


def _costs(totals: Totals) -> list[str]:
    """Format the parameters, multiply-accumulates and memory."""
    macs = totals.multiply_accumulates
    memory = f"TOTAL {_bytes(totals.total_memory)}, FILLED {_bytes(totals.filled_memory)}"
    parameters = totals.parameters
    at_least = "at least " if macs is not None and not totals.work_is_whole else ""
    rows = {
        "Parameters": f"{parameters:,}{_share(totals.quantized_parameters, parameters)}",
        "MACs": f"{at_least}{_count(macs)}{_share(totals.quantized_multiply_accumulates, macs)}",
        "Memory": f"{memory}, peak activations {_bytes(totals.peak_activation_memory)}",
    }
    return [line for label, row in rows.items() for line in _labelled(label, [row])]


def _notes(result: Inspection) -> Iterator[str]:
    """Yield a note for each assumption or gap in the totals."""
    if result.assumes_batch_of_one:
        yield "Costs take the open dimensions (?) as 1. Set them with --shape."
    if unknown := result.totals.tensors_of_unknown_size:
        is_open = any(port.shape is None or None in port.shape for port in result.inputs)
        advice = " Give --shape." if is_open and not result.assumes_batch_of_one else ""
        yield f"Memory leaves out {unknown:,} of the tensors, whose size is unknown.{advice}"


def _costly(subgraph: SubgraphInfo, operator: OperatorInfo, result: Inspection) -> str:
    place = f" of subgraph {subgraph.index}" if len(result.subgraphs) > 1 else ""
    cost = f"{_count(operator.multiply_accumulates)} MACs"
    return f"{cost}  operator {operator.index}{place}, {operator.type}  {operator.name}"


def _share(part: int | None, whole: int | None) -> str:
    return f" ({part / whole:.1%} quantized)" if whole and part is not None else ""


def _count(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def _bytes(size: int | None) -> str:
    """Format a size in powers of 1024."""
    if size is None:
        return "unknown"
    power = min(max(size.bit_length() - 1, 0) // 10, 4)
    if power == 0 or size >= 2**60:
        return f"{size} B"
    return f"{size / 1024**power:.1f} {' KMGT'[power]}iB"


def _labelled(label: str, rows: Sequence[str]) -> list[str]:
    return [
        f"{'' if position else label:<{_LABEL_WIDTH}}{row}" for position, row in enumerate(rows)
    ]


def _first(rows: Sequence[str]) -> Sequence[str]:
    return rows if len(rows) <= _ROWS else [*rows[: _ROWS - 1], f"and {len(rows) - _ROWS + 1} more"]


def _flowed(items: Sequence[str], width: int, most_rows: int) -> list[str]:
    """Fill rows with items separated by commas. The last row takes all that is left."""
    rows: list[str] = []
    for item in items:
        if rows and (len(rows) == most_rows or len(rows[-1]) + len(item) + 3 <= width):
            rows[-1] += f", {item}"
        else:
            rows = [*rows[:-1], *(f"{row}," for row in rows[-1:]), item]
    return rows
