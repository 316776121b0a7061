"""Reads ONNX Runtime's trace into kernels, and traces each back to the file's nodes.

A kernel is anchored by what survives of the file in it: a node's name, or a tensor's. It then
takes the unclaimed nodes between its anchors and its inputs, which were fused into it.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import onnx
from onnx import GraphProto, NodeProto, helper

from narrowgauge.runtimes.contract import Kernel
from narrowgauge.runtimes.onnxruntime.editing import read_outline
from narrowgauge.runtimes.onnxruntime.providers import device_name

CONVERSIONS = frozenset({"QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"})
_INSERTED = CONVERSIONS | {"ReorderInput", "ReorderOutput", "MemcpyFromHost", "MemcpyToHost"}
_ACTIVATIONS = ("Relu", "Clip", "LeakyRelu", "Sigmoid", "HardSigmoid", "HardSwish", "Tanh")
_DECORATION = re.compile(r"(_token_\d+|_nchwc|_nhwc|_bn|_mul|/\w*(Fusion|Transformer)/?)$")
_PRODUCT = re.compile("Conv|MatMul|Gemm|Attention|Einsum")

Event = dict[str, Any]

_SUFFIX = "_kernel_time"
_BLOCKED_DOMAIN = "com.microsoft.nchwc"
# These take or give floats, and still multiply in integers.
_INTEGER_INSIDE = ("DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "QAttention")
_INT8_ACCURACY_LEVEL = 4
_IM2COL = ("Conv", "FusedConv", "QLinearConv", "ConvInteger")
_PRODUCTS = ("MatMul", "FusedMatMul", "Gemm", "FusedGemm")
_PRECISIONS = {"float": "float32", "double": "float64", "uint8": "int8"}


def _layers_by_kernel(
    claims: "_NodeClaims", executed: Sequence[NodeProto]
) -> dict[str, tuple[str, ...]]:
    """Map each executed kernel's name to the file's layers that it computes."""
    claims.forget_kernels()
    working = [kernel for kernel in executed if kernel.op_type not in _INSERTED]
    for kernel in working:
        claims.anchor_by_name(kernel)
    for kernel in working:
        claims.anchor_by_outputs(kernel)
    for kernel in reversed(working):  # of two convolutions that are added, the later one adds
        claims.take_weightless(kernel)
    for kernel in working:
        claims.take_ancestors(kernel)
    return {kernel.name: claims.layers(kernel) for kernel in executed}


class _NodeClaims:
    """Assigns the file's nodes to the kernels that ran them. Each node is claimed only once."""

    def __init__(self, source: GraphProto) -> None:
        self._nodes = {node.name: node for node in source.node}
        self._order = {name: index for index, name in enumerate(self._nodes)}
        self._producer = {tensor: node for node in source.node for tensor in node.output}
        self._consumers: dict[str, list[NodeProto]] = defaultdict(list)
        self._live = {value_info.name for value_info in source.input} - {
            w.name for w in source.initializer
        }
        if not source.input:  # a subgraph's node, whose inputs come from the enclosing graph
            self._live = set(self._producer)
        for node in source.node:
            for tensor in node.input:
                self._consumers[tensor].append(node)
            if self._live.intersection(node.input) or node.op_type in ("If", "Loop"):
                self._live.update(filter(None, node.output))
        self._claimed: set[str] = set()
        self._owned: dict[str, list[NodeProto]] = defaultdict(list)

    def forget_kernels(self) -> None:
        """Start anew for another subgraph's kernels, without indexing the nodes again."""
        self._claimed.clear()
        self._owned.clear()

    def layers(self, kernel: NodeProto) -> tuple[str, ...]:
        names = [node.name for node in self._owned[kernel.name] if node.op_type not in CONVERSIONS]
        return tuple(sorted(names, key=self._order.__getitem__))

    def anchor_by_name(self, kernel: NodeProto) -> None:
        """Claim the node whose name survives in the kernel's name."""
        for name in _undecorated(kernel.name):
            # A blocked kernel is named after the tensor that it gives.
            node = self._producer.get(name) if "_nchwc" in kernel.name else self._nodes.get(name)
            if node is None:
                continue
            # A generated name such as Transpose_token_3 says nothing of a node named Transpose.
            if name != kernel.op_type or name == kernel.name or _PRODUCT.search(name):
                self._claim(kernel, node)
            return

    def anchor_by_outputs(self, kernel: NodeProto) -> None:
        """Claim the nodes that produce the kernel's output tensors."""
        if kernel.op_type == "Transpose" and not self._owned[kernel.name]:
            return  # inserted for a change of layout
        for tensor in kernel.output:
            if tensor in self._producer:
                self._claim(kernel, self._producer[tensor])

    def take_weightless(self, kernel: NodeProto) -> None:
        """Claim the Add and the activation that were fused into a convolution, if there are any."""
        owned = self._owned[kernel.name]
        if "Conv" not in kernel.op_type or not owned or self._live.intersection(kernel.output):
            return
        quantized = kernel.op_type == "QLinearConv"
        adds = not quantized and len(kernel.input) > 3
        activates = quantized or any(
            attribute.name == "activation" for attribute in kernel.attribute
        )
        for wanted, types in ((adds, ("Add", "Sum")), (activates, _ACTIVATIONS)):
            weightless = self._consumers[owned[-1].output[0]]
            if wanted and len(weightless) == 1 and weightless[0].op_type in types:
                self._claim(kernel, weightless[0])

    def take_ancestors(self, kernel: NodeProto) -> None:
        """Claim the unclaimed nodes between the kernel's inputs and the nodes that it has."""
        pending = list(self._owned[kernel.name])
        while pending:
            for tensor in pending.pop().input:
                node = self._producer.get(tensor)
                fused = tensor in self._live and tensor not in kernel.input
                if node is not None and fused and self._claim(kernel, node):
                    pending.append(node)

    def _claim(self, kernel: NodeProto, node: NodeProto) -> bool:
        """Give the node to the kernel unless it is taken or cannot belong there, and say if so."""
        if node.name in self._claimed:
            return False
        if _PRODUCT.search(node.op_type) and not _PRODUCT.search(kernel.op_type):
            return False
        self._claimed.add(node.name)
        self._owned[kernel.name].append(node)
        return True


def _undecorated(name: str) -> Iterator[str]:
    """Yield the name, and then what is left as each optimizer's suffix is removed."""
    yield name
    while (shorter := _DECORATION.sub("", name)) != name:
        name = shorter
        yield name


def kernels(model: Path, trace: bytes, optimized: bytes) -> list[Kernel]:
    """Return the kernels in a trace, each with the model's layers that it computes.

    `optimized` is the model as the runtime saved it, or empty if it refused to save one.
    """
    source = read_outline(model)
    saved = onnx.ModelProto.FromString(optimized).graph if optimized else None
    outermost, inner = _by_caller(json.loads(trace.decode(errors="replace"), strict=False))
    nodes = {node.name: node for node in _subgraph_nodes(saved)} if saved else {}
    subgraphs = _NodeClaims(GraphProto(node=_subgraph_nodes(source)))
    inside = {caller: tuple(_kernels(events, subgraphs, nodes)) for caller, events in inner.items()}
    nodes = {node.name: node for node in saved.node} if saved else {}
    main_kernels = _kernels(outermost, _NodeClaims(source), nodes)
    return [replace(kernel, inside=inside.get(kernel.name, ())) for kernel in main_kernels]


def _kernels(
    events: Sequence[Event], claims: _NodeClaims, nodes: Mapping[str, NodeProto]
) -> list[Kernel]:
    """Group trace events by kernel, and describe each kernel."""
    runs: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        runs[event["name"].removesuffix(_SUFFIX)].append(event)
    executed = [
        nodes.get(name) or onnx.NodeProto(name=name, op_type=events[0]["args"]["op_name"])
        for name, events in runs.items()
    ]
    layers = _layers_by_kernel(claims, executed)
    return [_kernel(node, runs[node.name], layers[node.name]) for node in executed]


def _subgraph_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    """Yield the nodes of all subgraphs, without attributes, which may hold large weights."""
    for subgraph in (
        attribute.g
        for node in graph.node
        for attribute in node.attribute
        if attribute.HasField("g")
    ):
        for node in subgraph.node:
            yield helper.make_node(
                node.op_type, node.input, node.output, node.name, None, node.domain
            )
        yield from _subgraph_nodes(subgraph)


def _by_caller(trace: Sequence[Event]) -> tuple[list[Event], dict[str, list[Event]]]:
    """Split a trace into the main graph's events and the subgraph events of each calling node.

    The time of a calling node, such as a Loop, includes that of its subgraph's events.
    """
    events = [
        event for event in trace if event["cat"] == "Node" and event["name"].endswith(_SUFFIX)
    ]
    outermost, inner, subgraph_end = list[Event](), defaultdict[str, list[Event]](list), 0
    for event in sorted(events, key=lambda node_event: (node_event["ts"], -node_event["dur"])):
        if event["ts"] < subgraph_end:
            inner[outermost[-1]["name"].removesuffix(_SUFFIX)].append(event)
            continue
        if event["args"]["op_name"] in ("If", "Loop", "Scan"):
            subgraph_end = event["ts"] + event["dur"]
        outermost.append(event)
    return outermost, inner


def _kernel(node: onnx.NodeProto, events: Sequence[Event], layers: tuple[str, ...]) -> Kernel:
    """Describe one kernel. Its time is the median of its runs, without the first."""
    details = events[0]["args"]
    device = device_name(details["provider"])
    return Kernel(
        name=node.name,
        type=node.op_type,
        implementation=f"{node.domain}.{node.op_type}".lstrip("."),
        layers=layers,
        precision=_precision(node, details),
        device=device,
        milliseconds=median(event["dur"] for event in events[1:] or events) / 1000,
        method=_method(node, device),
    )


def _precision(node: onnx.NodeProto, details: Event) -> str:
    """Name the arithmetic that a kernel uses, such as int8 or float32."""
    level = next(
        (attribute.i for attribute in node.attribute if attribute.name == "accuracy_level"), 0
    )
    if node.op_type in _INTEGER_INSIDE or level == _INT8_ACCURACY_LEVEL:
        return "int8"
    ports = [*details.get("input_type_shape", ()), *details.get("output_type_shape", ())]
    types = [name for port in ports for name in port]
    if node.op_type in CONVERSIONS:
        types = [name for name in types if "float" in name]
    elif node.op_type in ("Where", "Gather", "GatherElements", "GatherND"):
        types = types[-1:]  # the first input that is listed may be a condition or an index
    first = types[0] if types else "float"
    return _PRECISIONS.get(first, first)


def _method(node: onnx.NodeProto, device: str) -> str | None:
    """Name the convolution method that a kernel uses, or return None if it has none."""
    if node.op_type in _PRODUCTS:
        return "gemm"
    if device != "cpu" or node.op_type not in _IM2COL:
        return None
    return "direct" if node.domain == _BLOCKED_DOMAIN else "gemm"
