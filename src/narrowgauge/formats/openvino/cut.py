"""Cuts a part out of an OpenVINO IR."""

from collections.abc import Callable
from copy import copy, deepcopy
from functools import cache
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement

from narrowgauge.errors import OptionError
from narrowgauge.formats.openvino.document import End, IrDocument, IrGraph, data_of, id_of
from narrowgauge.formats.openvino.elements import ELEMENT_TYPES
from narrowgauge.formats.openvino.read import networks_of, operator_layers, tensor_ends
from narrowgauge.graph import Graph, Subgraph, Tensor
from narrowgauge.graph.cut import Cut
from narrowgauge.graph.naming import distinct_names


class _Level(NamedTuple):
    """The top level or a subgraph, with the XML of each operator and tensor by its index."""

    network: IrGraph
    subgraph: Subgraph
    operators: list[Element]
    ends: list[End]
    names: list[str]


def cutting(document: IrDocument, graph: Graph) -> Callable[[Cut], IrDocument]:
    """Return a function that makes any cut as a new document, which shares the weights.

    The model is indexed once, since `compare` cuts out every layer.
    """
    networks = networks_of(document)

    @cache
    def level(index: int) -> _Level:
        network, subgraph = networks[index], graph.subgraphs[index]
        layers, ends = operator_layers(network), tensor_ends(network)
        return _Level(network, subgraph, layers, ends, distinct_names(subgraph))

    return lambda cut: _cut_document(document, level(cut.subgraph), cut)


def _cut_document(document: IrDocument, level: _Level, cut: Cut) -> IrDocument:
    """Build an IR of the cut's layers, with new Parameters and Results."""
    source, subgraph, operators, ends, names = level
    root = Element("net", document.root.attrib)
    root[:] = [Element("layers"), Element("edges"), *map(copy, document.root.iterfind("rt_info"))]
    part, constants = IrGraph(root), {}
    moved: dict[End, End] = {}

    def carry(layer: Element) -> None:
        """Copy a layer into the cut, and connect its inputs."""
        copied = deepcopy(layer)
        for old, new in zip(layer.iter("layer"), copied.iter("layer"), strict=True):
            if old in document.constants:
                constants[new] = document.constants[old]
        copied.set("id", str(len(part.layers)))
        part.layers[id_of(copied)] = copied
        for port, end in zip(copied.iterfind("input/port"), source.inputs_of(layer), strict=True):
            part.sources[id_of(copied), id_of(port)] = reach(end)
        for port in copied.iterfind("output/port"):
            moved.setdefault((id_of(layer), id_of(port)), (id_of(copied), id_of(port)))

    def reach(end: End) -> End:
        if end not in moved:  # a Const, or one of the model's own Parameters
            carry(source.layers[end[0]])
        return moved[end]

    for index in cut.inputs:
        if index not in subgraph.inputs:
            parameter = _parameter(part, subgraph.tensors[index], names[index])
            SubElement(parameter, "output").append(_port(source.port(ends[index]), named=True))
            moved[ends[index]] = (id_of(parameter), 0)
        _ensure_name(part.port(reach(ends[index])), names[index])
    for index in cut.operators:
        carry(operators[index])
    for index in cut.outputs:
        end = reach(ends[index])
        _ensure_name(part.port(end), names[index])
        result = part.add("Result", f"{names[index]}/sink_port_0")
        SubElement(result, "input").append(_port(part.port(end), named=False))
        part.sources[id_of(result), 0] = end
    _check_state(part, source)
    part.store()
    return IrDocument(root, constants, document.files)


def _parameter(part: IrGraph, tensor: Tensor, name: str) -> Element:
    sizes = ("?" if size is None else str(size) for size in tensor.shape or ())
    shape = "..." if tensor.shape is None else ",".join(sizes)
    return part.add("Parameter", name, shape=shape, element_type=ELEMENT_TYPES[tensor.type_name])


def _port(like: Element, named: bool) -> Element:
    """Make a port with another's type and shape, and its names too if `named` is set."""
    port = Element("port", like.attrib, id="0")
    port.extend(map(copy, like.iterfind("dim")))
    if not named:
        port.attrib.pop("names", None)
    return port


def _ensure_name(port: Element, name: str) -> None:
    if not port.get("names"):
        port.set("names", name.replace(",", "\\,"))


def _check_state(part: IrGraph, source: IrGraph) -> None:
    """Refuse a cut that separates a variable's ReadValue from its Assign."""

    def variables(network: IrGraph, type: str) -> set[str]:
        layers = network.layers.values()
        return {
            data_of(layer).get("variable_id", "") for layer in layers if layer.get("type") == type
        }

    split = variables(part, "ReadValue") ^ variables(part, "Assign")
    if not split:
        return
    for name in sorted(split & variables(source, "Assign")):
        raise OptionError(
            f"The cut parts the ReadValue of the variable {name!r} from its Assign. "
            "Select both or neither."
        )
