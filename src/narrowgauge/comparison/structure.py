"""A graph as layers and the values between them, seen through its conversions."""

import re
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from narrowgauge.graph import Graph, Kind, Operator, Tensor
from narrowgauge.graph.naming import distinct_names

HEAVY_KINDS = (Kind.CONVOLUTION, Kind.DEPTHWISE, Kind.TRANSPOSED_CONVOLUTION, Kind.MATMUL)
_CONVERSIONS = {"quantizelinear", "dequantizelinear", "fakequantize", "quantize", "dequantize"}
_SHAPE_READERS = {"shape", "shapeof", "size"}
_FUSED = {"add", "relu", "relu6", "clip", "clamp", "batchnormalization"}
_FUSING = {"add", "batchnormalization"}


def plain_type(operator: Operator) -> str:
    """Return the operator's type in a spelling that all formats share for the simple ones."""
    return re.sub("[^a-z0-9]", "", operator.type.lower())


def is_conversion(operator: Operator) -> bool:
    """Say whether it only quantizes or dequantizes, and so is no layer of its own."""
    return plain_type(operator) in _CONVERSIONS


@dataclass(frozen=True)
class LayerValue:
    """What one operator computes, or one input."""

    tensor: int
    observed: int
    """The form in which its readers get it: the rounded one, if they all read that."""
    rounded: int | None
    """The form that has its scale, even if only some readers use it."""
    names: tuple[str, ...]
    depth: int
    """The most convolutions and MatMuls on any path to it."""
    head: Operator | None
    """The operator that makes it, before any bias and activation."""
    is_output: bool
    is_inner: bool
    """Whether only a bias or activation reads it.

    Exposing it would keep the runtime from fusing them.
    """


class LayerGraph:
    """The real-valued tensors of a graph, with who makes and reads each."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.main = graph, graph.main
        self.names = distinct_names(self.main)
        self.readers: dict[int, list[Operator]] = defaultdict(list)
        self.values: dict[int, LayerValue] = {}
        depths: dict[int, int] = defaultdict(int)
        for operator in self.main.operators:
            reads = self.main.reads(operator)
            if plain_type(operator) not in _SHAPE_READERS:
                for index in dict.fromkeys(reads):
                    self.readers[index].append(operator)
            depth = max((depths[index] for index in reads), default=0) + (
                operator.kind in HEAVY_KINDS
            )
            depths.update(dict.fromkeys(operator.outputs, depth))
        made = (out for op in self.main.operators if not is_conversion(op) for out in op.outputs)
        for index in (*self.main.inputs, *made):
            if index >= 0 and index not in self.main.fixed and self._is_real(index):
                self.values[index] = self._value(index, depths[index])

    def varying_inputs(self, operator: Operator) -> list[int]:
        return [index for index in self.main.reads(operator) if index not in self.main.fixed]

    def between(self, ends: Collection[int], last: int) -> tuple[list[Operator], list[int]]:
        """List the operators that compute `last` from other `ends`, and the ends that they read.

        Those that prepare shared weights are listed only with the first reader of the weights.
        """
        operators: dict[int, Operator] = {}
        starts: dict[int, None] = {}
        pending = [last]
        while pending:
            maker = self.main.producers.get(pending.pop())
            if maker is None or maker.index in operators:
                continue
            operators[maker.index] = maker
            for index in self.main.reads(maker):
                if index in ends:
                    starts[index] = None
                elif index not in self.main.fixed or self.readers[index][:1] == [maker]:
                    pending.append(index)
        return [operators[index] for index in sorted(operators)], list(starts)

    def position(self, tensor: int) -> tuple[int, int]:
        maker = self.main.producers.get(tensor)
        return (-1 if maker is None else maker.index, tensor)

    def _is_real(self, index: int) -> bool:
        """Say whether it holds real numbers, or integers with a scale."""
        tensor, maker = self.main.tensors[index], self.main.producers.get(index)
        if maker is not None and maker.type == "DynamicQuantizeLinear":
            return False
        if maker is not None and maker.type == "Cast":
            sums = self.main.producers.get(maker.inputs[0])
            if sums is not None and sums.kind in HEAVY_KINDS and "Integer" in sums.type:
                return False
        if tensor.dtype is None:
            return self.graph.format == "onnx" and tensor.shape is None
        return tensor.dtype.kind == "f" or has_scale(tensor)

    def _value(self, index: int, depth: int) -> LayerValue:
        """Describe a tensor, following it through any quantize and dequantize operators."""
        tensors, forms = self.main.tensors, [index]
        while forms[-1] not in self.main.outputs and self._is_only_converted(forms[-1]):
            forms.append(self.readers[forms[-1]][0].outputs[0])
        scaled = [form for form in forms if has_scale(tensors[form])]
        aside = (operator.outputs[0] for operator in self.readers[index] if is_conversion(operator))
        rounded = [
            *scaled[::-1],
            *(converted for converted in aside if has_scale(tensors[converted])),
        ]
        head = self.main.producers.get(index)
        before = self.varying_inputs(head) if head else []
        if len(before) == 1 and before[0] in self.values and self.values[before[0]].is_inner:
            head = self.values[before[0]].head
        names = (
            name
            for position in forms
            for name in (self.names[position], *tensors[position].other_names)
        )
        return LayerValue(
            tensor=index,
            observed=scaled[-1] if scaled else index,
            rounded=rounded[0] if rounded else None,
            names=tuple(names),
            depth=depth,
            head=head,
            is_output=forms[-1] in self.main.outputs,
            is_inner=not rounded and self._is_inner(index, head),
        )

    def _is_only_converted(self, index: int) -> bool:
        readers = self.readers[index]
        if not readers or not all(is_conversion(op) and op.inputs[0] == index for op in readers):
            return False
        return len({self.main.tensors[reader.outputs[0]].quantization for reader in readers}) == 1

    def _is_inner(self, index: int, head: Operator | None) -> bool:
        readers = self.readers[index]
        if head is None or len(readers) != 1 or index in self.main.outputs:
            return False
        fuses = head.kind in HEAVY_KINDS or plain_type(head) in _FUSING
        alone = len(self.varying_inputs(readers[0])) == 1
        return fuses and alone and plain_type(readers[0]) in _FUSED


def has_scale(tensor: Tensor) -> bool:
    """Say whether its values are rounded: as integers with a scale, or by a FakeQuantize."""
    scaled = bool(tensor.quantization and any(tensor.quantization.scales))
    is_integer = tensor.dtype is None or tensor.dtype.kind in "iu"
    return scaled and (is_integer or tensor.is_fake_quantized)
