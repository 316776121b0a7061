"""Defines the result of `inspect`, and its page. None stands for what the file cannot tell."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from narrowgauge.document import Record
from narrowgauge.report import quantities as q
from narrowgauge.report.layers import Evidence
from narrowgauge.report.pages import charts
from narrowgauge.report.pages.charts import Chart
from narrowgauge.report.pages.page import Cell, Colouring, Layers, Page, Table, Tile
from narrowgauge.report.writing import Reportable

_HEADINGS = ("Layer", "Type", "Stored as", "Output", "Parameters", "MACs")
_TYPES_DRAWN = 8
_BATCH = "Open dimensions were taken as 1. --shape sets them."


class QuantizationInfo(Record):
    """The scales and zero points of a quantized tensor."""

    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None


class PortInfo(Record):
    """An input or output."""

    name: str
    type: str
    shape: tuple[int | None, ...] | None


class TensorInfo(PortInfo):
    """One tensor of a subgraph."""

    index: int
    buffer_index: int | None
    memory_size: int | None
    is_constant: bool
    is_variable: bool
    is_sparse: bool
    quantization: QuantizationInfo | None
    first_values: tuple[Any, ...] | None


class OperatorInfo(Record):
    """One operator of a subgraph."""

    index: int
    name: str
    type: str
    version: int | None
    is_custom: bool
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: dict[str, Any]
    option_string: str
    subgraphs: tuple[int, ...]
    parameters: int
    multiply_accumulates: int | None
    is_quantized: bool


class Totals(Record):
    """Sums over whole subgraphs, regardless of the selection. Memory is in bytes."""

    operators: int
    tensors: int
    operator_counts: dict[str, int]
    parameters: int
    quantized_parameters: int
    multiply_accumulates: int | None
    quantized_multiply_accumulates: int | None
    work_is_whole: bool = True
    """False where a size or a loop's trips are open, or a custom operator has weights."""
    quantized_operators: int
    total_memory: int
    filled_memory: int
    peak_activation_memory: int | None
    tensors_of_unknown_size: int


class SubgraphInfo(Record):
    """One subgraph, with the operators and tensors that were selected."""

    index: int
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[OperatorInfo, ...]
    tensors: tuple[TensorInfo, ...]
    totals: Totals


class SignatureInfo(Record):
    """One of a TFLite model's entry points."""

    name: str
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class Inspection(Reportable):
    """The result of `inspect`.

    With `assumes_batch_of_one`, open dimensions were taken as 1 for the costs and the totals.
    """

    model: Path
    format: str
    metadata: dict[str, str]
    signatures: tuple[SignatureInfo, ...]
    inputs: tuple[PortInfo, ...]
    outputs: tuple[PortInfo, ...]
    assumes_batch_of_one: bool
    totals: Totals
    subgraphs: tuple[SubgraphInfo, ...]
    config_files: tuple[Path, ...]

    def _page(self, evidence: Evidence) -> Page:
        totals, shown = (
            self.totals,
            max(self.subgraphs, key=lambda subgraph: len(subgraph.operators)),
        )
        work, integer = totals.multiply_accumulates, totals.quantized_multiply_accumulates
        headline = f"{totals.operators:,} operators and {q.count(totals.parameters)} parameters"
        if work:
            marked = (
                f"{(integer or 0) / work:.0%} of them marked as integer"
                if integer
                else "all in float"
            )
            at_least = "at least " if not totals.work_is_whole else ""
            headline += f", with {at_least}{q.count(work)} multiply-accumulates a run, {marked}"
        ends = [
            [*map(Cell, (port.name, role, port.type, _shape(port.shape)))]
            for role, ports in (("input", self.inputs), ("output", self.outputs))
            for port in ports
        ]
        quantized = totals.quantized_parameters / (totals.parameters or 1)
        notes = [_BATCH] if self.assumes_batch_of_one else []
        if len(self.subgraphs) > 1:
            notes.append(
                f"The layers are those of subgraph {shown.index}. --subgraph picks another."
            )
        return Page(
            kind="inspect",
            subject=self.model.name,
            headline=f"The model has {headline}.",
            tiles=[
                Tile("Parameters", q.count(totals.parameters), f"{quantized:.0%} quantized"),
                Tile("Multiply-accumulates", q.count(work), "for one run"),
                Tile("Constants", q.size(totals.filled_memory), "as stored"),
                Tile("Activations", q.size(totals.peak_activation_memory), "at their peak"),
            ],
            charts=_charts(shown, totals.operator_counts),
            tables=[Table("Inputs and outputs", ("Name", "Role", "Type", "Shape"), ends, 4)],
            layers=_layers(shown),
            notes=notes,
            setting={"Format": self.format},
        )


def _charts(subgraph: SubgraphInfo, counts: Mapping[str, int]) -> list[Chart]:
    """Chart the commonest operator types and the heaviest layers."""
    commonest = dict(Counter(counts).most_common(_TYPES_DRAWN))
    drawn = [charts.ranking("Operators", "The commonest types.", commonest)]
    work = Counter(
        {operator.name: operator.multiply_accumulates or 0 for operator in subgraph.operators}
    )
    if total := work.total():
        shares = {name: 100 * n / total for name, n in work.most_common(_TYPES_DRAWN) if n}
        drawn.append(charts.ranking("Heaviest layers", "Share of the arithmetic.", shares, "%"))
    return drawn


def _layers(subgraph: SubgraphInfo) -> Layers | None:
    """Build the page's table and graph of layers, or return None if no operator does work."""
    tensors = {tensor.index: tensor for tensor in subgraph.tensors}
    operators = _working(subgraph, tensors)
    if not operators:
        return None
    makers = {
        index: position
        for position, operator in enumerate(operators)
        for index in operator.outputs
        if index >= 0
    }
    stored = ["integer" if operator.is_quantized else "float" for operator in operators]
    work = [operator.multiply_accumulates for operator in operators]
    parameters = [operator.parameters for operator in operators]
    rows = [
        [
            *map(Cell, (operator.name, operator.type, precision, _output(operator, tensors))),
            Cell(q.count(operator.parameters), operator.parameters),
            Cell(q.count(operator.multiply_accumulates), operator.multiply_accumulates),
        ]
        for operator, precision in zip(operators, stored, strict=True)
    ]
    return Layers(
        table=Table("Layers", _HEADINGS, rows, text_columns=4),
        ranked_by="MACs" if any(work) else "Parameters",
        inputs=[
            [makers[position] for position in operator.inputs if position in makers]
            for operator in operators
        ],
        colourings=[
            Colouring("Work", work, [q.count(macs) if macs else "" for macs in work]),
            Colouring("Precision", stored, stored),
            Colouring("Parameters", parameters, [q.count(n) if n else "" for n in parameters]),
        ],
        details=[
            {"Index": str(operator.index)}
            | ({"Options": operator.option_string} if operator.options else {})
            for operator in operators
        ],
    )


def _working(subgraph: SubgraphInfo, tensors: Mapping[int, TensorInfo]) -> list[OperatorInfo]:
    """List the operators, without those that only make constants such as dequantized weights."""
    fixed = {-1, *(index for index, tensor in tensors.items() if tensor.is_constant)}
    working = []
    for operator in subgraph.operators:
        if fixed.issuperset(operator.inputs) and operator.outputs and not operator.subgraphs:
            fixed.update(operator.outputs)
        else:
            working.append(operator)
    return working


def _output(operator: OperatorInfo, tensors: Mapping[int, TensorInfo]) -> str:
    first = tensors.get(operator.outputs[0]) if operator.outputs else None
    return _shape(first.shape) if first else ""


def _shape(shape: tuple[int | None, ...] | None) -> str:
    return (
        "?" if shape is None else "×".join("?" if n is None else str(n) for n in shape) or "scalar"
    )
