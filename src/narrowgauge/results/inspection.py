"""What `inspect` finds. None stands for what cannot be known from the file."""

from pathlib import Path
from typing import Any

from narrowgauge.results.document import Record, Reportable


class QuantizationInfo(Record):
    scales: tuple[float, ...]
    zero_points: tuple[int, ...]
    axis: int | None


class PortInfo(Record):
    name: str
    type: str
    shape: tuple[int | None, ...] | None


class TensorInfo(PortInfo):
    index: int
    buffer_index: int | None
    memory_size: int | None
    is_constant: bool
    is_variable: bool
    is_sparse: bool
    quantization: QuantizationInfo | None
    first_values: tuple[Any, ...] | None


class OperatorInfo(Record):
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
    """Sums over whole subgraphs, whatever was selected. Memory is in bytes."""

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
    index: int
    name: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[OperatorInfo, ...]
    tensors: tuple[TensorInfo, ...]
    totals: Totals


class SignatureInfo(Record):
    name: str
    subgraph: int
    inputs: dict[str, int]
    outputs: dict[str, int]


class Inspection(Reportable):
    """`assumes_batch_of_one`: open dimensions were taken as 1 for the costs and the totals."""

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
