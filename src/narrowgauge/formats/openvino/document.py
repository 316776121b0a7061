"""Holds an OpenVINO IR as an XML tree and its constants, which can be edited and saved."""

import graphlib
import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

import numpy as np
from defusedxml import DefusedXmlException
from defusedxml.ElementTree import iterparse

from narrowgauge.errors import ModelError
from narrowgauge.files import PathLike, locate
from narrowgauge.formats.beside import mapped, part_of
from narrowgauge.formats.detection import checked_head
from narrowgauge.formats.limits import Tally, reading
from narrowgauge.graph.tensor import Array

End: TypeAlias = tuple[int, int]
"""A layer's id and a port's id."""

NOT_OPERATORS = ("Parameter", "Const", "Result")

_OLDEST_VERSION = 10
_ALIGNMENT = 16
_SUBGRAPHS = ("body", "then_body", "else_body")
_TAGS_IN_A_LEVEL = 3  # layers, layer, subgraph
_TAGS_IN_A_LAYER = 8  # room for ports, their dimensions and their rt_info


@dataclass
class IrDocument:
    """An IR's XML tree and its weights.

    `constants` holds the bytes of each Const layer, whose offsets and sizes are set on saving.
    `files` are those that it was read from, and still reads its weights from.
    """

    root: Element
    constants: dict[Element, Array]
    files: tuple[Path, ...] = ()


class IrGraph:
    """The layers and edges of the root or of a subgraph."""

    def __init__(self, element: Element) -> None:
        self.element = element
        self.layers = {int(layer.attrib["id"]): layer for layer in element.iterfind("layers/layer")}
        self.sources = dict(map(_ends, element.iterfind("edges/edge")))
        """For each input port, the output port that feeds it."""

    def inputs_of(self, layer: Element) -> list[End]:
        ports = layer.iterfind("input/port")
        return [self.sources[id_of(layer), id_of(port)] for port in ports]

    def port(self, end: End) -> Element:
        """Find an output port. Ports are numbered in order as a rule, which spares a search."""
        ports = self.layers[end[0]].find("output")
        if ports is not None and len(ports) and ports[0].tag == "port":
            likely = end[1] - id_of(ports[0])
            if 0 <= likely < len(ports) and ports[likely].get("id") == str(end[1]):
                return ports[likely]
        return outputs_of(self.layers[end[0]])[end]

    def in_order(self) -> list[Element]:
        """List the layers in an order in which they can run, which is the file's if possible."""
        layers, places = (
            list(self.layers.values()),
            {id: index for index, id in enumerate(self.layers)},
        )
        needs = [[places[id] for id, _ in self.inputs_of(layer)] for layer in layers]
        sorter = graphlib.TopologicalSorter(dict(enumerate(needs)))
        sorter.prepare()
        ready: list[int] = []
        ordered = []
        while sorter.is_active():
            for position in sorter.get_ready():
                heapq.heappush(ready, position)
            sorter.done(position := heapq.heappop(ready))
            ordered.append(layers[position])
        return ordered

    def add(self, type: str, name: str, version: str = "opset1", **data: str) -> Element:
        """Add a layer with a free id and no ports yet."""
        id = next(free for free in count(len(self.layers)) if free not in self.layers)
        self.layers[id] = layer = Element(
            "layer", id=str(id), name=name, type=type, version=version
        )
        if data:
            SubElement(layer, "data", data)
        return layer

    def store(self) -> None:
        """Write `layers` and `sources` back into the tree."""
        edges = [
            Element("edge", dict(zip(_EDGE_KEYS, map(str, (*source, *target)), strict=True)))
            for target, source in self.sources.items()
        ]
        for tag, children in (("layers", list(self.layers.values())), ("edges", edges)):
            parent = self.element.find(tag)
            (SubElement(self.element, tag) if parent is None else parent)[:] = children


_EDGE_KEYS = ("from-layer", "from-port", "to-layer", "to-port")


def _ends(edge: Element) -> tuple[End, End]:
    source, source_port, target, target_port = (int(edge.attrib[key]) for key in _EDGE_KEYS)
    return (target, target_port), (source, source_port)


def id_of(element: Element) -> int:
    """Return the number by which edges refer to a layer or a port."""
    return int(element.attrib["id"])


def data_of(layer: Element) -> dict[str, str]:
    """Return a layer's attributes as text. If it has any, changing them changes the tree."""
    data = layer.find("data")
    return {} if data is None else data.attrib


def outputs_of(layer: Element) -> dict[End, Element]:
    """Return a layer's output ports in order, by the Ends that edges name."""
    return {(id_of(layer), id_of(port)): port for port in layer.iterfind("output/port")}


def subgraphs_of(layer: Element) -> list[Element]:
    """List the subgraphs inside a loop or a branch."""
    return [child for child in layer if child.tag in _SUBGRAPHS]


def load_document(path: Path, weights: PathLike | None = None) -> IrDocument:
    """Parse the XML within the limits, and map `weights`: by default the .bin beside it."""
    with reading(path):
        root = _parse(path)
        layers = list(_constant_layers(root))
    if not layers and weights is None:
        return IrDocument(root, {}, (path,))
    weights = path.with_suffix(".bin") if weights is None else locate(weights, "weights file")
    if not weights.exists():
        raise ModelError(
            f"{path} keeps its weights in {weights}, which is missing. "
            "Put that file beside it, or name it with --weights."
        )
    checked_head(weights)
    with reading(path):
        spans = [(int(data_of(layer)["offset"]), int(data_of(layer)["size"])) for layer in layers]
    with reading(weights):
        data = mapped(weights)
        constants = {layer: part_of(data, *span) for layer, span in zip(layers, spans, strict=True)}
    return IrDocument(root, constants, (path, weights))


def save_document(document: IrDocument, path: Path) -> None:
    """Write `path` and the .bin beside it. Constants that share their bytes go on sharing them."""
    offsets: dict[tuple[int, int], int] = {}
    with path.with_suffix(".bin").open("wb") as file:
        for layer in _constant_layers(document.root):
            data = document.constants[layer]
            key = (data.ctypes.data, data.nbytes)
            if key not in offsets:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[key] = file.tell()
                file.write(np.ascontiguousarray(data).reshape(-1).view(np.uint8).data)
            data_of(layer).update(offset=str(offsets[key]), size=str(data.nbytes))
    indent(document.root, "\t")
    ElementTree(document.root).write(path, encoding="utf-8", xml_declaration=True)


def _constant_layers(root: Element) -> Iterator[Element]:
    return (layer for layer in root.iter("layer") if layer.get("type") == "Const")


def _within_limits(path: Path) -> Element:
    """Parse the XML, and refuse it as soon as it passes a limit."""
    tally, tags = Tally(path), list[str]()
    with path.open("rb") as file:
        for event, element in iterparse(file, ("start", "end"), forbid_dtd=True):
            if event == "end":
                tags.pop()
                continue
            if element.tag == "port" and tags[-1:] == ["output"]:
                tally.add("tensors")
            elif element.tag == "layer" and element.get("type") not in NOT_OPERATORS:
                tally.add("operators")
            tags.append(element.tag)
            if element.tag in _SUBGRAPHS:
                tally.descend(len(tags) // _TAGS_IN_A_LEVEL)
            else:
                tally.descend((len(tags) - _TAGS_IN_A_LAYER) // _TAGS_IN_A_LEVEL)
    root: Element = element  # the last to end
    return root


def _parse(path: Path) -> Element:
    """Parse the XML, and check that it is an IR of a version that we read."""
    try:
        root = _within_limits(path)
    except DefusedXmlException as cause:
        raise ModelError(
            f"{path} declares a document type or XML entities, which are refused. "
            "OpenVINO writes neither: export the model again."
        ) from cause
    if root.tag.lower() != "net" or root.find("layers") is None:
        raise ModelError(f"{path} is XML, but not an OpenVINO IR. Name the model's own .xml file.")
    if (version := int(root.get("version", 0))) < _OLDEST_VERSION:
        raise ModelError(
            f"{path} is IR version {version}, which OpenVINO itself no longer reads. "
            "Convert the original model again with `ovc`."
        )
    return root
