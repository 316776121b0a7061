"""Presents an OpenVINO IR as a neutral Graph.

Parameter, Const and Result layers become tensors, as they are in the other formats.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np

from narrowgauge.formats.openvino.document import (
    NOT_OPERATORS,
    End,
    IrDocument,
    IrGraph,
    data_of,
    outputs_of,
    subgraphs_of,
)
from narrowgauge.formats.openvino.elements import type_name_of, values_of
from narrowgauge.formats.openvino.operator_table import SETTING_SLOTS, STATEFUL, layer_of
from narrowgauge.formats.openvino.quantization import with_quantization
from narrowgauge.formats.openvino.shapes import RULES
from narrowgauge.formats.sizing import InputShapes, settle
from narrowgauge.graph import Graph, Kind, Operator, Subgraph, Tensor
from narrowgauge.graph.elements import byte_size, checked_shape
from narrowgauge.graph.layers import described
from narrowgauge.graph.naming import unique_names
from narrowgauge.graph.tensor import Shape

_NUMBER = re.compile(r"-?\d+(\.\d*)?([eE][-+]?\d+)?")
_LISTS = re.compile(r"strides|dilations|kernel|pads_(begin|end)|\w+_mask")


def graph_of(document: IrDocument, input_shapes: InputShapes = None) -> Graph:
    """Build the Graph, whose indices follow `networks_of`, `operator_layers` and `tensor_ends`."""
    networks = networks_of(document)
    numbers = {network.element: index for index, network in enumerate(networks)}
    buffers: dict[tuple[int, int], int] = {}
    subgraphs = tuple(_subgraph(document, network, numbers, buffers) for network in networks)
    main = subgraphs[0]
    if not main.outputs:
        raise ValueError("it has no Result layer")
    inputs = tuple(main.tensors[position].as_port() for position in main.inputs)
    outputs = tuple(main.tensors[position].as_port() for position in main.outputs)
    metadata = {"ir_version": document.root.get("version", "")}
    metadata.update(entry for info in document.root.iterfind("rt_info") for entry in _entries(info))
    graph = Graph("openvino", subgraphs, inputs, outputs, metadata=metadata)
    return settle(graph, input_shapes, RULES, layer_of)


def networks_of(document: IrDocument) -> list[IrGraph]:
    """List the root and the subgraphs, in the order of the Graph's subgraphs."""
    networks = [IrGraph(document.root)]
    for network in networks:
        networks += [
            IrGraph(subgraph)
            for element in network.in_order()
            for subgraph in subgraphs_of(element)
        ]
    return networks


def operator_layers(network: IrGraph) -> list[Element]:
    """List the layers, in the order of the Subgraph's operators."""
    return [
        element for element in network.in_order() if element.attrib["type"] not in NOT_OPERATORS
    ]


def tensor_ends(network: IrGraph) -> list[End]:
    """List the output ports, in the order of the Subgraph's tensors."""
    return [end for layer in network.in_order() for end in outputs_of(layer)]


def _entries(parent: Element, prefix: str = "") -> Iterator[tuple[str, str]]:
    """Yield the entries of nested metadata, with their names joined by dots."""
    for child in parent:
        name = prefix + child.get("name", child.tag)
        if "value" in child.attrib:
            yield name, child.attrib["value"]
        yield from _entries(child, f"{name}.")


def _subgraph(
    document: IrDocument,
    network: IrGraph,
    numbers: dict[Element, int],
    buffers: dict[tuple[int, int], int],
) -> Subgraph:
    """Describe one level of the IR as a Subgraph.

    `numbers` has each subgraph's index. `buffers` numbers the distinct weights, and is added to.
    """
    places: dict[End, int] = {}
    tensors: list[Tensor] = []
    for layer in network.in_order():
        sources = [tensors[places[end]] for end in network.inputs_of(layer)]
        for end, port in outputs_of(layer).items():
            places[end] = len(tensors)
            tensor = _tensor(len(tensors), layer, port, sources)
            if layer in document.constants:
                data = document.constants[layer]
                number = buffers.setdefault((data.ctypes.data, data.nbytes), len(buffers))
                tensor = _constant(tensor, data, number)
            tensors.append(tensor)
    layers = operator_layers(network)
    types = [element.attrib["type"] for element in layers]
    names = unique_names([element.get("name") for element in layers], types)
    operators = []
    for index, (layer, type, name) in enumerate(zip(layers, types, names, strict=True)):
        opset = re.fullmatch(r"opset(\d+)", layer.get("version", ""))
        operator = Operator(
            index=index,
            name=name,
            type=type,
            kind=Kind.OTHER,
            inputs=tuple(places[end] for end in network.inputs_of(layer)),
            outputs=tuple(places[end] for end in outputs_of(layer)),
            options={key: _option(key, text) for key, text in data_of(layer).items()}
            | _slicing(layer),
            version=int(opset[1]) if opset else None,
            is_custom=opset is None,
            is_stateful=type in STATEFUL,
            subgraphs=tuple(numbers[body] for body in subgraphs_of(layer)),
            setting_slots=SETTING_SLOTS.get(type, ()),
        )
        operators.append(described(operator, tensors, layer_of))
    listed = [(element, element.attrib["type"]) for element in network.layers.values()]
    inputs = [end for element, type in listed if type == "Parameter" for end in outputs_of(element)]
    outputs = [
        end for element, type in listed if type == "Result" for end in network.inputs_of(element)
    ]
    subgraph = Subgraph(
        numbers[network.element],
        network.element.get("name", network.element.tag),
        tuple(tensors),
        tuple(operators),
        tuple(places[end] for end in inputs),
        tuple(places[end] for end in outputs),
    )
    return with_quantization(subgraph)


def _slicing(layer: Element) -> dict[str, Any]:
    """Describe the first input that a loop goes through slice by slice."""
    entry = layer.find("port_map/input[@axis]")
    if entry is None:
        return {}
    slot = [port.get("id") for port in layer.iterfind("input/port")].index(
        entry.get("external_port_id")
    )
    part = int(entry.get("part_size", 1))
    return {"sliced": {"input": slot, "axis": int(entry.attrib["axis"]), "part_size": part}}


def _tensor(index: int, layer: Element, port: Element, sources: list[Tensor]) -> Tensor:
    """Describe one output port as a Tensor."""
    listed = re.split(r"(?<!\\),", port.get("names", ""))
    names = sorted(name.replace("\\,", ",") for name in listed if name)
    fallback = layer.get("name", "")
    if len(ports := layer.findall("output/port")) > 1:
        fallback += f".{ports.index(port)}"
    is_source = layer.attrib["type"] in NOT_OPERATORS
    stated = data_of(layer) if is_source else {}
    type_name = type_name_of(stated.get("element_type", port.get("precision")))
    shape: Shape | None = checked_shape([_size(element.text) for element in port.iterfind("dim")])
    # A port of unknown rank is written just like a scalar's.
    if not shape and (stated.get("shape") == "..." or any(s.shape is None for s in sources)):
        shape = None
    name = names[0] if names else fallback
    size = byte_size(type_name, shape)
    return Tensor(index, name, type_name, shape, size, other_names=tuple(names[1:]))


def _size(text: str | None) -> int:
    return -1 if text is None or text.strip() == "?" or ".." in text else int(text)


def _constant(tensor: Tensor, data: Any, buffer_index: int) -> Tensor:
    """Attach a Const layer's data to its tensor, and check that the data fills the shape."""
    if tensor.element_count is None or data.nbytes < (tensor.memory_size or 0):
        raise ValueError(f"the constant {tensor.tensor_name!r} does not fill its shape")
    shape = tuple(size or 0 for size in tensor.shape or ())
    return replace(
        tensor,
        memory_size=data.nbytes if tensor.memory_size is None else tensor.memory_size,
        buffer_index=buffer_index,
        buffer=partial(values_of, data.reshape(-1).view(np.uint8), tensor.type_name, shape),
    )


def _option(name: str, text: str) -> Any:
    """Parse an attribute. XML holds only text, so numbers, lists and booleans go by their look."""
    if text in ("true", "false"):
        return text == "true"
    parts = [part.strip() for part in text.split(",") if part.strip()]
    if not all(map(_NUMBER.fullmatch, parts)):
        return text
    numbers = [int(part) if part.lstrip("-").isdigit() else float(part) for part in parts]
    if len(numbers) > 1 or _LISTS.fullmatch(name):
        return numbers
    return numbers[0] if numbers else text
